"""One model by itself: the default job, beside no trials, a long run and release 0.1.0."""

import statistics

from benchmarks import cost_jobs
from benchmarks.cost_jobs import Job
from benchmarks.cost_models import Model
from benchmarks.cost_plan import Plan
from benchmarks.cost_timing import Turns
from benchmarks.harness import Figures
from benchmarks.released import release_command

LONG, CONTROL = "long", "control"


def long_run(plan: Plan, model: Model) -> Job:
    flags = (*model.flags, "--stop=budget", f"--trials={plan.long_trials}")
    return cost_jobs.tune(plan.kept / f"{model.name}-{LONG}", model.path, *flags)


def released_jobs(plan: Plan, model: Model) -> dict[str, Job]:
    return {
        f"released{seed}": cost_jobs.tune(
            plan.kept / f"{model.name}-released{seed}",
            model.path,
            *plan.flags,
            f"--seed={seed}",
            command=release_command(),
        )
        for seed in (plan.seeds if model.suits_release else ())
    }


def own_jobs(plan: Plan, model: Model) -> dict[str, Job]:
    flags = {f"default{seed}": f"--seed={seed}" for seed in plan.seeds} | {"first": "--trials=0"}
    return {label: plan.tune(label, model, flag) for label, flag in flags.items()}


def figures_of(plan: Plan, jobs: dict[str, Job], turns: Turns) -> Figures:
    """Means over the seeds. A name with `to` is a ratio of latencies."""
    defaults = [f"default{seed}" for seed in plan.seeds]
    to_long = [turns.ratio(label, LONG) for label in defaults]
    figures = {
        "long_ms": turns.ms(LONG),
        "default_to_long": statistics.geometric_mean(to_long),
        "by_seed": " ".join(f"{ratio:.3f}" for ratio in to_long),
        "first_to_long": turns.ratio("first", LONG),
        "control_to_long": turns.ratio(CONTROL, LONG),
        "control_iqr": turns.spread(CONTROL, LONG),
        "rounds": len(turns.rounds_ms[LONG]),
        "trials": statistics.fmean(jobs[label].trials for label in defaults),
        "cpu_s": statistics.fmean(jobs[label].cpu_s for label in defaults),
        "first_cpu_s": jobs["first"].cpu_s,
        "long_trials": jobs[LONG].trials,
        "long_cpu_s": jobs[LONG].cpu_s,
    }
    if released := [label for label in jobs if label.startswith("released")]:
        ratios = map(turns.ratio, defaults, released)
        figures["default_to_released"] = statistics.geometric_mean(ratios)
        figures["released_trials"] = statistics.fmean(jobs[label].trials for label in released)
        figures["released_cpu_s"] = statistics.fmean(jobs[label].cpu_s for label in released)
    return figures
