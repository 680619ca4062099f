"""Walks an ONNX graph into Relax, with every shape known on the way.

A node is folded if its inputs are constant. Otherwise it goes to our converter, to TVM's, or is
replaced by its definition. Between the model's inputs and outputs, float16 is held as float32,
which is what kernels take.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from trimfleet.compiler.graph import support, weights
from trimfleet.compiler.graph.converters import AMENDED
from trimfleet.compiler.graph.converters.base import (
    Call,
    UnsupportedError,
    cast,
    constant,
    dtype_of,
    is_constant,
)
from trimfleet.compiler.graph.reader import static_shape
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import Port

# ONNX Runtime puts these around operators for which it has no float16 kernel.
_INSERTED_CAST = "InsertedPrecisionFreeCast_"
_MOST_DEPTH = 100


@dataclass(frozen=True)
class _Scope:
    """`attributes` are those of the call whose function this is."""

    opsets: dict[str, int]
    values: dict[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    depth: int = 0


def _bound(node: onnx.NodeProto, scope: _Scope) -> onnx.NodeProto:
    """With the caller's attributes in the place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        if (given := scope.attributes.get(reference) if reference else attribute) is not None:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound


def _type_of(expr: Any) -> onnx.TypeProto:
    if expr is None:
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(expr)))
    return onnx.helper.make_tensor_type_proto(element, static_shape(expr.ty))


def _folded(node: onnx.NodeProto, inputs: list[Any], opsets: dict[str, int]) -> list[Any] | None:
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    if not all(map(is_constant, given.values())):
        return None
    graph = onnx.GraphProto(node=[node], output=[{"name": name} for name in node.output if name])
    try:
        feed = {name: x.value.numpy() for name, x in given.items()}
        results = iter(ReferenceEvaluator(graph, opsets).run(None, feed))
        arrays = [next(results) if name else None for name in node.output]
        if any(isinstance(array, list) for array in arrays):  # A sequence.
            return None
        return [None if array is None else constant(array) for array in arrays]
    except MemoryError:
        raise
    except Exception:  # It lacks the operator or the case, which a converter may have.
        return None


