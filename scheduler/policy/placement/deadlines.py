"""How much load the server's engine carries within its SLOs, by simulation. Pure.

The engine is taken as one fast core, on which the call with the earliest deadline always runs.
Batches, and late calls making way, are left out.
"""

from collections.abc import Sequence

import numpy as np

from trimfleet.scheduler.policy.placement.queueing import (
    CALLS,
    Floats,
    Stream,
    draw_calls,
    highest_scale,
)


def finishes(arrival: Floats, work: Floats, allowed: Floats) -> Floats:
    """When each call ends at the latest, if it is due `allowed` after its arrival.

    The calls are in order of arrival. One has ended once all the work that is due no later has.
    That is the maximum, over the arrivals up to its own, of the moment plus such work from then on.
    Calls that are allowed longer join in level by level, and each level is Lindley's recursion.
    """
    own = np.arange(len(arrival))
    ends, work_due, done = np.zeros((3, len(arrival)))
    for level in np.unique(allowed):
        level_work = np.where(allowed == level, work, 0)
        level_done = np.cumsum(level_work)
        # The last call that would be due no later than each, if it were of this level.
        last = np.searchsorted(arrival, arrival + (allowed - level), "right") - 1
        work_due += np.where(last >= 0, level_done[last], 0)
        done += level_done
        idle = np.maximum.accumulate(arrival - np.append(0, done[:-1]))
        ends = np.where(last >= 0, np.maximum(ends, work_due + idle[np.minimum(last, own)]), ends)
    return ends


def engine_scale(streams: Sequence[Stream], percentile: float, calls: int = CALLS) -> float:
    """The highest multiple of their rates at which all streams meet their SLOs; 0 if none."""
    drawn = draw_calls(streams, calls)
    shares = np.array([s.busy_ms / np.mean(s.service_ms) if s.busy_ms else 1.0 for s in streams])
    work = drawn.service * shares[drawn.owner]
    # What a call takes beyond its share of the device delays only itself.
    rest = np.maximum(0, drawn.service - work)
    allowed = np.array([stream.slo_ms for stream in streams])[drawn.owner]

    def meets(scale: float) -> bool:
        arrival = drawn.arrival / scale
        latency = finishes(arrival, work, allowed) - arrival + rest
        return all(
            np.percentile(latency[drawn.owner == n], percentile) <= stream.slo_ms
            for n, stream in enumerate(streams)
        )

    return highest_scale(meets, float(drawn.horizon_ms / work.sum()))
