"""One device's work on a candidate: from its attempt, by a build and a run, to its trial."""

import functools

import msgspec

from trimfleet.agent.cache import Hold
from trimfleet.agent.executors.builds import build
from trimfleet.agent.executors.executor import Bill, Executor, StepFailedError, lenient
from trimfleet.agent.executors.shared_runs import time_together
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.steps import Built, RunWindow, Timings
from trimfleet.core.trial import Attempt, Measurement, Outcome, Purpose, Trial


async def measure(executor: Executor, attempt: Attempt, prebuilt: str | None = None) -> Trial:
    """Raises for the host's or the caller's faults; the candidate's make a failed trial.

    `prebuilt` is the digest of a blob with the candidate's kernel.
    """
    with executor.billing(attempt.payer) as bill:
        return await _measure(executor, attempt, prebuilt, bill)


async def _measure(executor: Executor, attempt: Attempt, prebuilt: str | None, bill: Bill) -> Trial:
    outcome, error = Outcome.OK, ""
    try:
        timings = await executor.cache.use(
            lambda hold: _build_and_time(executor, hold, attempt, prebuilt, bill)
        )
    except StepFailedError as failure:
        timings, outcome, error = Timings([], flags=failure.flags), failure.outcome, str(failure)
    return Trial(
        candidate=attempt.candidate,
        outcome=outcome,
        conditions=attempt.conditions,
        limits=executor.capped(attempt.limits),
        agent=executor.config.own_name(),
        error=error,
        measurements=(*timings.measurements, *await _energy(executor, timings.windows)),
        rival=attempt.rival,
        cost=await executor.settle(bill),
        resources=timings.resources,
        flags=timings.flags,
    )


async def _build_and_time(
    executor: Executor, hold: Hold, attempt: Attempt, prebuilt: str | None, bill: Bill
) -> Timings:
    """In a child that it shares with attempts like it, where that is possible."""
    limits = attempt.limits
    # A GPU's child is resident, and metering takes seconds, so sharing would save those nothing.
    if executor.device.gpu or executor.meters(attempt.conditions.objective):
        run = await _built_for_run(executor, hold, attempt, prebuilt, bill)
        return await executor.time(run, limits, bill)
    key = msgspec.json.encode((attempt.definition, attempt.conditions, limits, attempt.rival))
    together = functools.partial(time_together, executor, limits)
    with executor.gathering.joined(key, together) as group:
        run = await _built_for_run(executor, hold, attempt, prebuilt, bill)
        timings = await group.time(run, bill)
    return timings or await executor.time(run, limits, bill)


async def _built_for_run(
    executor: Executor, hold: Hold, attempt: Attempt, prebuilt: str | None, bill: Bill
) -> steps.Run:
    """Builds the candidate and its rival, and returns the step that checks and times them."""
    definition, limits, rival = attempt.definition, attempt.limits, None
    threads = executor.threads(attempt.conditions.threads)
    if prebuilt is not None:
        kernel = Built(attempt.candidate, str(hold.blob(prebuilt)))
    else:
        kernel = await build(executor, hold, definition, attempt.candidate, threads, limits, bill)
    if attempt.rival:
        rival = await build(
            executor, hold, definition, attempt.rival, threads, lenient(limits), bill
        )
    return steps.Run(
        cpu=executor.device.cpu,
        gpu=executor.device.gpu,
        threads=threads,
        definition=definition,
        kernel=kernel,
        rival=rival,
        footprint_bytes=attempt.conditions.footprint_bytes,
        reference=str(hold.entry("npy", definition)),
        for_energy=executor.meters(attempt.conditions.objective),
    )


async def _energy(executor: Executor, windows: list[list[RunWindow]]) -> list[Measurement]:
    """None at all unless the meter has a figure for the kernel, and for its rival if it has one."""
    figures = await executor.per_run(windows) if windows else []
    known = [(seconds, joules) for seconds, joules in figures if joules]
    if not known or len(known) < len(figures):
        return []
    (seconds, joules), (rival_s, rival_j) = known[0], known[-1]
    runs, alone = sum(window.runs for window in windows[0]), len(known) == 1
    ratio, energy_ratio = (None, None) if alone else (seconds / rival_s, joules / rival_j)
    return [Measurement(Purpose.ENERGY, 1e6 * seconds, runs, ratio, 1e6 * joules, energy_ratio)]
