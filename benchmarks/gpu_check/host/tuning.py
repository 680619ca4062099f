"""The stage that tunes one suite: each prebuilt candidate meets its task's best so far."""

import asyncio
import itertools
import platform
import time
import uuid

from msgspec.structs import replace

from benchmarks.gpu_check.host.runner import LIMITS, timings_of, working_runner
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.plan import Layer, Plan
from trimfleet.agent.workers.protocol import Ending
from trimfleet.core.cost import Cost
from trimfleet.core.subject import subject_of
from trimfleet.core.trial import SHARED, THROTTLED, Conditions, Outcome, Trial
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.tuners.standings import Standings

_OUTCOMES = {
    Ending.DONE: Outcome.OK,
    Ending.WRONG: Outcome.WRONG_RESULT,
    Ending.TIMEOUT: Outcome.TIMEOUT,
    Ending.OUT_OF_MEMORY: Outcome.OUT_OF_MEMORY,
}


def standings_of(stage: Stage, layer: Layer) -> Standings:
    """A flagged win counts here, since no candidate is timed a second time."""
    trials = stage.results.trials(layer.task.workload)
    return Standings.of(replace(trial, flags=()) for trial in trials)


async def _tune(stage: Stage, plan: Plan) -> None:
    suite, threads, card = plan.suites[stage.suite], plan.device.threads, stage.card()
    conditions, agent = Conditions(threads, suite.footprint_bytes), f"gpu-check@{platform.node()}"
    queues = []
    for layer in suite.layers:  # An earlier suite may have had the same workload.
        standings = standings_of(stage, layer)
        untried = (each for each in layer.kernels if each.candidate.key not in standings.tried)
        queues.append([(layer.task, standings, kernel) for kernel in untried])
    # The tasks take turns, so that a stage that is cut short still leaves a whole model.
    turns = list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues))))
    async with working_runner(stage, plan) as runner:
        for done, (task, standings, kernel) in enumerate(turns):
            if not stage.left_s:
                stage.absent(f"{len(turns) - done} candidates were not reached in time")
                return
            rival = plan.kernel_of(standings.best) if standings.best else None
            reply = await runner.run(task.definition, kernel, rival, suite.footprint_bytes)
            timings = timings_of(reply)
            trial = Trial(
                candidate=kernel.candidate,
                outcome=_OUTCOMES.get(reply.ending, Outcome.RUNTIME_ERROR),
                conditions=conditions,
                limits=LIMITS,
                agent=agent,
                error=reply.message,
                measurements=tuple(timings.measurements),
                rival=standings.best,
                cost=Cost(reply.cpu_s, reply.wall_s, reply.wall_s, unmetered_s=reply.cpu_s),
                resources=timings.resources,
            )
            standings.add(trial)
            flags = {SHARED: stage.shared, THROTTLED: card is not None and card.is_throttled()}
            trial = replace(trial, flags=tuple(flag for flag, holds in flags.items() if holds))
            subject = subject_of(task, stage.device, threads)
            stage.results.add_record(Record(uuid.uuid4().hex, time.time(), subject, trial))
            if trial.outcome is not Outcome.OK:
                stage.problem(f"{task.name}, {kernel.candidate.key}: {reply.message}")


if __name__ == "__main__":
    asyncio.run(_tune(Stage.given(), Plan.read()))
