"""What tuning costs and what it gains, live, on six models that nothing was developed against.

The cases are each model by its name, `group`, `overheads` and `peer`. Naming some measures those
again, and `summary` measures nothing. Every job and case is saved under the CPU's name, so a run
that was cut short resumes. A whole run starts afresh only after a whole run that finished. The
long runs and release 0.1.0's jobs stay, in `kept/`, until you delete them.

`PEER_TRIALS` in the environment records MetaSchedule with another budget.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks import cost_group, cost_single, cost_summary, cost_yardstick, harness
from benchmarks.cost_jobs import Job
from benchmarks.cost_models import MODELS, Model
from benchmarks.cost_plan import Plan
from benchmarks.cost_single import CONTROL, LONG
from benchmarks.cost_timing import timed_and_checked
from benchmarks.cost_unseen import require_unseen
from benchmarks.paths import RECORDED_DIR, RESULTS_DIR, model_path
from trimfleet.core.system.host import class_prefix, cpu_model

GROUP, SUMMARY = "group", "summary"
_ON_YARDSTICK = {"overheads": cost_yardstick.overheads, "peer": cost_yardstick.against_peer}


def _in_group(model: Model) -> str:
    """The name under which a model's part of the group's figures waits for the other models'."""
    return f"{GROUP}-{model.name}"


def _measure_model(plan: Plan, model: Model, groups: dict[str, Job], *, single: bool) -> None:
    """Times the model's `single` jobs and its builds by the `groups`, all in the same turns."""
    own = cost_single.own_jobs(plan, model) if single else {}
    released = cost_single.released_jobs(plan, model) if single else {}
    jobs = {LONG: cost_single.long_run(plan, model), **own, **released}
    folders = {label: job.out for label, job in jobs.items()}
    folders |= {label: job.out / model.name for label, job in groups.items()}
    with tempfile.TemporaryDirectory(dir=plan.current) as scratch:
        # A copy, so that the control shares no memory with the long run, as no other build does.
        folders[CONTROL] = shutil.copytree(folders[LONG], Path(scratch, CONTROL))
        turns, check = timed_and_checked(model, folders, plan.timing_s)
    if groups:
        plan.save(_in_group(model), cost_group.latencies_of(turns) | check)
    if single:
        plan.save(model.name, cost_single.figures_of(plan, jobs, turns) | check)
    for job in own.values():
        job.discard()


def _measure_models(plan: Plan, cases: Collection[str]) -> None:
    needed = [model for model in plan.models if GROUP in cases or model.name in cases]
    for model in needed:
        model.write_if_missing()
    require_unseen(needed)
    groups = cost_group.group_jobs(plan) if GROUP in cases else {}
    for model in needed:
        untimed = {} if plan.saved(_in_group(model)) else groups
        if untimed or model.name in cases:
            _measure_model(plan, model, untimed, single=model.name in cases)
    if groups:
        by_model = {model.name: plan.saved(_in_group(model)) or {} for model in plan.models}
        plan.save(GROUP, cost_group.figures_of(plan, groups, by_model))
        for model in plan.models:
            plan.forget(_in_group(model))
        for job in groups.values():
            job.discard()


def _report(plan: Plan) -> None:
    """Prints all that is saved. The summary of the models is over those that are."""
    models = {model.name: saved for model in plan.models if (saved := plan.saved(model.name))}
    group, overheads, peer = (plan.saved(case) or {} for case in (GROUP, *_ON_YARDSTICK))
    by_model = {f"{name} in the group": each for name, each in group.pop("by_model", {}).items()}
    summary = cost_summary.of_models(list(models.values())) if models else {}
    if group:
        summary |= cost_summary.of_group(group)
    if group and len(models) == len(plan.models):
        summary |= cost_summary.shares(group, list(models.values()))
    if overheads:
        summary |= cost_summary.of_overheads(overheads)
    if peer:
        summary |= cost_summary.of_peer(peer)
    right = all(each["right"] for each in (*models.values(), group, peer) if each)
    summary["outputs match ONNX Runtime's"] = {"met": right}
    others = {GROUP: group, "overheads": overheads, "peer": peer}
    tables = ({case: figures} for case, figures in others.items() if figures)
    harness.report(models, by_model, *tables, summary)
    if not right:
        sys.exit("some outputs do not match ONNX Runtime's")


def run(plan: Plan, only: Sequence[str] = ()) -> None:
    known = [*(model.name for model in plan.models), GROUP, *_ON_YARDSTICK]
    if unknown := set(only) - {*known, SUMMARY}:
        sys.exit(f"no case {', '.join(unknown)}; the cases are {', '.join([*known, SUMMARY])}")
    finished = plan.current / "finished"
    if finished.exists() and not only:
        shutil.rmtree(plan.current)
    plan.current.mkdir(parents=True, exist_ok=True)
    cases = only or [case for case in known if not plan.saved(case)]
    _measure_models(plan, cases)
    for case, measure in _ON_YARDSTICK.items():
        if case in cases:
            plan.save(case, measure(plan))
    if not only:
        finished.touch()
    _report(plan)


if __name__ == "__main__":
    results = RESULTS_DIR / "cost" / class_prefix(cpu_model())
    peer_trials = int(os.environ.get("PEER_TRIALS", 0)) or None
    run(
        Plan(MODELS, Model(model_path("resnet18")), results, RECORDED_DIR, peer_trials),
        sys.argv[1:],
    )
