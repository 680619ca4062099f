"""One device's work on a candidate: from its attempt, by a build and a run, to its trial."""

from pathlib import Path
from types import NoneType

from trimfleet.agent.cache import DamageError, Hold
from trimfleet.agent.executors.executor import Bill, Executor, StepFailedError, failing_as, lenient
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.steps import Built, RunWindow, Timings
from trimfleet.core.device import Cpu, Gpu
from trimfleet.core.errors import BadInputError
from trimfleet.core.history import Code
from trimfleet.core.space import Candidate
from trimfleet.core.system.host import INSTRUCTION_SETS
from trimfleet.core.system.seals import read_sealed
from trimfleet.core.trial import Attempt, Limits, Measurement, Outcome, Purpose, Trial


async def measure(executor: Executor, attempt: Attempt, prebuilt: str | None = None) -> Trial:
    """Raises for the host's or the caller's faults; the candidate's make a failed trial.

    `prebuilt` is the digest of a blob with the candidate's kernel.
    """
    bill: Bill = []
    outcome, error = Outcome.OK, ""

    async def build_and_time(hold: Hold) -> Timings:
        run = await _built_for_run(executor, hold, attempt, prebuilt, bill)
        return await executor.time(run, attempt.limits, bill)

    try:
        timings = await executor.cache.use(build_and_time)
    except StepFailedError as failure:
        timings, outcome, error = Timings([]), failure.outcome, str(failure)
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


async def build(
    executor: Executor,
    hold: Hold,
    definition: bytes,
    candidate: Candidate,
    threads: int,
    limits: Limits,
    bill: Bill,
    *,
    cpu: Cpu | None = None,
    gpu: Gpu | None = None,
) -> Built:
    """Unless the cache has it. By default for the executor's own device."""
    cpu, gpu = cpu or executor.device.cpu, gpu or executor.device.gpu
    path = hold.entry("o", definition, candidate, cpu, gpu, threads, executor.compiler(gpu))
    built = Built(candidate, str(path))
    step = steps.Build(cpu, threads, definition, built, gpu=gpu)
    await hold.make(path, lambda: executor.perform(step, limits, bill, NoneType))
    return built


async def build_blob(executor: Executor, attempt: Attempt, cpu: Cpu, gpu: Gpu | None) -> str:
    """For a device of any host. Returns the kernel's digest."""
    if cpu.isa not in INSTRUCTION_SETS:
        raise BadInputError(f"{cpu.isa!r} is none of {', '.join(INSTRUCTION_SETS)}")
    threads = max(0, attempt.conditions.threads) or executor.device.threads

    async def kernel(hold: Hold) -> bytes:
        what = (attempt.definition, attempt.candidate, threads, attempt.limits)
        built = await build(executor, hold, *what, [], cpu=cpu, gpu=gpu)
        if (data := read_sealed(Path(built.path))) is None:
            raise DamageError
        return data

    digest = executor.cache.blobs.add(await executor.cache.use(kernel))
    executor.cache.await_call(digest)
    return digest


async def code(executor: Executor, attempt: Attempt, gpu: Gpu | None) -> Code:
    device, threads = executor.device, executor.threads(attempt.conditions.threads)
    step = steps.ShowCode(
        device.cpu, threads, attempt.definition, attempt.candidate, gpu=gpu or device.gpu
    )
    with failing_as("the candidate does not build"):
        return await executor.cache.use(lambda _: executor.perform(step, Limits(), [], Code))
