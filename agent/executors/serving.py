"""One device's work on a load of tuned models."""

import math

from msgspec.structs import replace

from trimfleet.agent.cache import Hold
from trimfleet.agent.clocks.clocks import Clocks
from trimfleet.agent.executors.executor import Bill, Executor, failing_as
from trimfleet.agent.executors.model_files import limits_for, located
from trimfleet.agent.workers import steps
from trimfleet.core.cost import EnergySource
from trimfleet.core.device import Device
from trimfleet.core.errors import BadInputError
from trimfleet.core.load import Load, Loaded
from trimfleet.core.text.units import counted
from trimfleet.core.trial import Limits

_LONGEST_S, _MOST_TENANTS, _MOST_CALLS = 3600, 16, 2_000_000


def _validate_engine(load: Load, device: Device) -> None:
    if device.gpu or len(load.lanes) > 1:
        raise BadInputError("an engine must be the only lane, and on a CPU")
    if not all(t.rate > 0 and 0 < t.target_ms < math.inf for t in load.lanes[0].tenants):
        raise BadInputError("an engine's tenants need a rate and a target each")


def _validate(load: Load, threads: int) -> None:
    tenants = [tenant for lane in load.lanes for tenant in lane.tenants]
    if not (
        0 < load.seconds <= _LONGEST_S
        and 0 < load.percentile <= 100
        and 0 < len(tenants) <= _MOST_TENANTS
    ):
        raise BadInputError(
            f"a load needs a duration of at most {_LONGEST_S} s, a percentile above 0 and at most "
            f"100, and from 1 to {_MOST_TENANTS} tenants"
        )
    if (
        not all(x.threads > 0 and x.tenants for x in load.lanes)
        or sum(x.threads for x in load.lanes) > threads
    ):
        raise BadInputError(
            "each lane needs a tenant and a thread, and the lanes together may use at most the "
            f"device's {counted(threads, 'thread')}"
        )
    if any(len(lane.tenants) > 1 and not all(t.rate for t in lane.tenants) for lane in load.lanes):
        raise BadInputError("tenants that share a lane need a rate each")
    for tenant in tenants:
        mean = sum(tenant.gaps) / len(tenant.gaps) if tenant.gaps else 1
        if not (
            tenant.rate >= 0
            and min(tenant.gaps, default=0) >= 0
            and tenant.rate * load.seconds < _MOST_CALLS * mean
        ):
            raise BadInputError(
                f"a tenant's rate and gaps must give from 0 to {_MOST_CALLS:,} calls"
            )


async def serve(executor: Executor, clocks: Clocks, load: Load, bill: Bill) -> Loaded:
    _validate(load, executor.device.threads)
    if any(lane.engine for lane in load.lanes):
        _validate_engine(load, executor.device)
    return await executor.cache.use(lambda hold: _serve(executor, hold, clocks, load, bill))


async def _serve(executor: Executor, hold: Hold, clocks: Clocks, load: Load, bill: Bill) -> Loaded:
    device = executor.device
    if device.gpu and executor.accountant.source is EnergySource.MEASURED:
        # A shorter run would hold too few steps of the GPU's energy counter.
        load = replace(load, seconds=max(load.seconds, steps.GPU_ENERGY_WINDOW_S))
    lanes = tuple(
        replace(lane, tenants=tuple(replace(t, files=located(hold, t.files)) for t in lane.tenants))
        for lane in load.lanes
    )
    limits = limits_for(
        [f for lane in lanes for t in lane.tenants for f in t.files.values()], Limits()
    )
    limits = replace(limits, timeout_s=limits.timeout_s + 2 * load.seconds)
    async with clocks.set_to(load.clocks) as held:
        step = steps.Serve(
            device.cpu, device.threads, replace(load, lanes=lanes), held, gpu=device.gpu
        )
        with failing_as("the model does not run"):
            done = await executor.perform(step, limits, bill, steps.ServedAll)
    energy_mj, source = await executor.energy_mj([done.window])
    prices = (executor.accountant.price_per_hour, executor.config.price_per_kwh)
    plain = (None if price is None else float(price) for price in prices)
    return Loaded(done.served, energy_mj, source, *plain)
