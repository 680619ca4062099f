"""One device's work on a load of tuned models."""

import os

from msgspec.structs import replace

from trimfleet.agent.bench import Bench, Bill, StepFailedError
from trimfleet.agent.clocks.clocks import Clocks
from trimfleet.agent.models import energy_mj_of, limits_for
from trimfleet.agent.workers import steps
from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.load import Lane, Load, Loaded, Tenant
from trimfleet.core.manifest import RUNNABLE, WEIGHTS
from trimfleet.core.trial import Limits

_LONGEST_S, _MOST_TENANTS, _MOST_CALLS = 3600, 16, 2_000_000


def _validate(load: Load, threads: int) -> None:
    tenants = [tenant for lane in load.lanes for tenant in lane.tenants]
    if not (
        0 < load.seconds <= _LONGEST_S
        and 0 < load.percentile <= 100
        and 0 < len(tenants) <= _MOST_TENANTS
    ):
        raise BadInputError(
            f"a load needs up to {_LONGEST_S} seconds, a percentile, and up to {_MOST_TENANTS} "
            "tenants"
        )
    if (
        not all(x.threads > 0 and x.tenants for x in load.lanes)
        or sum(x.threads for x in load.lanes) > threads
    ):
        raise BadInputError(
            f"each lane needs a tenant, and a part of the device's {threads} threads"
        )
    if any(len(lane.tenants) > 1 and not all(t.rate for t in lane.tenants) for lane in load.lanes):
        raise BadInputError("tenants that share a lane need a rate each")
    for tenant in tenants:
        if sorted(tenant.files) != sorted(RUNNABLE):
            raise BadInputError(f"a tuned model needs exactly the files {', '.join(RUNNABLE)}")
        mean = sum(tenant.gaps) / len(tenant.gaps) if tenant.gaps else 1
        if not (
            tenant.rate >= 0
            and min(tenant.gaps, default=0) >= 0
            and tenant.rate * load.seconds < _MOST_CALLS * mean
        ):
            raise BadInputError(
                f"a tenant's rate and gaps must give from 0 to {_MOST_CALLS:,} calls"
            )


async def serve(bench: Bench, clocks: Clocks, load: Load, bill: Bill) -> Loaded:
    device, config = bench.device, bench.config
    _validate(load, device.threads)

    def located(tenant: Tenant) -> Tenant:
        return replace(
            tenant,
            files={n: os.fspath(bench.cache.blobs.existing(d)) for n, d in tenant.files.items()},
        )

    lanes = tuple(Lane(lane.threads, tuple(map(located, lane.tenants))) for lane in load.lanes)
    limits = limits_for([t.files[WEIGHTS] for lane in lanes for t in lane.tenants], Limits())
    limits = replace(limits, timeout_s=limits.timeout_s + 2 * load.seconds)
    async with clocks.set_to(load.clocks) as held:
        step = steps.Serve(
            device.cpu, device.threads, replace(load, lanes=lanes), held, gpu=device.gpu
        )
        try:
            done: steps.ServedAll = await bench.perform(step, limits, bill, steps.ServedAll)
        except StepFailedError as failure:
            raise TrimfleetError(f"the model does not run: {failure}") from None
    prices = (config.price_per_gpu_hour if device.gpu else None, config.price_per_hour)
    price = next((each for each in prices if each is not None), None)
    return Loaded(
        done.served, *await energy_mj_of(bench, [[done.window]]), price, config.price_per_kwh
    )
