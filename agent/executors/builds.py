"""Builds a candidate's kernel: into the cache, as a blob for another host, or as text to read."""

import asyncio
from collections.abc import Awaitable, Iterable
from pathlib import Path
from types import NoneType

from trimfleet.agent.cache import DamageError, Hold
from trimfleet.agent.executors.executor import Bill, Executor, failing_as
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.steps import Built
from trimfleet.core.device import Cpu, Gpu
from trimfleet.core.errors import BadInputError
from trimfleet.core.history import Code
from trimfleet.core.space import Candidate
from trimfleet.core.system.host import INSTRUCTION_SETS
from trimfleet.core.system.seals import read_sealed
from trimfleet.core.trial import Attempt, Limits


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

    async def compile_kernel() -> None:
        templates = ""
        if gpu is None:
            # The child seals and verifies the files in this folder, since it adds to them.
            folder = hold.entry("templates", definition, cpu, threads, executor.compiler(gpu))
            folder.mkdir(exist_ok=True)
            templates = str(folder)
        step = steps.Build(cpu, threads, definition, built, templates, gpu=gpu)
        await executor.perform(step, limits, bill, NoneType)

    await hold.make(path, compile_kernel)
    return built


async def all_built(builds: Iterable[Awaitable[Built | None]]) -> list[Built]:
    """Their kernels. A failure is raised only once every build has ended, and so is on the bill."""
    results = await asyncio.gather(*builds, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if isinstance(result, Built)]


async def build_blob(executor: Executor, attempt: Attempt, cpu: Cpu, gpu: Gpu | None) -> str:
    """For a device of any host. Returns the kernel's digest."""
    if cpu.isa not in INSTRUCTION_SETS:
        raise BadInputError(
            f"the instruction set {cpu.isa!r} is none of {', '.join(INSTRUCTION_SETS)}"
        )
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


async def code(executor: Executor, attempt: Attempt, gpu: Gpu | None, bill: Bill) -> Code:
    device, threads = executor.device, executor.threads(attempt.conditions.threads)
    step = steps.ShowCode(
        device.cpu, threads, attempt.definition, attempt.candidate, gpu=gpu or device.gpu
    )
    with failing_as("the candidate does not build"):
        return await executor.cache.use(lambda _: executor.perform(step, Limits(), bill, Code))
