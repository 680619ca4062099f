"""Assesses a whole model: what in it is wrong or slow, and how much of it tuning could improve."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trimfleet.agent.workers import model_run, placing
from trimfleet.agent.workers.linking import Linked, link_selections
from trimfleet.agent.workers.narrow_checks import accuracy_of
from trimfleet.agent.workers.steps import AssessModel
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.lowered import Entry
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import WHOLE
from trimfleet.core.model import Evaluation, LeftOut
from trimfleet.runtime import Model

# An operator without a sketch goes back if it takes this share of the time of the kernels that
# have one, and long enough to repay the copies at a region's border.
_SLOW_SHARE, _SLOW_S, _PROFILE_RUNS = 0.1, 100e-6, 3


def _slow_operators(
    entries: Sequence[Entry], models: Mapping[str, Model], checks: Mapping[str, Check]
) -> tuple[str, ...]:
    """Those whose plain code takes much of these entries' time."""
    runs: dict[str, list[float]] = defaultdict(list)
    plans = {entry.name: entry.plan for entry in entries if entry.plan}
    if not any(call.plain for plan in plans.values() for call in plan.calls):
        return ()
    for _ in range(_PROFILE_RUNS):
        seconds = defaultdict(float, {"": 0.0})
        for name, plan in plans.items():
            operators = {call.name: call.plain for call in plan.calls}
            for feed, weight in checks[name].usual:
                for call, took in models[name].timed_calls(feed):
                    seconds[operators[call]] += took * weight
        for operator, total in seconds.items():
            runs[operator].append(total)
    least = max(_SLOW_S, _SLOW_SHARE * min(runs.pop("")))
    return tuple(sorted(operator for operator, times in runs.items() if min(times) >= least))


def _assess_entries(selections: Sequence[Linked]) -> Evaluation:
    checked = [model_run.check_everything(each) for each in selections]
    found = model_run.fastest(checked)
    linked, models = checked[-1].linked, checked[-1].models
    if linked.linker.lowered.for_onnx_runtime:
        slow = _slow_operators(linked.tuned_entries, models, linked.checks)
        found = replace(found, left_out=LeftOut(slow_operators=slow))
    if linked.is_partitioned:
        return found
    return replace(found, accuracy=accuracy_of(linked.linker, models[WHOLE].run))


def _assess_in_onnx_runtime(linked: Linked, found: Evaluation) -> Evaluation:
    run, regions = model_run.with_every_region(linked), linked.linker.lowered.regions
    found = model_run.in_onnx_runtime(linked, run, Check.every_size, found)
    comparisons = placing.compare_all(
        linked.sessions, model_run.EVERY_REGION, regions, linked.checks
    )
    attainable = placing.attainable(comparisons, found.latency_ms / 1e3)
    return replace(found, attainable=attainable, accuracy=accuracy_of(linked.linker, run))


def assess_model(step: AssessModel, target: Target) -> Evaluation:
    """A wrong result is an answer here, which names the output that differs."""
    try:
        selections = link_selections(step.model, target)
        found = _assess_entries(selections)
        winner = selections[found.chosen]
        return _assess_in_onnx_runtime(winner, found) if winner.is_partitioned else found
    except MismatchError as error:
        left_out = LeftOut(wrong_nodes=(error.output,))
        return Evaluation(f"wrong result: {error}", wrong=True, left_out=left_out)
