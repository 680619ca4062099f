"""Rewrites layers in int8: convolutions with calibrated ranges, and matmuls dynamically."""

import functools
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import TensorProto
from onnxruntime.quantization import MinMaxCalibrater
from onnxruntime.quantization.quant_utils import compute_scale_zp, quantize_nparray

from trimfleet.compiler.graph import source, weights
from trimfleet.compiler.graph.draft import Draft
from trimfleet.compiler.precision.accuracy import Feed
from trimfleet.compiler.precision.layers import layer_nodes
from trimfleet.compiler.precision.running import DraftRunner
from trimfleet.runtime.tensors import Array

Ranges = Mapping[str, tuple[float, float]]
"""The least and the greatest value of each tensor that a convolution reads."""

_UNSIGNED = np.array(0, np.uint8), np.array(255, np.uint8)
_SIGNED = np.array(-127, np.int8), np.array(127, np.int8)


def _observer(names: Iterable[str]) -> onnx.ModelProto:
    """A model that only reads these tensors."""
    inputs = [onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    nodes = [onnx.helper.make_node("Size", [each.name], [f"{each.name} size"]) for each in inputs]
    graph = onnx.helper.make_graph(nodes, "observer", inputs, [])
    return onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 13)]
    )


def ranges_of(
    model: onnx.ModelProto, samples: Iterable[Feed], blobs: Path, scratch: Path
) -> Ranges:
    """Calibrates on the samples. A tensor whose range is not finite is left out."""
    convolutions = [node for node in layer_nodes(model).values() if node.op_type == "Conv"]
    tensors = list(dict.fromkeys(node.input[0] for node in convolutions))
    if not tensors:
        return {}
    # The calibrator wants its model and weights in one folder, and would take every core. So it
    # gets a model without weights, whose inputs are the real model's tensors.
    run, keys = (
        DraftRunner(model, blobs).open(Draft(model), tensors),
        [f"t{n}" for n in range(len(tensors))],
    )
    observer, augmented = scratch / "observer.onnx", scratch / "augmented.onnx"
    onnx.save(_observer(keys), observer)
    calibrator = MinMaxCalibrater(observer, augmented_model_path=str(augmented))
    calibrator.augment_graph()
    calibrator.infer_session = source.cpu_session(str(augmented), blobs)
    seen = (dict(zip(keys, run(feed), strict=True)) for feed in samples)
    calibrator.collect_data(SimpleNamespace(get_next=lambda: next(seen, None)))
    data = calibrator.compute_data()
    found = zip(tensors, (data[key].range_value for key in keys), strict=True)
    return {
        n: (low.item(), high.item()) for n, (low, high) in found if np.isfinite([low, high]).all()
    }


def _attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    given = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(given, default)


def _by_channel(values: Array, axis: int) -> tuple[Array, Array]:
    """Symmetric int8 values, and a scale for each place along `axis`."""
    others = tuple(each for each in range(values.ndim) if each != axis)
    largest = abs(values).max(others, keepdims=True)
    scales = np.array([compute_scale_zp(-x, x, *_SIGNED, True)[1] for x in largest.flat])
    integers = quantize_nparray(TensorProto.INT8, values, scales.reshape(largest.shape), 0, -127)
    return np.ascontiguousarray(integers), scales


