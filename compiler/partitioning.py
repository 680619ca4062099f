"""Lowers a model's regions, each as a model of its own, with samples from the model's."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence

from trimfleet.compiler.check import checking
from trimfleet.compiler.check.noise import has_unseen_rounding
from trimfleet.compiler.check.samples import Sample
from trimfleet.compiler.entries import Compiler
from trimfleet.compiler.graph import source
from trimfleet.compiler.graph.importer import Importing
from trimfleet.compiler.live.inputs import Live
from trimfleet.compiler.live.size_tensors import Measures
from trimfleet.compiler.lowered import Entry, Partition
from trimfleet.compiler.partition.borders import record_samples
from trimfleet.compiler.partition.cut import cut_of
from trimfleet.compiler.partition.screening import Screening, is_random
from trimfleet.compiler.partition.source_graph import SourceGraph
from trimfleet.compiler.partition.symbols import Symbols
from trimfleet.compiler.partition.verdicts import NOT_TOGETHER, VARIES
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Port
from trimfleet.core.model import LeftOut

# The elements that a connected piece must touch. Below this, a call costs as much as the piece.
_LEAST_WORK = 1024


def _is_steady(model: SourceGraph, outputs: Sequence[Port], sample: Sample) -> bool:
    """Whether ONNX Runtime gives outputs that can be compared, and the same when it optimises."""
    if any(map(is_random, model.graph.nodes)) or has_unseen_rounding(model.graph.model):
        return False
    if not all(source.is_numeric(port.dtype) for port in outputs):
        return False
    file = checking.reference_file(model.path, model.folder)
    try:
        session = source.cpu_session(str(file), model.path.parent, optimised=True)
        found = session.run(None, sample.feed)
    except Exception:  # Its errors share no base. Without its optimiser there is only one way.
        return True
    return sample.accepts(found, None)


def _compiled(compiler: Compiler, model: SourceGraph, bare: Entry, sizes: Measures) -> Entry | None:
    with contextlib.suppress(BadInputError):
        check = functools.partial(model.check, bare, sizes)
        importing, made = compiler.importing(
            model.region(bare, sizes), bare.inputs, check, bare.live
        )
        if compiled := compiler.compiled(importing, made, bare):
            return compiler.entry(bare, compiled)
    return None


def partition_of(
    compiler: Compiler,
    model: SourceGraph,
    outputs: Sequence[Port],
    left_out: LeftOut,
    *,
    for_tvm: bool,
) -> Partition:
    """`for_tvm` makes regions of small pieces too, since our kernels are more exact than the plain
    code that would compute them in a program for TVM's virtual machine.
    """
    graph, check = model.graph, checking.Check(model.path, model.folder, model.inputs, outputs)
    sample, symbols = check.first, None
    if live := Live.of(model.ranges, model.inputs):
        feeds = [check.sample(each.number).feed for each in check.sizes]
        symbols = Symbols(graph, live, feeds, compiler.blobs)
    how = compiler.blobs, compiler.target, compiler.space, left_out, symbols
    verdicts = Screening(graph, *how).verdicts()
    cut = cut_of(graph, verdicts, 1 if for_tvm else _LEAST_WORK)
    entries, varying = record_samples(model, cut.regions, verdicts, check, compiler.scratch)
    regions, left = [], dict(cut.left)
    for bare in entries:
        if bare.name not in varying and (entry := _compiled(compiler, model, bare, cut.sizes)):
            regions.append(entry)
        else:
            why = VARIES if bare.name in varying else NOT_TOGETHER
            left[why] = dict(Counter(left.get(why)) + Counter(bare.operators))
    return Partition(tuple(regions), cut.sizes, left, _is_steady(model, outputs, sample))


def join_for_tvm(
    compiler: Compiler, model: SourceGraph, outputs: Sequence[Port], partition: Partition
) -> None:
    """Compiles the program by which TVM runs the whole model: the regions, and plain code."""
    around = model.around(partition.regions, partition.sizes)
    signatures = {region.name: (region.inputs, region.outputs) for region in partition.regions}
    compiler.compile_plain(Importing(around, model.inputs, (compiler.blobs,), signatures), outputs)
