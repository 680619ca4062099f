"""Runs a tuned model on one device, and reports its performance."""

from collections.abc import Mapping

from trimfleet.agent.executors.executor import Bill, Executor, failing_as
from trimfleet.agent.executors.model_files import limits_for, located
from trimfleet.agent.workers import steps
from trimfleet.core.cost import EnergySource
from trimfleet.core.model import Performance
from trimfleet.core.trial import Limits


async def exercise(
    executor: Executor,
    files: Mapping[str, str],
    threads: int,
    sizes: dict[str, int],
    bill: Bill,
    *,
    profile: bool,
) -> Performance:
    return await executor.cache.use(
        lambda hold: _exercise(
            executor, located(hold, files), threads, sizes, bill, profile=profile
        )
    )


async def _exercise(
    executor: Executor,
    paths: dict[str, str],
    threads: int,
    sizes: dict[str, int],
    bill: Bill,
    *,
    profile: bool,
) -> Performance:
    threads, device = executor.threads(threads), executor.device
    limits, profiled = limits_for(paths.values(), Limits()), steps.Profiled(())
    with failing_as("the model does not run"):
        step = steps.Exercise(device.cpu, threads, paths, sizes, gpu=device.gpu)
        done = await executor.perform(step, limits, bill, steps.Exercised)
        if profile:
            step = steps.Profile(
                device.cpu, threads, paths, sizes, gpu=device.gpu, extensions=device.extensions
            )
            profiled = await executor.perform(step, limits, bill, steps.Profiled)
    energy_mj, source = await executor.energy_mj([done.window])
    estimated = source is EnergySource.ESTIMATED and not device.gpu
    return Performance(
        agent=executor.config.own_name(),
        device_class=device.device_class(threads),
        latency_ms=done.latency_ms,
        p99_ms=done.p99_ms,
        per_second=done.window.runs / (done.window.ended - done.window.began),
        energy_mj=energy_mj,
        energy_source=source,
        energy_note="from watts_per_core" if estimated else executor.accountant.note,
        kernels=profiled.kernels,
        roofline=profiled.roofline,
        sizes=done.sizes,
    )
