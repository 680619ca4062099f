"""Links, checks and times whole models."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from trimfleet.agent.workers import placing, sandbox, timing
from trimfleet.agent.workers.delivering import deliver
from trimfleet.agent.workers.narrow_checks import accuracy_of, check_quantised
from trimfleet.agent.workers.steps import RESULT, Assemble, Built, Evaluate, Evaluated
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.live.size_tensors import Measures
from trimfleet.compiler.lowered import Entry, Lowered
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import WHOLE
from trimfleet.core.model import Evaluation, LeftOut
from trimfleet.core.space import Candidate
from trimfleet.runtime import Model

_WINDOW_S, _ROUNDS = 0.01, 9
_CLEARLY_FASTER = 0.98


def _by_workload(selection: tuple[Built, ...]) -> dict[str, Candidate]:
    return {built.candidate.workload: built.candidate for built in selection}


def _link(linker: Linker, selection: tuple[Built, ...], out: Path) -> None:
    linker.link(_by_workload(selection), [Path(built.path) for built in selection], out)


def _checks(linker: Linker) -> dict[str, Check]:
    """For the whole model, and for each region in the library."""
    lowered = linker.lowered
    sizes = lowered.partition.sizes if lowered.partition else Measures()
    checks = {e.name: linker.graph.check(e, sizes) for e in linker.entries if e.name != WHOLE}
    return checks | {WHOLE: lowered.check(linker.source, linker.folder)}


def _is_partitioned(lowered: Lowered) -> bool:
    return lowered.partition is not None and lowered.for_onnx_runtime


def _raced(linker: Linker) -> list[Entry]:
    """The entries whose time tuning should lower."""
    wanted = not _is_partitioned(linker.lowered)
    return [entry for entry in linker.entries if (entry.name == WHOLE) == wanted]


def _run_all(models: Mapping[str, Model], checks: Mapping[str, Check]) -> timing.Call:
    each = [placing.usual_runs(model.run, checks[name]) for name, model in models.items()]
    return timing.mixed([run for runs in each for run in runs])


def _timed(call: timing.Call, others: Sequence[timing.Call] = ()) -> list[list[float]]:
    once = timing.once(call)
    runs, rounds = timing.runs_in(_WINDOW_S, once), timing.affordable(_ROUNDS, once)
    return timing.in_turns([call, *others], runs, rounds)


def _race(step: Evaluate, linker: Linker, checks: Mapping[str, Check]) -> Evaluated:
    """Checks the linked selections, and finds the fastest."""
    raced, calls, errors = _raced(linker), [], []
    for index, selection in enumerate(step.selections):
        every = linker.load_entries(_by_workload(selection), Path(str(index)))
        if step.assess:
            check_quantised(linker, _by_workload(selection), Path(str(index)), checks)
        models = {entry.name: every[entry.name] for entry in raced}
        calls.append(_run_all(models, checks))
        if step.gpu:  # The first call captures the graph, and only later ones replay it.
            checks[WHOLE].first_sample(models[WHOLE].run)
        # The winner of a delivery meets the other samples once it has been written.
        judge = Check.first_sample if step.deliver_to else Check.every_variation
        judge = Check.every_sample if step.assess else judge
        judged = every if step.assess else models
        errors.append(max((judge(checks[n], m.run) for n, m in judged.items()), default=0.0))
    found = Evaluation(max_error=errors[0])
    if len(calls) > 1 or not _is_partitioned(linker.lowered):
        seconds = _timed(calls[0], calls[1:])
        ratios = [timing.median_ratio(each, seconds[0]) for each in seconds]
        best = ratios.index(min(ratios)) if min(ratios) < _CLEARLY_FASTER else 0
        figures = timing.median_and_spread_ms(seconds[best])
        found = Evaluation("", False, best, *figures, errors[best])
    if step.assess and linker.lowered.for_onnx_runtime:
        slow = placing.slow_operators(raced, models, checks)
        found = replace(found, left_out=LeftOut(slow_operators=slow))
    if step.assess and not _is_partitioned(linker.lowered):
        found = replace(found, accuracy=accuracy_of(linker, models[WHOLE].run))
    metered = step.window_s and not step.deliver_to
    windows = timing.windows_in_turns(calls, step.window_s / 2) if metered else []
    return Evaluated(replace(found, checked_against=checks[WHOLE].first.reference), windows)


def _in_onnx_runtime(
    step: Evaluate,
    linker: Linker,
    sessions: placing.Sessions,
    checks: Mapping[str, Check],
    found: Evaluation,
) -> Evaluation:
    """Checks and times a partitioned model with all its regions."""
    lowered = linker.lowered
    assert lowered.partition is not None
    folder = sessions.completed(Path("every region"))
    run = functools.partial(sessions.of_file(folder).run, None)
    if lowered.partition.steady:
        judge = Check.every_size if step.assess else Check.first_sample
        found = replace(found, max_error=judge(checks[WHOLE], run))
    usual = timing.mixed(placing.usual_runs(run, checks[WHOLE]))
    latency_ms, spread_ms = timing.median_and_spread_ms(_timed(usual)[0])
    found = replace(found, latency_ms=latency_ms, spread_ms=spread_ms)
    if step.assess:
        comparisons = placing.compare_all(sessions, folder, lowered.regions, checks)
        found = replace(found, attainable=placing.attainable(comparisons, latency_ms / 1e3))
        found = replace(found, accuracy=accuracy_of(linker, run))
    return replace(found, by_region=not lowered.partition.steady)


def _linker(step: Evaluate, target: Target, *, checked: bool) -> Linker:
    folder, prepared, source = Path(step.lowered), Path(step.prepared), Path(step.model)
    kept = step.placement.kept if step.placement else None
    return Linker(
        Lowered.read(folder), folder, prepared, target, step.device_class, source, checked, kept
    )


def _evaluate(step: Evaluate, target: Target) -> Evaluated:
    linker = _linker(step, target, checked=True)
    for index, selection in enumerate(step.selections):
        os.mkdir(str(index))
        _link(linker, selection, Path(str(index)))
    sandbox.forbid_processes()
    checks, race = _checks(linker), Evaluated(Evaluation())
    if len(step.selections) > 1 or not step.deliver_to:
        race = _race(step, linker, checks)
    winner = race.evaluation.chosen
    sessions = placing.Sessions(linker, _by_workload(step.selections[winner]), Path(str(winner)))
    if step.deliver_to:
        chosen = _by_workload(step.selections[winner])
        check_quantised(linker, chosen, Path(str(winner)), checks)
        done = deliver(step, linker, sessions, checks)
        return replace(done, evaluation=replace(done.evaluation, chosen=winner))
    if _is_partitioned(linker.lowered):
        found = _in_onnx_runtime(step, linker, sessions, checks, race.evaluation)
        return replace(race, evaluation=found)
    return race


def evaluate(step: Evaluate, target: Target) -> Evaluated:
    try:
        return _evaluate(step, target)
    except MismatchError as error:
        if not step.assess:
            raise
        left_out = LeftOut(wrong_nodes=(error.output,))
        return Evaluated(Evaluation(f"wrong result: {error}", wrong=True, left_out=left_out))


def assemble(step: Assemble, target: Target) -> Evaluated:
    linker, (selection, *_) = _linker(step, target, checked=False), step.selections
    os.mkdir(RESULT)
    _link(linker, selection, Path(RESULT))
    if step.deliver_to:
        linker.complete(_by_workload(selection), Path(RESULT))
    return Evaluated(Evaluation(unchecked=True))
