"""Tries each node of a graph by itself, to find which we can compile, and why not the others."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trimfleet.compiler.graph import weights
from trimfleet.compiler.graph.converters.base import is_constant
from trimfleet.compiler.graph.dimensions import shape_in
from trimfleet.compiler.graph.exposing import label_of
from trimfleet.compiler.graph.importer import Seen, import_alone
from trimfleet.compiler.graph.reader import dtype_of
from trimfleet.compiler.graph.source import is_numeric, set_sizes
from trimfleet.compiler.graph.support import nodes_of, require_supported
from trimfleet.compiler.live.formulas import is_live, shape_at, value_at
from trimfleet.compiler.live.size_tensors import MOST_SIZES, SizeTensor
from trimfleet.compiler.partition.graph import OnnxGraph, type_of, uses_of
from trimfleet.compiler.partition.inference import output_types
from trimfleet.compiler.partition.symbols import Symbols, known_shape, spelt
from trimfleet.compiler.partition.verdicts import (
    NOT_LIVE,
    NOT_NUMBERS,
    QUANTISED,
    RANDOM,
    SLOW,
    UNKNOWN,
    UNSUPPORTED,
    VARIES,
    WRONG,
    Verdicts,
)
from trimfleet.compiler.plan.compiling import plain_operators_of, takes_any_workload
from trimfleet.compiler.target import Target
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Port
from trimfleet.core.model import EVERY_NODE, LeftOut, SpaceKind
from trimfleet.runtime.tensors import Array

_RANDOM = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    *("RandomUniformLike", "Sampling"),
}
# Their results are no tensors, although the importer may hold one as the tensor inside it.
_WRAPPING = {"Optional", "SequenceConstruct", "SplitToSequence"}
# ONNX Runtime does these without touching the data.
_FREE = {"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def is_random(node: onnx.NodeProto) -> bool:
    """Its branches and loop bodies count. A Dropout is random if it is told whether it trains."""
    inner = nodes_of(onnx.GraphProto(node=[node]))
    return any(
        each.op_type in _RANDOM or (each.op_type == "Dropout" and any(each.input[2:]))
        for each in inner
    )


def _widened(kind: onnx.TypeProto) -> onnx.TypeProto:
    """The importer holds float16 as float32."""
    if kind.tensor_type.elem_type != onnx.TensorProto.FLOAT16:
        return kind
    wide = onnx.TypeProto()
    wide.CopyFrom(kind)
    wide.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return wide


class Screening:
    """Tries to compile each node of a graph by itself.

    `blobs` is the folder of the external weights. A model with ranges has `symbols`.
    """

    def __init__(
        self,
        graph: OnnxGraph,
        blobs: Path,
        target: Target,
        space: SpaceKind,
        left_out: LeftOut,
        symbols: Symbols | None = None,
    ) -> None:
        self._graph, self._blobs, self._target, self._space = graph, blobs, target, space
        self._left_out, self._symbols = left_out, symbols
        self._types = {
            value.name: _widened(copy.copy(value.type)) for value in graph.model.graph.input
        }
        for name, shape in symbols.inputs.items() if symbols else ():
            set_sizes(self._types[name].tensor_type, spelt(shape))
        self._arrays: dict[str, Array] = {}
        self._sizes: dict[str, SizeTensor] = {}
        self._dequantised: set[str] = set()
        self._tried: dict[object, str | list[Any]] = {}
        self._wrong = self._wrong_nodes()

    def _wrong_nodes(self) -> set[int]:
        """An operator that was wrong in two nodes is trusted in none."""
        labels, nodes = self._left_out.wrong_nodes, self._graph.nodes
        named = {
            number
            for number, node in enumerate(nodes)
            if EVERY_NODE in labels or any(label_of(node, name) in labels for name in node.output)
        }
        counts = Counter(nodes[number].op_type for number in named)
        return named | {number for number, node in enumerate(nodes) if counts[node.op_type] > 1}

    def _keep(self, name: str, array: Array) -> None:
        self._arrays[name] = array.astype(np.float32) if array.dtype == np.float16 else array
        self._types[name] = type_of(array.shape, self._arrays[name].dtype)

    def _operand(self, name: str) -> Port | Array | SizeTensor | str:
        """What the importer takes for a value, or why it cannot take it."""
        kind = self._types.get(name)
        if kind is None or not kind.WhichOneof("value"):
            return UNKNOWN
        element = kind.tensor_type.elem_type
        if not element or not is_numeric(dtype := onnx.helper.tensor_dtype_to_np_dtype(element)):
            return NOT_NUMBERS
        if name in self._arrays:
            return self._arrays[name]
        if name in self._sizes:
            return self._sizes[name]
        return VARIES if (shape := known_shape(kind)) is None else Port(name, shape, str(dtype))

    def _is_quantised(self, node: onnx.NodeProto) -> bool:
        """ONNX Runtime fuses a DequantizeLinear that stays, as of 4-bit weights, with its user."""
        return any(name in self._dequantised for name in node.input)

    def _import(self, node: onnx.NodeProto, operands: dict[str, Any]) -> str | list[Any]:
        """An array, a tensor of sizes or a type for each result, or why the node stays ONNX."""
        seen = self._symbols.seen if self._symbols else ()
        found = self._import_at(node, operands, seen)
        if not (seen and isinstance(found, str) and found in (UNSUPPORTED, VARIES)):
            return found
        # The ranges are to blame only if the node compiles with the first sample's sizes.
        fixed = self._import_at(node, {n: _at(each, seen[0]) for n, each in operands.items()}, ())
        return fixed if isinstance(fixed, str) else NOT_LIVE

    def _import_at(
        self, node: onnx.NodeProto, operands: dict[str, Any], seen: Seen
    ) -> str | list[Any]:
        like, typed = self._graph.model, takes_any_workload(self._target, self._space)
        try:
            require_supported(
                onnx.ModelProto(
                    graph={"node": [node]}, opset_import=like.opset_import, functions=like.functions
                )
            )
        except BadInputError:
            return UNSUPPORTED
        try:
            module, results = import_alone(
                like, node, operands, self._blobs, typed=typed, seen=seen
            )
            if any(isinstance(each, SizeTensor) for each in results):
                return [x if isinstance(x, SizeTensor) else x.value.numpy() for x in results]
            if all(map(is_constant, results)):
                return [result.value.numpy() for result in results]
            if not all(is_numeric(getattr(result.ty, "dtype", None)) for result in results):
                return NOT_NUMBERS
            plain = plain_operators_of(module, self._target, self._space)
        except (MemoryError, OSError):
            raise
        except Exception:  # TVM's passes raise every kind.
            return UNSUPPORTED
        if plain is None:
            return VARIES
        if not plain.isdisjoint(self._left_out.slow_operators):
            return SLOW
        return [type_of(spelt(shape_in(each.ty) or ()), dtype_of(each)) for each in results]

    def _judge(self, number: int, node: onnx.NodeProto) -> str | list[Any]:
        operands = {name: self._operand(name) for name in uses_of(node)}
        if is_random(node):
            return RANDOM
        if number in self._wrong:
            return WRONG
        if self._is_quantised(node):
            return QUANTISED
        if node.op_type in _WRAPPING:
            return NOT_NUMBERS
        if reason := next((each for each in operands.values() if isinstance(each, str)), ""):
            return reason
        if not any(isinstance(each, Port) for each in operands.values()):
            return self._import(node, operands)
        key = _signature(node, operands)
        if key not in self._tried:
            self._tried[key] = self._import(node, operands)
        return self._tried[key]

    def _leave(self, node: onnx.NodeProto) -> None:
        """Learns what it can of the results of a node that stays ONNX."""
        uses = uses_of(node)
        if all(name in self._types for name in uses):
            types = {name: self._types[name] for name in uses}
            known = {name: self._arrays[name] for name in uses if name in self._arrays}
            small = {name: array for name, array in known.items() if array.size <= MOST_SIZES}
            found = output_types(node, self._graph.model, types, small, self._blobs)
            for name, kind in found.items():
                if (
                    self._symbols
                    and (shape := self._symbols.shape_of(node, name, kind)) is not None
                ):
                    set_sizes(kind.tensor_type, spelt(shape))
            self._types |= {name: _widened(kind) for name, kind in found.items()}

    def _elements(self, names: Sequence[str]) -> int:
        size = sum(math.prod(known_shape(self._types[name]) or ()) for name in names)
        return max(value_at(size, at) for at in self._symbols.seen) if self._symbols else size

    def verdicts(self) -> Verdicts:
        found = Verdicts()
        for name, tensor in self._graph.initializers.items():
            self._keep(name, weights.array_of(tensor, self._blobs))
        for number, node in enumerate(self._graph.nodes):
            results, names = self._judge(number, node), list(filter(None, node.output))
            if isinstance(results, str):
                found.reasons[number] = results
                if node.op_type == "DequantizeLinear":
                    self._dequantised.update(names)
                self._leave(node)
                continue
            is_size = node.op_type in ("Shape", "Size")
            is_fixed = is_size or all(map(self._is_settled, uses_of(node)))
            for name, result in zip(names, results, strict=True):
                if isinstance(result, SizeTensor):
                    self._sizes[name] = result
                    self._types[name] = type_of(result.shape, result.dtype)
                elif not isinstance(result, np.ndarray):
                    self._types[name] = result
                elif is_fixed:
                    self._keep(name, result)
                else:
                    self._types[name] = type_of(result.shape, result.dtype)
            if not all(map(self._is_settled, names)):
                is_free = node.op_type in _FREE
                found.work[number] = 0 if is_free else self._elements([*uses_of(node), *names])
            elif is_size:
                measured = self._sizes.get(names[0]) or SizeTensor.of(self._arrays[names[0]])
                found.measures.tensors[names[0]], found.holds[names[0]] = measured, measured.values
            else:
                held = {
                    n for name in uses_of(node) for n in found.holds.get(name, ()) if is_live(n)
                }
                found.holds |= dict.fromkeys(names, tuple(held))
        return self._with_symbols(found, self._symbols) if self._symbols else found

    def _is_settled(self, name: str) -> bool:
        """Whether it is a constant, or follows from the sizes."""
        return name in self._arrays or name in self._sizes

    def _with_symbols(self, found: Verdicts, symbols: Symbols) -> Verdicts:
        shapes = {name: known_shape(kind) for name, kind in self._types.items()}
        return replace(
            found,
            measures=replace(found.measures, roots=tuple(symbols.roots)),
            names=symbols.names,
            shapes={name: shape for name, shape in shapes.items() if shape is not None},
        )


def _at(operand: Port | Array | SizeTensor, sizes: Sequence[int]) -> Port | Array:
    if isinstance(operand, SizeTensor):
        return np.array(shape_at(operand.values, sizes), operand.dtype).reshape(operand.shape)
    if isinstance(operand, Port):
        return replace(operand, shape=shape_at(operand.shape, sizes))
    return operand


def _signature(node: onnx.NodeProto, operands: dict[str, Any]) -> object:
    """Nodes that agree in this are imported alike."""

    def of(operand: Port | Array | SizeTensor) -> object:
        if isinstance(operand, SizeTensor):
            return operand
        if isinstance(operand, Port):
            return operand.shape, operand.dtype
        return operand.shape, operand.dtype, operand.size <= MOST_SIZES and operand.tobytes()

    attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
    places = tuple(list(operands).index(name) if name else None for name in node.input)
    given = tuple(map(of, operands.values()))
    return node.domain, node.op_type, attributes, places, given, tuple(map(bool, node.output))
