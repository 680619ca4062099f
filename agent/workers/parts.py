"""Says what runs where in a delivered model.onnx, and why."""

from collections import Counter
from collections.abc import Iterable, Mapping

from trimfleet.agent.workers.steps import EntryComparison, Placement
from trimfleet.compiler.lowered import Entry, Lowered
from trimfleet.core.manifest import WHOLE
from trimfleet.core.model import Part
from trimfleet.core.text.user_text import listed

_MOST_OPERATORS = 4


def _operators(counts: Iterable[Mapping[str, int]]) -> str:
    together = sum(map(Counter, counts), Counter[str]())
    return listed([name for name, _ in together.most_common()], _MOST_OPERATORS)


def _why(comparison: EntryComparison | None, *, kept: bool) -> str:
    if comparison is None:
        return "ONNX Runtime cannot run the original nodes, so there is nothing to compare with"
    if comparison.speedup <= 1:
        return f"our kernels take {1 / comparison.speedup:.2f} times as long as ONNX Runtime"
    if kept:
        return f"in ONNX Runtime it takes {1 / comparison.speedup:.2f} of the original nodes' time"
    return "our kernels are faster alone, but the model is no faster with them"


def _part(entry: Entry, placement: Placement, share: float) -> Part:
    kept = entry.name in placement.kept
    name = "the whole model" if entry.name == WHOLE else f"region {entry.name.removeprefix(WHOLE)}"
    why = _why(placement.comparisons.get(entry.name), kept=kept)
    nodes = sum(entry.operators.values())
    return Part(f"{name} ({_operators([entry.operators])})", kept, nodes, why, share)


def parts_of(
    lowered: Lowered, placement: Placement, shares: Mapping[str, float], model_s: float
) -> tuple[Part, ...]:
    """`shares` are the kept regions', measured in the model, which takes `model_s`.

    A region that went back has the time that its own nodes took alone.
    """
    if lowered.whole and (WHOLE in placement.kept or not lowered.partition):
        return (_part(lowered.whole, placement, 1.0),)
    assert lowered.partition is not None
    parts, rest = [], 1 - sum(shares.values())
    for region in lowered.regions:
        comparison, share = placement.comparisons.get(region.name), shares.get(region.name, 0.0)
        if comparison and region.name not in placement.kept:
            share = min(rest, comparison.theirs_s / model_s)
            rest -= share
        parts.append(_part(region, placement, share))
    if left := lowered.partition.left:
        most = sorted(left.items(), key=lambda each: -sum(each[1].values()))
        why = "; ".join(f"{reason}: {_operators([counts])}" for reason, counts in most)
        nodes = sum(sum(counts.values()) for counts in left.values())
        parts.append(Part("the rest" if parts else "the whole model", False, nodes, why, rest))
    return tuple(parts)