class _Importer:
    def __init__(self, model: onnx.ModelProto, weight_folders: Sequence[Path]) -> None:
        self.builder = relax.BlockBuilder()
        self._folders = weight_folders
        self._local = {(each.domain, each.name): each for each in model.functions}

    def held(self, expr: Any) -> Any:
        """As the graph holds a value: bound once, never float16, and constant if it is empty."""
        if not isinstance(expr, relax.Expr):
            return expr
        expr = self.builder.normalize(expr)
        if not isinstance(expr.ty, relax.TensorType) or expr.ty.dtype is None:
            return expr
        if 0 in (shape := static_shape(expr.ty) or ()):
            expr = constant(np.zeros(shape, dtype_of(expr)))
        if dtype_of(expr) == "float16":
            expr = cast(expr, "float32")
        return self.builder.emit(expr) if isinstance(expr, relax.Call) else expr

    def _tensor(self, tensor: onnx.TensorProto) -> Any:
        if onnx.external_data_helper.uses_external_data(tensor):
            return constant(weights.mapped(tensor, *self._folders))
        return constant(onnx.numpy_helper.to_array(tensor))

    def graph(self, graph: onnx.GraphProto, outer: _Scope) -> list[Any]:
        own = {tensor.name: self.held(self._tensor(tensor)) for tensor in graph.initializer}
        scope = replace(outer, values=outer.values | own)
        self._walk(graph.node, scope)
        return [scope.values[output.name] for output in graph.output]

    def _walk(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        for node in nodes:
            inputs = [scope.values[name] if name else None for name in node.input]
            try:
                results = self._node(_bound(node, scope), inputs, scope)
                for index, name in enumerate(node.output):
                    if name:
                        scope.values[name] = self.held(results[index])
            except (BadInputError, MemoryError, OSError):
                raise
            except UnsupportedError as error:
                raise support.refusal([f"{support.name_of(node)} {error}"]) from None
            except Exception as error:  # TVM's converters raise every kind.
                where = f"{support.name_of(node)} that gives {', '.join(node.output)!r}"
                raise BadInputError(f"TVM cannot import the {where}: {brief(error)}") from error

    def _node(self, node: onnx.NodeProto, inputs: list[Any], scope: _Scope) -> list[Any]:
        if (function := self._local.get((node.domain, node.op_type))) is not None:
            return self._inline(function, node, inputs, scope)
        attrs = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "If":
            return self._branch(inputs[0], attrs, scope)
        if node.op_type == "Constant" and "value" in attrs:
            return [self._tensor(attrs["value"])]
        if node.op_type == "Identity" or (node.op_type == "Cast" and _INSERTED_CAST in node.name):
            return inputs
        if node.op_type == "CastLike" and not node.domain:
            to = _type_of(inputs[1]).tensor_type.elem_type
            node = onnx.helper.make_node("Cast", node.input[:1], node.output, to=to)
            return self._node(node, inputs[:1], scope)
        if node.op_type != "Dropout" and (folded := _folded(node, inputs, scope.opsets)):
            return folded
        attrs = {k: tuple(v) if isinstance(v, list) else v for k, v in attrs.items() if v != []}
        attrs["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
        named = max(index for index, name in enumerate(node.output, 1) if name)
        call = Call(self.builder, list(inputs), attrs, scope.opsets.get("", 1), named)
        if support.has_converter(node, scope.opsets):
            return self._converted(node, call)
        function = support.definition(node, scope.opsets, list(map(_type_of, inputs)))
        if function is None:
            raise support.refusal([support.name_of(node)])
        return self._inline(function, node, inputs, scope)

    def _converted(self, node: onnx.NodeProto, call: Call) -> list[Any]:
        ours = None if support.domain_of(node) else AMENDED.get(node.op_type)
        if (result := ours(call) if ours else None) is None:
            convert = support.TVM_CONVERTERS[node.op_type].get_converter(call.opset)
            result = convert(self.builder, onnx_input(call.inputs), call.attrs, [{}, {}])
        if isinstance(result, list):
            return result
        if not isinstance(result, relax.Expr):
            return [result]
        result = self.builder.normalize(result)
        whole = "Sequence" in node.op_type or node.op_type.startswith("Optional")
        return [result] if whole else self._parts(result)

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, relax.Tuple):
            return list(value.fields)
        if not isinstance(value.ty, relax.TupleType):
            return [value]
        items = (relax.TupleGetItem(value, index) for index in range(len(value.ty.fields)))
        return list(map(self.builder.emit, items))

    def _inline(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: list[Any], outer: _Scope
    ) -> list[Any]:
        if outer.depth > _MOST_DEPTH:
            raise BadInputError(f"function {function.name} calls itself, which ONNX does not allow")
        scope = _Scope(
            outer.opsets | support.opsets_of(function),
            dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)),
            {each.name: each for each in (*function.attribute_proto, *node.attribute)},
            outer.depth + 1,
        )
        self._walk(function.node, scope)
        return [scope.values.get(name) for name in function.output]

    def _branch(self, condition: Any, attrs: dict[str, Any], scope: _Scope) -> list[Any]:
        graphs = attrs["then_branch"], attrs["else_branch"]
        if is_constant(condition):
            return self.graph(graphs[0 if condition.value.numpy().all() else 1], scope)
        results = (self.graph(graph, scope) for graph in graphs)
        bodies = [relax.SeqExpr([], r[0] if len(r) == 1 else relax.Tuple(r)) for r in results]
        return self._parts(self.builder.emit(relax.If(condition, *bodies)))


def to_relax(
    model: onnx.ModelProto, inputs: Sequence[Port], outputs: Sequence[Port], *weight_folders: Path
) -> Any:
    importer = _Importer(model, weight_folders)
    builder = importer.builder
    params = [
        relax.Var(f"input{number}", relax.TensorType(port.shape, port.dtype))
        for number, port in enumerate(inputs)
    ]
    with warnings.catch_warnings(action="ignore"), builder.function("main", params):
        values = {port.name: importer.held(var) for port, var in zip(inputs, params, strict=True)}
        results = importer.graph(model.graph, _Scope(support.opsets_of(model), values))
        narrowed = [
            cast(result, "float16") if port.dtype == "float16" else result
            for port, result in zip(outputs, results, strict=True)
        ]
        builder.emit_func_output(relax.Tuple(narrowed))
    return builder.get()
