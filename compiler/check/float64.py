"""Runs an ONNX model in float64, a node at a time, for where float32 cannot be the judge.

A node runs in ONNX Runtime if that has a float64 kernel for it, and otherwise in `onnx.reference`.
One that neither has in float64, such as com.microsoft.Attention, stays float32.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from trimfleet.compiler.graph import weights
from trimfleet.compiler.graph.source import cpu_session
from trimfleet.compiler.graph.support import inlined, name_of
from trimfleet.runtime.tensors import Array

Feed = Mapping[str, Array]
_Runner = Callable[[Feed], Sequence[Any]]

# These stay float32: `onnx.reference` loops over their elements in Python, or they take no other.
_FLOAT32_ONLY = {
    *("AveragePool", "ConvTranspose", "GridSample", "LRN", "LpPool", "MaxPool", "MaxUnpool"),
    *("NonMaxSuppression", "Resize", "RoiAlign", "Upsample"),
    *("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"),
}
# ONNX Runtime loses the tails of these, or overflows, in float64 too.
_WITHOUT_TAILS = {"Sigmoid", "ReduceLogSumExp"}
# ONNX Runtime takes integers through float64 in these.
_INEXACT_FOR_INTEGERS = {"Mod", "Pow", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
# These select or compare floats, and so add no rounding error.
_EXACT = {
    *("Abs", "ArgMax", "ArgMin", "Cast", "Ceil", "Clip", "Compress", "Concat", "Dropout", "Equal"),
    *("Expand", "Flatten", "Floor", "Gather", "GatherElements", "GatherND", "GlobalMaxPool"),
    *("Greater", "GreaterOrEqual", "Hardmax", "Identity", "Less", "LessOrEqual", "Max", "MaxPool"),
    *("Min", "Neg", "NonZero", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Round"),
    *("Sign", "Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unique"),
    *("Unsqueeze", "Where"),
}
_TINY = float(np.finfo(np.float32).tiny)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _overflows(x: Array, to: np.dtype[Any]) -> bool:
    if not _is_float(x) or to.kind not in "iu":
        return False
    return bool(((x <= np.iinfo(to).min - 1.0) | (x >= np.iinfo(to).max + 1.0)).any())


def _floats_as(dtype: type, feed: Feed) -> dict[str, Array]:
    return {name: x.astype(dtype, copy=False) if _is_float(x) else x for name, x in feed.items()}


def _skip_layer_normalization(node: onnx.NodeProto, feed: Feed) -> list[Array]:
    """ONNX Runtime's loses the variance beside a large mean, in float64 too."""
    x, skip, scale, shift, bias = (
        feed.get(name, np.zeros(1)) for name in [*node.input, "", ""][:5]
    )
    epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1e-12)
    total = x + skip + bias
    mean = total.mean(-1, keepdims=True)
    inverse = 1 / np.sqrt(total.var(-1, keepdims=True) + epsilon)
    results = (total - mean) * inverse * scale + shift, mean, inverse, total
    return [result for name, result in zip(node.output, results, strict=False) if name]


@dataclass
class Rounding:
    """Stands in for the rounding errors of some other correct implementation.

    Each input of an operator that rounds moves up or down by the share `size`, and results keep
    to float32's values. The same seed with the opposite size moves every value the other way.
    """

    size: float
    seed: int
    _random: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)

    def shaken(self, x: Array) -> Array:
        signs = 2.0 * self._random.integers(0, 2, x.shape, np.int8) - 1
        return np.asarray(x * (1 + self.size * signs))

    @staticmethod
    def narrowed(x: Array) -> Array:
        return np.where(abs(x) < _TINY, 0, x).astype(np.float32)


