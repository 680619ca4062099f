"""All models as one group: the default, and the sequential strategy without and with the filter."""

import statistics

import onnx.parser

from benchmarks import cost_jobs
from benchmarks.cost_jobs import Job
from benchmarks.cost_plan import Plan
from benchmarks.cost_single import LONG
from benchmarks.cost_timing import Turns
from benchmarks.harness import Figures

_FLAGS = {
    "group": (),
    "baseline": ("--strategy=sequential", "--filter=off"),
    "filtered": ("--strategy=sequential", "--filter=on"),
}
_TRIVIAL = """
<ir_version: 8, opset_import: ["" : 17]>
trivial (float[1, 16] x) => (float[1, 16] y) { y = Relu(x) }
"""


def group_jobs(plan: Plan) -> dict[str, Job]:
    cost_jobs.write_job_file(plan.models, job_file := plan.current / "group.toml")
    return {
        label: cost_jobs.tune(plan.current / f"all-{label}", job_file, *plan.flags, *flags)
        for label, flags in _FLAGS.items()
    }


def latencies_of(turns: Turns) -> Figures:
    """One model's part of the group's figures."""
    return {
        "group_to_baseline": turns.ratio("group", "baseline"),
        "filtered_to_baseline": turns.ratio("filtered", "baseline"),
        "group_to_long": turns.ratio("group", LONG),
    }


def _start_up_cpu_s(plan: Plan) -> float:
    """What a command costs whatever its models: that of building a model of one ReLU."""
    onnx.save(onnx.parser.parse_model(_TRIVIAL), path := plan.current / "trivial.onnx")
    job = cost_jobs.tune(plan.current / "trivial", path, "--trials=0")
    job.discard()
    return job.cpu_s


def figures_of(plan: Plan, jobs: dict[str, Job], by_model: dict[str, Figures]) -> Figures:
    """`by_model` has each model's latencies and its check."""
    means = {
        key: statistics.geometric_mean(each[key] for each in by_model.values())
        for key in ("group_to_baseline", "filtered_to_baseline", "group_to_long")
    }
    return {
        **{f"{label}_cpu_s": job.cpu_s for label, job in jobs.items()},
        **{f"{label}_trials": job.trials for label, job in jobs.items()},
        "start_up_cpu_s": _start_up_cpu_s(plan),
        **means,
        "right": all(each["right"] for each in by_model.values()),
        "by_model": by_model,
    }
