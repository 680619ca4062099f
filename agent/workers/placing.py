"""Measures which of a model's entries beat ONNX Runtime's own nodes, and so go into model.onnx."""

import functools
import shutil
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime

from trimfleet.agent.workers import timing
from trimfleet.agent.workers.steps import EntryComparison, Placement
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.runtimes import Run
from trimfleet.compiler.graph.source import session_options
from trimfleet.compiler.linking import Chosen, Linker
from trimfleet.compiler.lowered import Entry, Lowered
from trimfleet.core.manifest import DROP_IN, LIBRARY, WHOLE
from trimfleet.core.precision import Layer
from trimfleet.runtime.native import open_library
from trimfleet.runtime.partitioned import session_with

_WINDOW_S, _ROUNDS = 0.01, 7
# A pool spins for 60 ms after a run, which every turn would have to wait out.
_SPIN_US = "2000"
# A region that starts this many times slower than its own nodes is not expected to catch up.
_WITHIN_REACH = 4
_CLEARLY_FASTER = 0.98


def usual_runs(run: Run, check: Check) -> list[tuple[timing.Call, float]]:
    """A call at each of a model's usual sizes, with its weight."""
    return [(functools.partial(run, feed), weight) for feed, weight in check.usual]


class Sessions:
    """ONNX Runtime's sessions of one linked selection, which `linked` holds the library of."""

    def __init__(self, linker: Linker, chosen: Chosen, linked: Path) -> None:
        self._linker, self._chosen, self._linked = linker, chosen, linked

    def layers(self, entries: Sequence[str]) -> tuple[Layer, ...]:
        return self._linker.layers(self._chosen, entries)

    def completed(self, folder: Path, kept: Sequence[str] | None = None) -> Path:
        """Writes the tuned model, in the place of any that is in `folder`."""
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._linked, folder)
        self._linker.complete(self._chosen, folder, kept)
        return folder

    def _session(
        self, folder: Path, model: Path | onnx.ModelProto, weights: Path
    ) -> onnxruntime.InferenceSession:
        options = session_options(self._linker.target.threads, weights.absolute())
        options.add_session_config_entry("session.intra_op.spin_duration_us", _SPIN_US)
        library = open_library((folder / LIBRARY).read_bytes(), folder / LIBRARY)
        given = model if isinstance(model, Path) else model.SerializeToString()
        return session_with(library, given, options)

    def of_file(self, folder: Path) -> onnxruntime.InferenceSession:
        return self._session(folder, folder / DROP_IN, folder)

    def ours(self, folder: Path, entry: Entry) -> onnxruntime.InferenceSession:
        """Just this entry's operator, from the folder's files."""
        return self._session(folder, self._linker.alone(self._chosen, entry), folder)

    def theirs(self, folder: Path, entry: Entry | None = None) -> onnxruntime.InferenceSession:
        """The source's own nodes: those of a region, or all."""
        source, partition = self._linker.graph, self._linker.lowered.partition
        if entry and entry.name != WHOLE and partition:
            return self._session(folder, source.region(entry, partition.sizes), source.path.parent)
        return self._session(folder, source.as_written(), source.path.parent)


def _in_turns(sessions: Sequence[onnxruntime.InferenceSession], check: Check) -> list[list[float]]:
    runs = (functools.partial(session.run, None) for session in sessions)
    calls = [timing.mixed(usual_runs(run, check)) for run in runs]
    once = max(map(timing.once, calls))
    return timing.apart_in_turns(calls, _WINDOW_S, timing.affordable(_ROUNDS, once))


def _comparison(ours: Sequence[float], theirs: Sequence[float]) -> EntryComparison:
    return EntryComparison(timing.median_ratio(theirs, ours), statistics.median(theirs))


def compare(sessions: Sessions, folder: Path, entry: Entry, check: Check) -> EntryComparison:
    """Both sides take and give row-major tensors, so each pays for its changes of layout."""
    both = sessions.ours(folder, entry), sessions.theirs(folder, entry)
    return _comparison(*_in_turns(both, check))


def compare_all(
    sessions: Sessions, folder: Path, entries: Sequence[Entry], checks: Mapping[str, Check]
) -> dict[str, EntryComparison]:
    return {entry.name: compare(sessions, folder, entry, checks[entry.name]) for entry in entries}


def attainable(comparisons: Mapping[str, EntryComparison], model_s: float) -> float:
    """The share of ONNX Runtime's time that lies in regions within reach of it.

    `model_s` is the model's time with all its regions.
    """
    theirs_s = model_s + sum(c.theirs_s - c.theirs_s / c.speedup for c in comparisons.values())
    hopeful_s = sum(c.theirs_s for c in comparisons.values() if c.speedup * _WITHIN_REACH > 1)
    return hopeful_s / max(theirs_s, hopeful_s) if hopeful_s else 0.0


def place(
    lowered: Lowered, sessions: Sessions, folder: Path, checks: Mapping[str, Check]
) -> Placement:
    """The regions that beat their own nodes; or the whole plan, unless they are clearly faster.

    `folder` has the model with every region.
    """
    comparisons = compare_all(sessions, folder, lowered.regions, checks)
    winners = tuple(name for name, each in comparisons.items() if each.speedup > 1)
    if not (lowered.whole and lowered.plan):
        return Placement(winners, comparisons)
    offers = [
        sessions.ours(folder, lowered.whole),
        sessions.of_file(sessions.completed(Path("winners"), winners)),
        sessions.theirs(folder),
    ]
    whole, parts, source = _in_turns(offers, checks[WHOLE])
    comparisons[WHOLE] = _comparison(whole, source)
    if comparisons[WHOLE].speedup > 1 and timing.median_ratio(parts, whole) > _CLEARLY_FASTER:
        return Placement((WHOLE,), comparisons)
    return Placement(winners if timing.median_ratio(parts, source) < 1 else (), comparisons)
