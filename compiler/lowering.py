"""Lowers a model once: whole if it can, and in regions if some of it is to stay ONNX."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from trimfleet.compiler.check import checking
from trimfleet.compiler.check.samples import ONNX_RUNTIME, Origin
from trimfleet.compiler.entries import Compiler
from trimfleet.compiler.gpu import nvrtc
from trimfleet.compiler.graph import source
from trimfleet.compiler.graph.exposing import expose_nodes
from trimfleet.compiler.graph.range_limits import require_indexable
from trimfleet.compiler.graph.support import require_known, require_supported
from trimfleet.compiler.live.inputs import Live
from trimfleet.compiler.lowered import INTERFACE, Entry, Lowered
from trimfleet.compiler.partition.cut import operators_of
from trimfleet.compiler.partition.drop_in import interface_of
from trimfleet.compiler.partition.source_graph import SourceGraph
from trimfleet.compiler.partitioning import join_for_tvm, partition_of
from trimfleet.compiler.plan.compiling import takes_any_workload
from trimfleet.compiler.precision.narrowed import FloatModel
from trimfleet.compiler.target import Target
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import WHOLE, Port
from trimfleet.core.model import InputShape, LeftOut, SpaceKind
from trimfleet.core.precision import Narrowing, Precision
from trimfleet.core.precision_rules import why_arch_lacks
from trimfleet.core.ranges import Range, Usual

LOWERING_VERSION = 8
"""Raise it when a model would give other workloads, or a workload another definition."""


def _require_numbers(kind: str, ports: Sequence[Port]) -> None:
    for port in ports:
        if not source.is_numeric(port.dtype):
            raise BadInputError(
                f"{kind} {port.name!r} is not a numeric tensor, which is unsupported. Export the "
                "model with only tensors of numbers as its inputs and outputs."
            )


@dataclass
class _Lowering:
    """The state of one model's lowering.

    `left_out` is None if nothing may stay ONNX. `outputs` are known once a sample has run.
    """

    path: Path
    compiler: Compiler
    sample: Path | None
    left_out: LeftOut | None
    ranges: Sequence[Range]
    usual: Sequence[Usual]
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    changed: bool = False

    @property
    def for_onnx_runtime(self) -> bool:
        on_cpu = self.compiler.target.gpu is None
        return on_cpu and Origin.read(self.compiler.folder).reference == ONNX_RUNTIME

    @property
    def live(self) -> Live | None:
        return Live.of(self.ranges, self.inputs)

    def record(self, model: onnx.ModelProto, *, varied: bool) -> checking.Check:
        path, folder = self.path, self.compiler.folder
        self.outputs = checking.record_samples(
            path,
            model,
            self.inputs,
            folder,
            self.sample,
            changed=self.changed,
            varied=varied,
            live=self.live,
            usual=self.usual,
        )
        return checking.Check(path, folder, self.inputs, self.outputs)

    def require_fallback(self, refusal: BadInputError) -> None:
        if self.left_out is None or not (self.outputs and self.for_onnx_runtime):
            raise refusal

    def refused(self, model: onnx.ModelProto, refusal: BadInputError) -> None:
        """Goes on only if ONNX Runtime can run the model. Its error may be the more telling one."""
        if self.left_out is not None and self.compiler.target.gpu is None and not self.outputs:
            try:
                self.record(model, varied=False).record_narrow(model, self.compiler.bfloat16)
            except checking.UnloadableError:
                require_known(model)
                require_supported(model)
                raise
        self.require_fallback(refusal)

    def partitioned(self, whole: Entry | None) -> Lowered:
        """A `whole` entry without a plan is one that TVM's virtual machine may be able to run."""
        model = SourceGraph(self.path, self.compiler.folder, self.inputs, self.ranges)
        for_tvm, left_out = whole is not None and whole.plan is None, self.left_out or LeftOut()
        partition = partition_of(self.compiler, model, self.outputs, left_out, for_tvm=for_tvm)
        if for_tvm:
            try:
                join_for_tvm(self.compiler, model, self.outputs, partition)
            except BadInputError as refusal:
                self.require_fallback(refusal)
                whole = None
        return Lowered(self.inputs, self.outputs, whole, partition, self.for_onnx_runtime)

    def lowered(self, model: onnx.ModelProto, precision: Precision) -> Lowered:
        """It lets go of the `model` once that is simplified, or the weights would be held twice."""
        compiler, left_out = self.compiler, self.left_out or LeftOut()
        if compiler.target.gpu is None:
            precision = Precision.FLOAT32
        elif precision is Precision.OWN:
            # The importer widens a float16 model to float32, so rounding it back loses nothing.
            precision = Precision.FLOAT16 if source.is_float16(model) else Precision.FLOAT32
        try:
            if left_out.wrong_nodes:
                raise BadInputError(
                    "some nodes give wrong results when compiled, and cannot stay ONNX: that needs "
                    "--target cpu, and a model that ONNX Runtime can run"
                )
            _require_numbers("input", self.inputs)
            importing, check = compiler.importing(
                model, self.inputs, lambda: self.record(model, varied=True), self.live
            )
            _require_numbers("output", self.outputs)
            if precision.narrows:
                check.record_rounding(model, precision)
            interface, operators = interface_of(model), operators_of(model.graph.node)
            whole = Entry(WHOLE, self.inputs, self.outputs, operators, live=self.live)
            model = onnx.ModelProto()
            compiled = compiler.compiled(importing, check, whole, precision=precision)
            if compiled is None and self.ranges:
                raise BadInputError(
                    "a model with ranges cannot be compiled whole if its sizes or branches depend "
                    "on the data, as this one's do. Give each size one value, as in --dim batch=1."
                )
        except BadInputError as refusal:
            self.refused(model, refusal)
            return self.partitioned(None)
        (compiler.folder / INTERFACE).write_bytes(interface.SerializeToString())
        if compiled is None:
            return self.partitioned(whole)
        whole = compiler.entry(whole, compiled)
        if left_out.slow_operators and self.for_onnx_runtime:
            return self.partitioned(whole)
        found = Lowered(self.inputs, self.outputs, whole, for_onnx_runtime=self.for_onnx_runtime)
        return replace(found, cuda_graph=compiled.cuda_graph, precision=precision)

    def opened(
        self,
        shapes: Sequence[InputShape],
        max_nodes: float,
        narrowing: Narrowing,
        calibration: Path | None,
        *,
        exposed: bool,
    ) -> onnx.ModelProto:
        original = source.open_model(self.path, max_nodes)
        self.inputs = source.fix_shapes(original, shapes, self.ranges)
        if live := self.live:
            require_indexable(original, live)
        model = source.upgraded(original)
        if narrowing:
            scratch, folder = self.compiler.scratch, self.compiler.folder
            wide = FloatModel(
                model, self.path, self.inputs, self.sample, calibration, scratch, self.ranges
            )
            model = wide.narrowed(narrowing, folder)
        self.changed = exposed or model is not original
        if exposed:
            expose_nodes(model)
        return model


