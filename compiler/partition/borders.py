"""Gives each region samples of its own: the values on its border in runs of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from trimfleet.compiler.check import checking, runtimes
from trimfleet.compiler.check.samples import Origin, Sized, save_sample
from trimfleet.compiler.live.formulas import shape_at
from trimfleet.compiler.live.inputs import Live, with_shapes
from trimfleet.compiler.lowered import Entry
from trimfleet.compiler.partition.cut import Region
from trimfleet.compiler.partition.source_graph import SourceGraph
from trimfleet.compiler.partition.verdicts import Verdicts
from trimfleet.core.manifest import WHOLE
from trimfleet.core.ranges import format_sizes
from trimfleet.runtime.tensors import Array

_Run = tuple[str, Sized | None, dict[str, Array]]
"""A sample's description, its sizes if it is there for those, and every value on a border."""


def _runs(
    model: SourceGraph, regions: Sequence[Region], check: checking.Check, scratch: Path
) -> Iterator[_Run]:
    """The first sample, each variation, and each other size."""
    feed, sizes = check.first.feed, check.sizes
    crossing = (name for region in regions for name in (*region.inputs, *region.outputs))
    names, graph = [name for name in dict.fromkeys(crossing) if name not in feed], model.graph
    probe = graph.extract(graph.model.graph.input, [onnx.ValueInfoProto(name=n) for n in names])
    (scratch / "probe.onnx").write_bytes(probe.SerializeToString())
    reference = runtimes.Reference(scratch / "probe.onnx", model.path.parent)

    def values(feed: dict[str, Array]) -> dict[str, Array]:
        return feed | dict(zip(names, reference.run(feed, may_fall_back=True), strict=True))

    yield "", sizes[0] if sizes else None, values(feed)
    # Small inputs keep their values, since one may set the length of all that follows.
    for description, varied, found in checking.varied_runs(reference, feed, probe, given=True):
        yield description, None, varied | dict(zip(names, found, strict=True))
    for each in sizes[1:]:
        yield format_sizes(each.sizes), each, values(check.sample(each.number).feed)


@dataclass
class _Samples:
    """One region's samples. It `varies` if its sizes were seen to be other than was inferred."""

    entry: Entry
    folder: Path
    described: list[str] = field(default_factory=list)
    sizes: dict[tuple[int, ...], Sized] = field(default_factory=dict)
    varies: bool = False

    def _is_as_inferred(self, values: dict[str, Array]) -> bool:
        entry, live = self.entry, self.entry.live
        ports = [*entry.inputs, *entry.outputs]
        if live:
            symbols = live.values_of(values[port.name] for port in entry.inputs)
            ports = with_shapes(
                ports, [shape_at(s, symbols) for s in (*live.inputs, *live.outputs)]
            )
        return ports == [checking.port_of(port.name, values[port.name]) for port in ports]

    def add(self, description: str, sized: Sized | None, values: dict[str, Array]) -> None:
        entry, live = self.entry, self.entry.live
        self.varies |= not self._is_as_inferred(values)
        feed = {port.name: values[port.name] for port in entry.inputs}
        found = [values[port.name] for port in entry.outputs]
        is_timed = sized is not None and sized.weight is not None
        if self.varies or (description and not is_timed and checking.share_of_nans(found) == 1):
            return
        if live and sized and (symbols := live.values_of(feed.values())) in self.sizes:
            if is_timed:
                weight = (self.sizes[symbols].weight or 0) + (sized.weight or 0)
                self.sizes[symbols] = replace(self.sizes[symbols], weight=weight)
            return
        if description and sized and not live:
            return
        self.described += filter(None, [description])
        if live and sized:
            self.sizes[symbols] = Sized(len(self.described), live.sizes(symbols), sized.weight)
        save_sample(self.folder, len(self.described), feed, found, entry.name)

    def save(self) -> None:
        origin, sizes = Origin.read(self.folder), tuple(self.sizes.values())
        own = Origin(origin.reference, origin.half, tuple(self.described), sizes=sizes)
        own.save(self.folder, self.entry.name)


def _bare(number: int, region: Region, verdicts: Verdicts, values: dict[str, Array]) -> Entry:
    sides = region.inputs, region.outputs
    inputs, outputs = (tuple(checking.port_of(n, values[n]) for n in names) for names in sides)
    live = None
    if verdicts.names:
        live = Live.of_part(
            verdicts.names, *([verdicts.shapes[n] for n in names] for names in sides)
        )
    return Entry(f"{WHOLE}{number}", inputs, outputs, region.operators, live=live)


def record_samples(
    model: SourceGraph,
    regions: Sequence[Region],
    verdicts: Verdicts,
    check: checking.Check,
    scratch: Path,
) -> tuple[list[Entry], set[str]]:
    """The regions as bare entries, and the names of those whose sizes were seen to vary."""
    samples: list[_Samples] = []
    for description, sized, values in _runs(model, regions, check, scratch) if regions else ():
        if not samples:
            entries = (_bare(n, region, verdicts, values) for n, region in enumerate(regions, 1))
            samples = [_Samples(entry, model.folder) for entry in entries]
        for each in samples:
            each.add(description, sized, values)
    for each in samples:
        each.save()
    return [each.entry for each in samples], {each.entry.name for each in samples if each.varies}