class Float64Model:
    """An ONNX model that is run in float64, a node at a time.

    `undefined` says whether the last run met a NaN, cast a float that no integer holds, or
    quantised with a scale of zero.
    """

    def __init__(self, model: onnx.ModelProto, blobs: Path) -> None:
        self._model = inlined(model)
        self._blobs = blobs
        self._runners: dict[tuple[str, ...], _Runner] = {}
        self.undefined = False

    def run(self, feed: Feed, rounding: Rounding | None = None) -> list[Array]:
        self.undefined = False
        with warnings.catch_warnings(action="ignore"):
            return self._graph(self._model.graph, feed, set(feed), rounding)

    def _graph(
        self, graph: onnx.GraphProto, outer: Feed, variable: set[str], rounding: Rounding | None
    ) -> list[Array]:
        """`variable` names the values that depend on the inputs, and grows."""
        values = {t.name: weights.array_of(t, self._blobs) for t in graph.initializer} | dict(outer)
        kept = {output.name for output in graph.output}
        branches = any(node.op_type == "If" for node in graph.node)
        last_use = {name: n for n, node in enumerate(graph.node) for name in node.input}
        for number, node in enumerate(graph.node):
            feed = _floats_as(np.float64, {name: values[name] for name in node.input if name})
            if node.op_type == "If":
                taken = "then_branch" if feed[node.input[0]].all() else "else_branch"
                branch = onnx.helper.get_node_attr_value(node, taken)
                results = self._graph(branch, values, variable, rounding)
            else:
                results = self._node(node, feed, variable, rounding)
            values.update(zip(filter(None, node.output), results, strict=True))
            if node.op_type == "If" or not variable.isdisjoint(feed):
                variable.update(node.output)
            for name in feed:
                if last_use[name] == number and name not in kept and not branches:
                    del values[name]
        return [values[output.name] for output in graph.output]

    def _node(
        self,
        node: onnx.NodeProto,
        feed: dict[str, Array],
        variable: set[str],
        rounding: Rounding | None,
    ) -> list[Array]:
        if rounding and node.op_type not in _EXACT:
            feed |= {
                n: rounding.shaken(x) for n, x in feed.items() if n in variable and _is_float(x)
            }
        key = (node.op_type, *node.input, *node.output)
        if key not in self._runners:
            self._runners[key] = self._runner(node, feed)
        results: list[Any]
        results = [x if isinstance(x, list) else np.asarray(x) for x in self._runners[key](feed)]
        self.undefined |= any(_is_float(x) and np.isnan(x).any() for x in results)
        if node.op_type in ("Cast", "CastLike"):
            self.undefined |= _overflows(feed[node.input[0]], results[0].dtype)
        if node.op_type == "QuantizeLinear":
            self.undefined |= not feed[node.input[1]].all()
        return [rounding.narrowed(x) if rounding and _is_float(x) else x for x in results]

    def _alone(self, node: onnx.NodeProto, feed: Feed) -> onnx.ModelProto:
        """A model of just this node."""
        types = {
            n: onnx.helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype) for n, x in feed.items()
        }
        inputs = [onnx.helper.make_tensor_value_info(n, t, None) for n, t in types.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        return onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", inputs, outputs),
            opset_imports=self._model.opset_import,
            ir_version=self._model.ir_version,
        )

    def _in_onnx_runtime(self, node: onnx.NodeProto, feed: Feed, dtype: type) -> _Runner:
        alone = self._alone(node, _floats_as(dtype, feed)).SerializeToString()
        session = cpu_session(alone, self._blobs)
        return lambda given: session.run(None, _floats_as(dtype, given))

    def _in_reference(self, node: onnx.NodeProto, feed: Feed) -> _Runner:
        evaluator = ReferenceEvaluator(self._alone(node, feed))
        return lambda given: evaluator.run(None, dict(given))  # type: ignore[return-value]

    def _runner(self, node: onnx.NodeProto, feed: Feed) -> _Runner:
        """The most exact way that works on these inputs."""
        if name_of(node) == "com.microsoft.SkipLayerNormalization":
            return functools.partial(_skip_layer_normalization, node)
        wide = functools.partial(self._in_onnx_runtime, node, feed, np.float64)
        reference = functools.partial(self._in_reference, node, feed)
        narrow = functools.partial(self._in_onnx_runtime, node, feed, np.float32)
        *ways, last = wide, reference, narrow
        if node.op_type in _FLOAT32_ONLY:
            *ways, last = wide, narrow, reference
        elif node.op_type in _WITHOUT_TAILS:
            *ways, last = reference, wide, narrow
        elif node.op_type in _INEXACT_FOR_INTEGERS and not any(map(_is_float, feed.values())):
            *ways, last = reference, wide
        for way in ways:
            with contextlib.suppress(Exception):  # Their errors share no base.
                runner = way()
                runner(feed)
                return runner
        return last()
