"""Sets the figures of `make bench-cost` beside their targets."""

import statistics
from collections.abc import Sequence

from benchmarks.harness import Figures

Rows = dict[str, Figures]


def _at_most(figure: float, target: float) -> Figures:
    return {"figure": figure, "target": f"<= {target}", "met": figure <= target}


def of_models(models: Sequence[Figures]) -> Rows:
    def mean(key: str, among: Sequence[Figures] = models) -> float:
        return statistics.geometric_mean(each[key] for each in among)

    def worst(key: str) -> float:
        return float(max(each[key] for each in models))

    noise = max(abs(each["control_to_long"] - 1) for each in models)
    rows = {
        "default / long run, geometric mean": _at_most(mean("default_to_long"), 1.02),
        "default / long run, worst model": _at_most(worst("default_to_long"), 1.05),
        "--trials 0 / long run, geometric mean": _at_most(mean("first_to_long"), 1.05),
        "--trials 0 / long run, worst model": _at_most(worst("first_to_long"), 1.15),
        "control / long run, geometric mean": {"figure": mean("control_to_long")},
        "control / long run, furthest from 1": {"figure": noise},
    }
    if floats := [each for each in models if "released_cpu_s" in each]:
        cost = sum(each["cpu_s"] for each in floats) / sum(e["released_cpu_s"] for e in floats)
        rows["CPU time / 0.1.0's, float32"] = _at_most(cost, 0.35)
        rows["latency / 0.1.0's, float32"] = _at_most(mean("default_to_released", floats), 1)
    return rows


def of_group(group: Figures) -> Rows:
    saving = 1 - group["group_cpu_s"] / group["baseline_cpu_s"]
    return {
        "group's saving": {"figure": saving, "target": ">= 0.41", "met": saving >= 0.41},
        "group's latency / baseline's": _at_most(group["group_to_baseline"], 1.02),
    }


def shares(group: Figures, models: Sequence[Figures]) -> Rows:
    """What each method saves, as a part of the baseline's CPU time. They add up to the saving.

    The single default jobs have the filter and the survey, but no ranking. They stand for such a
    group once all their start-ups but one are taken off.
    """
    baseline, filtered = group["baseline_cpu_s"], group["filtered_cpu_s"]
    singles = sum(each["cpu_s"] for each in models) - (len(models) - 1) * group["start_up_cpu_s"]
    saved = {
        "filter": baseline - filtered,
        "survey": filtered - singles,
        "ranking": singles - group["group_cpu_s"],
    }
    return {f"{name}'s share": {"figure": cpu_s / baseline} for name, cpu_s in saved.items()}


def of_overheads(overheads: Figures) -> Rows:
    return {
        "a convolution trial, all in, s": _at_most(overheads["conv_trial_s"], 0.2),
        "--help, s": _at_most(overheads["help_s"], 0.5),
        "peak memory, MiB": _at_most(overheads["peak_mib"], 2048),
    }


def of_peer(peer: Figures) -> Rows:
    return {
        "MetaSchedule's CPU time / ours": {"figure": peer["times_cheaper"]},
        "latency / MetaSchedule's": {"figure": peer["ours_to_peer"]},
    }
