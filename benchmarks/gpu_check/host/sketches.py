"""The stage that checks every sketch's variants against the reference implementation."""

import asyncio
import itertools

from benchmarks.gpu_check.host.results import Checked
from benchmarks.gpu_check.host.runner import timings_of, working_runner
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.plan import Plan


async def _check(stage: Stage, plan: Plan) -> None:
    # The groups take turns, so that a stage that is cut short has seen some of each.
    turns = itertools.chain.from_iterable(itertools.zip_longest(*plan.groups.values()))
    async with working_runner(stage, plan) as runner:
        for done, case in enumerate(filter(None, turns)):
            if not stage.left_s:
                stage.problem(f"{len(plan.cases) - done} kernels were not reached in time")
                return
            reply, key = await runner.run(case.definition, case.kernel), case.kernel.candidate.key
            timings = timings_of(reply)
            us = timings.measurements[-1].latency_us if timings.measurements else None
            stage.results.add(Checked(case.group, case.name, key, us, timings.resources))
            if us is None:
                stage.problem(f"{case}: {reply.message}")


if __name__ == "__main__":
    asyncio.run(_check(Stage.given(), Plan.read()))