class Quantiser:
    """Writes any choice of a model's layers in int8, and quantises each weight only once.

    With `unsigned`, a matmul's weights are uint8 around 128. The results are the same, but ONNX
    Runtime's sums then cannot saturate on a CPU without VNNI.
    """

    def __init__(
        self, model: onnx.ModelProto, ranges: Ranges, blobs: Path, *, unsigned: bool = False
    ) -> None:
        self._layers, self._ranges, self._blobs = layer_nodes(model), ranges, blobs
        self._tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self._unsigned = unsigned
        self._weights = functools.cache(self._quantised_weights)

    def can_take(self, layer: str) -> bool:
        """A convolution needs a range, a matmul a matrix of weights, and both finite weights."""
        node = self._layers[layer]
        is_matrix = len(self._tensors[node.input[1]].dims) == 2
        fits = node.input[0] in self._ranges if node.op_type == "Conv" else is_matrix
        return fits and self._weights(*self._key(node)) is not None

    def write(self, draft: Draft, layers: Collection[str]) -> None:
        chosen = {name for name in self._layers if name in layers and self.can_take(name)}
        convolutions = [node for node in draft.nodes if node.op_type == "Conv"]
        narrow = {node.input[0] for node in convolutions if node.output[0] in chosen}
        wide = {x for node in convolutions if node.output[0] not in chosen for x in node.input}
        only_narrow = narrow - wide
        static = functools.cache(functools.partial(self._static, draft))
        dynamic = functools.cache(functools.partial(self._dynamic, draft))
        operands = functools.cache(functools.partial(self._operands, draft))
        for node in draft.take_nodes():
            inputs = [static(name) if name in only_narrow else name for name in node.input]
            if chosen.isdisjoint(node.output):
                draft.keep(node, inputs)
            elif node.op_type == "Conv":
                right = operands(*self._key(node))
                kernel = draft.add("DequantizeLinear", right, f"{inputs[1]}_dequantised", axis=0)
                draft.keep(node, [static(node.input[0]), kernel, *inputs[2:]])
            else:
                left = dynamic(inputs[0], bool(_attribute(node, "transA", 0)))
                _write_product(draft, node, left, operands(*self._key(node)), inputs[2:])

    @staticmethod
    def _key(node: onnx.NodeProto) -> tuple[str, bool, bool, float]:
        transposed, alpha = bool(_attribute(node, "transB", 0)), _attribute(node, "alpha", 1.0)
        return node.input[1], node.op_type == "Conv", transposed, alpha

    def _quantised_weights(
        self, name: str, is_conv: bool, transposed: bool, alpha: float
    ) -> tuple[Array, Array, Array] | None:
        """The integers, their scales and their zero points."""
        values = weights.array_of(self._tensors[name], self._blobs) * np.float32(alpha)
        if not (values.size and np.isfinite(values).all()):
            return None
        integers, scales = _by_channel(values.T if transposed else values, 0 if is_conv else 1)
        if self._unsigned and not is_conv:
            return integers.view(np.uint8) ^ 128, scales, np.full(scales.shape, 128, np.uint8)
        return integers, scales, np.zeros(scales.shape, np.int8)

    def _operands(
        self, draft: Draft, name: str, is_conv: bool, transposed: bool, alpha: float
    ) -> list[str]:
        arrays = self._weights(name, is_conv, transposed, alpha)
        assert arrays is not None
        parts = zip(("int8", "scale", "zero"), arrays, strict=True)
        return [draft.constant(f"{name}_{part}", array) for part, array in parts]

    def _static(self, draft: Draft, name: str) -> str:
        """The tensor after its rounding to uint8."""
        low, high = np.array(self._ranges[name], np.float32)
        zero, scale = compute_scale_zp(low, high, *_UNSIGNED)
        grid = [draft.constant(f"{name}_scale", scale), draft.constant(f"{name}_zero", zero)]
        integers = draft.add("QuantizeLinear", [name, *grid], f"{name}_uint8")
        return draft.add("DequantizeLinear", [integers, *grid], f"{name}_dequantised")

    @staticmethod
    def _dynamic(draft: Draft, name: str, transposed: bool) -> list[str]:
        """The tensor's integers, scale and zero point, all found at run time."""
        if transposed:
            name = draft.add("Transpose", [name], f"{name}_transposed", perm=[1, 0])
        results = [draft.name(f"{name}_{part}") for part in ("uint8", "scale", "zero")]
        draft.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", [name], results))
        return results


def _write_product(
    draft: Draft, node: onnx.NodeProto, left: list[str], right: list[str], bias: list[str]
) -> None:
    """A MatMul or Gemm. Each operand comes as its integers, its scale and its zero point."""
    layer, beta = node.output[0], _attribute(node, "beta", 1.0)
    sums = draft.add("MatMulInteger", [left[0], right[0], left[2], right[2]], f"{layer}_int32")
    floats = draft.add("Cast", [sums], f"{layer}_sums", to=TensorProto.FLOAT)
    scale = draft.add("Mul", [left[1], right[1]], f"{layer}_scales")
    operator, inputs = "Mul", [floats, scale]
    if any(bias) and beta:
        if beta != 1:
            factor = draft.constant(f"{layer}_beta", np.array(beta, np.float32))
            bias = [draft.add("Mul", [*bias, factor], f"{layer}_bias")]
        operator, inputs = "Add", [draft.add(operator, inputs, f"{layer}_product"), *bias]
    draft.nodes.append(onnx.helper.make_node(operator, inputs, [layer], node.name))


def quantised(
    model: onnx.ModelProto, layers: Collection[str], ranges: Ranges, blobs: Path
) -> onnx.ModelProto:
    """A `prepared` model with these layers in int8, except any that cannot take it.

    A tensor that only int8 convolutions read is rounded for its other readers too, so that it
    can stay in 8 bits in memory. Every layer keeps its name.
    """
    draft = Draft(model)
    Quantiser(model, ranges, blobs).write(draft, layers)
    return draft.model()
