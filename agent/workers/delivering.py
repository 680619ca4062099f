"""Writes a tuned model, then checks and times the very files, loaded as the user will load them."""

import dataclasses
import functools
import shutil
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from trimfleet.agent.workers import model_run, placing, timing
from trimfleet.agent.workers.gpu_peer import Peer, gpu_peer
from trimfleet.agent.workers.linking import Linked, link_selections
from trimfleet.agent.workers.narrow_checks import accuracy_of, record_precision
from trimfleet.agent.workers.parts import parts_of
from trimfleet.agent.workers.steps import RESULT, Deliver, Delivered, EntryComparison, Placement
from trimfleet.agent.workers.versions.checks import check_delivered
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.runtimes import Run, session_to_time
from trimfleet.compiler.check.samples import ONNX_RUNTIME
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import DROP_IN, LIBRARY, WHOLE
from trimfleet.core.model import Evaluation, SizeTiming
from trimfleet.core.ranges import format_sizes
from trimfleet.runtime import Model, load
from trimfleet.runtime.native import NativeModel, open_library
from trimfleet.runtime.partitioned import OWN_NODES, PartitionedModel

_WINDOW_S, _ROUNDS, _SHARE_RUNS = 0.08, 7, 3
# Inside ONNX Runtime a plan takes about as long as through `load`, so this much settles the
# comparison, unless the model is so short that the cost of a call counts.
_SURE_SPEEDUP, _SHORT_S = 1.15, 100e-6
# Regions that each gain are kept, unless the model is slower with them by more than chance.
_NO_SLOWER = 0.99
_OUT = Path(RESULT)


def _checked(
    linker: Linker, sessions: placing.Sessions, checks: Mapping[str, Check], model: Model
) -> tuple[float, bool]:
    """The largest error, and whether that is only the regions'. Every way to run it is checked."""
    lowered, errors = linker.lowered, [0.0]
    if linker.target.gpu is None:
        for entry in (each for each in linker.entries if each.plan):
            judge = Check.first_sample if entry.name == WHOLE else Check.every_sample
            session = (
                sessions.of_file(_OUT) if not lowered.partition else sessions.ours(_OUT, entry)
            )
            errors.append(judge(checks[entry.name], functools.partial(session.run, None)))
    if linker.versions:
        whole = load(_OUT, threads=linker.target.threads, onnx_runtime=False)
        assert isinstance(whole, NativeModel)
        check_delivered(whole, checks[WHOLE], linker.target.threads)
    if not isinstance(model, PartitionedModel):
        return checks[WHOLE].every_sample(model.run), False
    if lowered.whole:
        checks[WHOLE].every_sample(
            load(_OUT, threads=linker.target.threads, onnx_runtime=False).run
        )
    # With no region, a narrowed model's file is the float source, which these samples are not of.
    is_source = lowered.narrowed and not linker.kept
    if lowered.partition and lowered.partition.steady and not is_source:
        return checks[WHOLE].every_size(model.run), False
    return max(errors), True


def _peer(step: Deliver, lowered: Lowered, model: Model, check: Check) -> Peer:
    source = Path(step.model.source)
    if check.first.reference != ONNX_RUNTIME:
        return Peer(None, "")
    if step.gpu:
        ((_, feed),) = check.timed
        outputs = model.run(feed) if lowered.cuda_graph else None
        return gpu_peer(source, step.precision, model.manifest, feed, outputs)
    session = session_to_time(source, step.threads)
    return Peer(functools.partial(session.run, None) if session else None, "")


def _timed(peer: Peer, model: Model, check: Check) -> Evaluation:
    """In turns with ONNX Runtime, if that can run the source. Each turn has all the sizes."""
    runs: list[Run] = [model.run, peer.run] if peer.run else [model.run]
    sizes, feeds = zip(*check.timed, strict=True)
    once = sum(timing.once(functools.partial(model.run, feed)) for feed in feeds)
    rounds, window_s = timing.affordable(_ROUNDS, once), _WINDOW_S / len(feeds)
    calls = ([functools.partial(run, feed) for run in runs] for feed in feeds)
    seconds = np.array(
        [timing.apart_in_turns(each, window_s, rounds, until_steady=True) for each in calls]
    )
    ours, *theirs = np.tensordot([each.weight for each in sizes], seconds, 1).tolist()
    found = Evaluation("", False, 0, *timing.median_and_spread_ms(ours), reference_note=peer.note)
    if check.sizes:
        medians = zip(sizes, (1e3 * np.median(seconds, -1)).tolist(), strict=True)
        by_size = tuple(SizeTiming(each.sizes, each.weight, *ms) for each, ms in medians)
        checked = sorted(check.sizes, key=lambda each: list(each.sizes.values()))
        found = replace(
            found,
            by_size=tuple(sorted(by_size, key=lambda each: list(each.sizes.values()))),
            checked_sizes=tuple(format_sizes(each.sizes) for each in checked),
        )
    if not theirs:
        return found
    speedups = tuple(peer / own for peer, own in zip(theirs[0], ours, strict=True))
    return replace(found, reference_ms=1e3 * statistics.median(theirs[0]), turn_speedups=speedups)