def lower(
    path: Path,
    shapes: Sequence[InputShape],
    target: Target,
    folder: Path,
    max_nodes: float = math.inf,
    *,
    precision: Precision = Precision.OWN,
    sample: Path | None = None,
    exposed: bool = False,
    space: SpaceKind = SpaceKind.OWN,
    left_out: LeftOut | None = None,
    narrowing: Narrowing | None = None,
    calibration: Path | None = None,
    ranges: Sequence[Range] = (),
    usual: Sequence[Usual] = (),
) -> None:
    """Given `left_out`, that stays ONNX, as does whatever cannot be compiled. Without it, or for a
    GPU, a model that cannot be compiled whole is refused. A `narrowing` with int8 layers needs the
    file of `calibration` samples. `ranges` and `usual` are as in `Source`. A GPU's products take
    the `precision`.
    """
    narrowing = narrowing or Narrowing()
    if ranges and not takes_any_workload(target, space):
        raise BadInputError(
            "ranges of sizes are for a CPU, with --space own. Give each size one value, as in "
            "--dim batch=1."
        )
    if target.gpu:
        nvrtc.require_arch(target.gpu.arch)
        if problem := why_arch_lacks(target.gpu.arch, precision):
            raise BadInputError(problem)
    with tempfile.TemporaryDirectory() as scratch:
        compiler = Compiler(target, space, folder, path.parent, Path(scratch), narrowing.bfloat16)
        lowering = _Lowering(path, compiler, sample, left_out, ranges, usual)
        lowered = lowering.lowered(
            lowering.opened(shapes, max_nodes, narrowing, calibration, exposed=exposed),
            precision,
        )
        replace(lowered, narrowed=bool(narrowing), ranges=tuple(ranges)).write(folder)
