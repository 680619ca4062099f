"""Checks the linked selections of a whole model, and times them or runs them for the meters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from trimfleet.agent.workers import placing, timing
from trimfleet.agent.workers.duel import duel
from trimfleet.agent.workers.linking import Linked, link_selections
from trimfleet.agent.workers.steps import MeterModel, RunWindow, TimeModel
from trimfleet.compiler.build import symbol_of
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.runtimes import Run
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import WHOLE
from trimfleet.core.model import Evaluation
from trimfleet.runtime import Model

EVERY_REGION = Path("every region")
"""The folder of the model that `with_every_region` writes."""
_WINDOW_S, _ROUNDS, _FEW_ROUNDS = 0.01, 9, 3
_CLEARLY_FASTER = 0.98

Judge = Callable[[Check, Run], float]
"""A method of `Check`, which says what samples are tried. It returns the largest error."""


@dataclass(frozen=True)
class Checked:
    """A selection that is loaded, and has passed its check. `models` are its tuned entries."""

    linked: Linked
    models: Mapping[str, Model]
    max_error: float

    def call(self) -> timing.Call:
        """Runs the tuned entries at their usual sizes."""
        checks = self.linked.checks
        each = [placing.usual_runs(model.run, checks[name]) for name, model in self.models.items()]
        return timing.mixed([run for runs in each for run in runs])


def _tuned(linked: Linked, models: Mapping[str, Model]) -> dict[str, Model]:
    return {entry.name: models[entry.name] for entry in linked.tuned_entries}


def _max_error(linked: Linked, models: Mapping[str, Model], judge: Judge) -> float:
    if linked.linker.target.gpu:  # The first call captures the graph, and later ones replay it.
        linked.checks[WHOLE].first_sample(models[WHOLE].run)
    errors = (judge(linked.checks[name], model.run) for name, model in models.items())
    return max(errors, default=0.0)


def check_tuned_entries(linked: Linked, judge: Judge) -> Checked:
    models = _tuned(linked, linked.load_entries())
    return Checked(linked, models, _max_error(linked, models, judge))


def check_everything(linked: Linked) -> Checked:
    """Each quantised layer, and then every entry on every sample."""
    models = linked.load_entries()
    linked.check_quantised()
    return Checked(linked, _tuned(linked, models), _max_error(linked, models, Check.every_sample))


def _timed(calls: Sequence[timing.Call], rounds: int = _ROUNDS) -> list[list[float]]:
    once = timing.once(calls[0])
    runs, rounds = timing.runs_in(_WINDOW_S, once), timing.affordable(rounds, once)
    return timing.in_turns(calls, runs, rounds)


def fastest(selections: Sequence[Checked], rounds: int = _ROUNDS) -> Evaluation:
    """The first, unless another is clearly faster.

    A partitioned model's only selection is not timed, since `in_onnx_runtime` will do that.
    """
    first = selections[0]
    against = first.linked.checks[WHOLE].first.reference
    if len(selections) == 1 and first.linked.is_partitioned:
        return Evaluation(max_error=first.max_error, checked_against=against)
    seconds = _timed([each.call() for each in selections], rounds)
    ratios = [timing.median_ratio(each, seconds[0]) for each in seconds]
    best = ratios.index(min(ratios)) if min(ratios) < _CLEARLY_FASTER else 0
    latency_ms, spread_ms = timing.median_and_spread_ms(seconds[best])
    return Evaluation(
        chosen=best,
        latency_ms=latency_ms,
        spread_ms=spread_ms,
        max_error=selections[best].max_error,
        checked_against=against,
        ratio=1 / ratios[1] if len(ratios) == 2 else None,
    )


def with_every_region(linked: Linked) -> Run:
    """A partitioned model in ONNX Runtime, which calls all of its regions."""
    sessions = linked.sessions
    return functools.partial(sessions.of_file(sessions.completed(EVERY_REGION)).run, None)


def in_onnx_runtime(linked: Linked, run: Run, judge: Judge, found: Evaluation) -> Evaluation:
    """Checks and times a partitioned model. Its figures replace those that its regions had."""
    partition, check = linked.linker.lowered.partition, linked.checks[WHOLE]
    assert partition is not None
    if partition.steady:
        found = replace(found, max_error=judge(check, run))
    (seconds,) = _timed([timing.mixed(placing.usual_runs(run, check))])
    latency_ms, spread_ms = timing.median_and_spread_ms(seconds)
    return replace(
        found, latency_ms=latency_ms, spread_ms=spread_ms, by_region=not partition.steady
    )


def _changed(challenger: Linked, incumbent: Linked) -> dict[str, str]:
    """The workloads in which they differ, by their kernels' symbols."""
    calls = {call.digest: call for entry in challenger.tuned_entries for call in entry.calls}
    return {
        symbol_of(call): digest
        for digest, call in calls.items()
        if challenger.chosen.get(digest) != incumbent.chosen.get(digest)
    }


def _challenged(challenger: Checked, incumbent: Checked) -> Evaluation:
    """As `fastest`, with what each of the challenger's kernels changes."""
    changed = _changed(challenger.linked, incumbent.linked)
    found = duel(challenger.models, incumbent.models, challenger.linked.checks, list(changed))
    chosen = int(1 / found.ratio < _CLEARLY_FASTER)
    winner = (challenger, incumbent)[chosen]
    if winner.linked.is_partitioned:
        timed = _whole(winner, fastest([winner]))
        ours = min(1, 1e3 * found.incumbent_s / timed.latency_ms)
    else:
        timed, ours = fastest([winner], _FEW_ROUNDS), 1.0
    changes = {changed[symbol]: ours * change for symbol, change in found.changes.items()}
    return replace(timed, chosen=chosen, ratio=1 + ours * (found.ratio - 1), changes=changes)


def _whole(winner: Checked, found: Evaluation) -> Evaluation:
    linked = winner.linked
    return in_onnx_runtime(linked, with_every_region(linked), Check.first_sample, found)


def time_model(step: TimeModel, target: Target) -> Evaluation:
    selections = link_selections(step.model, target)
    checked = [check_tuned_entries(each, Check.every_variation) for each in selections]
    if (
        len(checked) == 2
        and all(entry.plan for entry in selections[0].tuned_entries)
        and not step.gpu
    ):
        return _challenged(*checked)
    found = fastest(checked)
    if checked[found.chosen].linked.is_partitioned:  # The ratio is only that of its regions.
        return replace(_whole(checked[found.chosen], found), ratio=None)
    return found


def meter_model(step: MeterModel, target: Target) -> list[list[RunWindow]]:
    selections = link_selections(step.model, target)
    calls = [check_tuned_entries(each, Check.every_variation).call() for each in selections]
    _timed(calls)  # Warms them up.
    return timing.windows_in_turns(calls, step.window_s / 2)