def _place_whole(
    linker: Linker, sessions: placing.Sessions, check: Check, timed: Evaluation
) -> Placement:
    """For a model without a partition. If the whole entry loses, model.onnx is the source again."""
    whole = linker.lowered.whole
    if whole is None or timed.reference_ms is None:
        return Placement((WHOLE,), {})
    comparison = EntryComparison(statistics.median(timed.turn_speedups), timed.reference_ms / 1e3)
    if 1 / _SURE_SPEEDUP < comparison.speedup < _SURE_SPEEDUP or comparison.theirs_s < _SHORT_S:
        comparison = placing.compare(sessions, _OUT, whole, check)
    if comparison.speedup > 1:
        return Placement((WHOLE,), {WHOLE: comparison})
    sessions.completed(_OUT, ())
    return Placement((), {WHOLE: comparison})


def _shares(model: Model, check: Check, threads: int) -> dict[str, float]:
    """Each region's part of the time of a few runs of model.onnx."""
    if not isinstance(model, PartitionedModel):
        library = open_library((_OUT / LIBRARY).read_bytes(), _OUT / LIBRARY)
        model = PartitionedModel(model.manifest, library, _OUT / DROP_IN, threads)
    seconds: dict[str, float] = defaultdict(float)
    for feed, weight in check.usual:
        runs = [model.timed_entries(feed) for _ in range(_SHARE_RUNS)]
        for name in runs[0]:
            took = min(sum(s for _, s in run.get(name, ())) for run in runs)
            seconds[name] += took * weight
    return {name: s / sum(seconds.values()) for name, s in seconds.items() if name != OWN_NODES}


def _measured(
    step: Deliver,
    linker: Linker,
    sessions: placing.Sessions,
    checks: Mapping[str, Check],
    model: Model,
) -> Delivered:
    first = checks[WHOLE].first
    error, by_region = _checked(linker, sessions, checks, model)
    run = timing.mixed(placing.usual_runs(model.run, checks[WHOLE]))
    windows = [timing.sustain(run, step.window_s)] if step.window_s else []
    found = _timed(_peer(step, linker.lowered, model, checks[WHOLE]), model, checks[WHOLE])
    found = replace(found, max_error=error, by_region=by_region, checked_against=first.reference)
    return Delivered(replace(found, accuracy=accuracy_of(linker, model.run)), windows)


def _placed(linker: Linker, sessions: placing.Sessions, checks: Mapping[str, Check]) -> Placement:
    """Of a partitioned model, which is written with it unless that takes another library."""
    lowered, every = linker.lowered, tuple(region.name for region in linker.lowered.regions)
    sessions.completed(_OUT)
    if not lowered.for_onnx_runtime:
        return Placement(every, {})
    placement = placing.place(lowered, sessions, _OUT, checks)
    if placement.kept != every and linker.suits(placement.kept):
        sessions.completed(_OUT, placement.kept)
    return placement


def _again(placement: Placement) -> Delivered:
    shutil.rmtree(_OUT)
    return Delivered(Evaluation(), placement=placement)


def _write(
    step: Deliver, linker: Linker, sessions: placing.Sessions, checks: Mapping[str, Check]
) -> Delivered:
    """May instead answer with a `placement`, with which the step is to be repeated.

    This one cannot link again without the regions that lost: it has run the model's code, so it
    may start no process.
    """
    lowered, placement = linker.lowered, step.placement
    if lowered.partition and not placement:
        placement = _placed(linker, sessions, checks)
        if not linker.suits(placement.kept):
            return _again(placement)
        linker = dataclasses.replace(linker, kept=placement.kept)
    else:
        sessions.completed(_OUT)
    model = load(_OUT, threads=step.threads)
    done = _measured(step, linker, sessions, checks, model)
    found = done.evaluation
    if step.gpu:
        return replace(done, evaluation=replace(found, layers=sessions.layers([WHOLE])))
    placement = placement or _place_whole(linker, sessions, checks[WHOLE], found)
    has_regions = bool(placement.kept) and WHOLE not in placement.kept and lowered.for_onnx_runtime
    # A region can win alone and lose in the model, where ONNX Runtime fuses across its border.
    is_slower = statistics.median(found.turn_speedups or [1]) < _NO_SLOWER
    if has_regions and is_slower and model.manifest.partitioned:
        return _again(replace(placement, kept=()))
    shares = _shares(model, checks[WHOLE], step.threads) if has_regions else {}
    parts = parts_of(lowered, placement, shares, found.latency_ms / 1e3)
    entries = placement.kept if model.manifest.partitioned else (WHOLE,)
    if not (model.manifest.partitioned or lowered.plan):  # TVM's program calls every region.
        entries = tuple(region.name for region in lowered.regions)
    return replace(done, evaluation=replace(found, parts=parts, layers=sessions.layers(entries)))


def _winner(selections: Sequence[Linked]) -> int:
    if len(selections) == 1:
        return 0
    # The winner meets the other samples once it has been written.
    checked = [model_run.check_tuned_entries(each, Check.first_sample) for each in selections]
    return model_run.fastest(checked).chosen


def deliver(step: Deliver, target: Target) -> Delivered:
    kept = step.placement.kept if step.placement else None
    selections = link_selections(step.model, target, kept, to_deliver=True)
    chosen = _winner(selections)
    winner = selections[chosen]
    winner.check_quantised()
    done = _write(step, winner.linker, winner.sessions, winner.checks)
    if done.placement is None:
        record_precision(_OUT, done.evaluation)
    return replace(done, evaluation=replace(done.evaluation, chosen=chosen))
