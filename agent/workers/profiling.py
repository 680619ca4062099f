"""Times each kernel of a tuned model where it runs: inside the whole model."""

import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from trimfleet.agent.workers.exercise import loaded
from trimfleet.agent.workers.roofline import measure_roofline
from trimfleet.agent.workers.steps import Profile, Profiled
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.manifest import WEIGHTS
from trimfleet.core.model import KernelTime, Roofline
from trimfleet.core.ranges import sizes_of
from trimfleet.runtime import Model

_SECONDS, _FEWEST_RUNS = 2.0, 5


def work_of(kernel: Mapping[str, Any], sizes: Mapping[str, int]) -> tuple[int, int, int] | None:
    """One call's FLOPs, and its bytes of weights and of activations, from the manifest's entry.

    None if they follow from other sizes than these, such as one that depends on the data.
    """
    if not (live := kernel.get("live")):
        return kernel["flops"], kernel["weight_bytes"], kernel["activation_bytes"]
    try:
        workload = msgspec.json.decode(live["workload"], type=Workload)
    except msgspec.DecodeError:  # Another release wrote it.
        return None
    known = {n: sizes[name] for n, name in enumerate(live["symbols"]) if name in sizes}
    if any(symbol.number not in known for symbol in workload.symbols):
        return None
    values = tuple(known.get(n, timed) for n, timed in enumerate(workload.sizes))
    workload = replace(workload, sizes=values)
    return workload.flops, workload.weight_bytes, workload.moved_bytes - workload.weight_bytes


def kernel_times(
    model: Model, feed: Mapping[str, Any], roofline: Roofline | None
) -> list[KernelTime]:
    """Slowest first."""
    sizes = sizes_of(model.manifest.ranges, {name: array.shape for name, array in feed.items()})
    seconds: dict[str, list[float]] = defaultdict(list)
    calls: Counter[str] = Counter()
    runs, began = 0, time.monotonic()
    while runs < _FEWEST_RUNS or time.monotonic() - began < _SECONDS:
        timed, runs = model.timed_calls(feed), runs + 1
        calls = Counter(symbol for symbol, _ in timed)
        for symbol in calls:
            seconds[symbol].append(sum(each for name, each in timed if name == symbol))
    known = {kernel["symbol"]: kernel for kernel in model.manifest.kernels}
    kernels = []
    for symbol, count in calls.items():
        total_us, described = 1e6 * statistics.median(seconds[symbol]), known.get(symbol, {})
        least_us, bound = None, ""
        if described and roofline and (work := work_of(described, sizes)):
            least_us, bound = roofline.limit(*work, described.get("precision", ""))
        kernels.append(
            KernelTime(
                name=described.get("task", symbol),
                candidate=described.get("candidate", ""),
                calls=count,
                total_us=total_us,
                of_roofline=least_us and count * least_us / total_us,
                bound=bound,
            )
        )
    return sorted(kernels, key=lambda kernel: -kernel.total_us)


def profile(step: Profile, target: Target) -> Profiled:
    model, feed = loaded(step.files, step.threads, step.sizes)
    weight_bytes = os.path.getsize(step.files[WEIGHTS])
    roofline = None if target.gpu else measure_roofline(target, weight_bytes)
    return Profiled(tuple(kernel_times(model, feed, roofline)), roofline)
