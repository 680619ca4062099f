"""Walks an ONNX graph into Relax, with every shape known on the way.

A node is folded if its inputs are constant. Otherwise it goes to our converter, to TVM's, or is
replaced by its definition. Between the model's inputs and outputs, float16 is held as float32,
which is what kernels take.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from trimfleet.compiler.graph import constants, qoperators, support, weights
from trimfleet.compiler.graph.converters import AMENDED, DATA_DEPENDENT, LIVE, quantising
from trimfleet.compiler.graph.converters.base import (
    Call,
    UnsupportedError,
    cast,
    constant,
    is_constant,
)
from trimfleet.compiler.graph.converters.live_sizes import LiveSizes
from trimfleet.compiler.graph.converters.size_arithmetic import on_sizes
from trimfleet.compiler.graph.converters.sizes import Sizes, is_fixed, varies
from trimfleet.compiler.graph.dimensions import dimensions, shape_in
from trimfleet.compiler.graph.reader import dtype_of, label_for, static_shape
from trimfleet.compiler.live.size_tensors import SizeTensor
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Port
from trimfleet.runtime.tensors import Array

# ONNX Runtime puts these around operators for which it has no float16 kernel.
_INSERTED_CAST = "InsertedPrecisionFreeCast_"
_MOST_DEPTH = 100
# One may be random, and `onnx.reference` mixes up the other's pads.
_NEVER_FOLDED = ("Dropout", "MaxPool")
REGION_DOMAIN = "trimfleet"
Signatures = Mapping[str, tuple[Sequence[Port], Sequence[Port]]]
"""The inputs and outputs of regions that have plans already, by their operators' names."""
Seen = Sequence[Sequence[int]]
"""See `LiveSizes`. Empty for a model without ranges."""


def symbol_for_tvm(entry: str) -> str:
    """The function by which TVM's virtual machine runs an entry's plan."""
    return f"trimfleet_{entry}"


@dataclass(frozen=True)
class _Scope:
    """The values that the nodes of one graph or function can see.

    `attributes` are those of the call whose function this is.
    """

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
    return onnx.helper.make_tensor_type_proto(element, _declared_shape(expr))


def _held_type(port: Port) -> Any:
    return relax.TensorType(port.shape, "float32" if port.dtype == "float16" else port.dtype)


def weights_parameter() -> Any:
    """The last one of a program that runs plans: a tuple that holds all their weights, as bytes."""
    return relax.Var("weights", relax.TupleType([relax.TensorType(dtype="uint8", ndim=1)]))


def _declared_shape(tensor: Any) -> list[int | None]:
    return [int(n) if is_fixed(n) else None for n in tensor.ty.shape.values]


def _described(node: onnx.NodeProto, inputs: Sequence[Any], sizes: Sizes) -> str:
    """For a refusal: the operator, what it was given, and where it is."""
    tensors = [x for x in inputs if isinstance(getattr(x, "ty", None), relax.TensorType)]
    types = (
        f"{dtype_of(x)}[{','.join('?' if n is None else str(n) for n in _declared_shape(x))}]"
        for x in tensors
    )
    text = f"{support.name_of(node)} of {' and '.join(types) or 'these inputs'}"
    if any(map(varies, tensors)):
        text += f", where ? is a size that {sizes.varying}"
    return f"{text} (the node that gives {next(filter(None, node.output))!r})"


class _Importer:
    """Converts one model's nodes to Relax, in order."""

    def __init__(self, model: onnx.ModelProto, weight_folders: Sequence[Path], seen: Seen) -> None:
        self.builder = relax.BlockBuilder()
        self.sizes = LiveSizes(self.builder, seen) if seen else Sizes(self.builder)
        self._folders = weight_folders
        self._shared: dict[tuple[Any, ...], Any] = {}
        self._local = {(each.domain, each.name): each for each in model.functions}
        self.regions: Signatures = {}
        self.packed_weights: Any = None
        self.typed = False
        self.bfloat16: Collection[str] = ()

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
        if isinstance(expr, relax.Call):
            expr = self.builder.emit(expr)
        return self.sizes.with_named_shape(expr) if varies(expr) else expr

    def _tensor(self, tensor: onnx.TensorProto) -> Any:
        array = weights.array_of(tensor, *self._folders)
        try:
            return constant(array)
        except (MemoryError, OSError):
            raise
        except Exception as error:  # TVM has no strings, and packs 4-bit values otherwise.
            kind = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
            raise support.refusal([f"a constant of type {kind}"]) from error

    def entered(self, graph: onnx.GraphProto, outer: _Scope) -> _Scope:
        own = {tensor.name: self.held(self._tensor(tensor)) for tensor in graph.initializer}
        return replace(outer, values=outer.values | own)

    def graph(self, graph: onnx.GraphProto, outer: _Scope) -> list[Any]:
        scope = self.entered(graph, outer)
        self.walk(graph.node, scope)
        return [scope.values[output.name] for output in graph.output]

    def walk(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        for node in nodes:
            inputs = [scope.values[name] if name else None for name in node.input]
            try:
                if not scope.depth and node.output and node.output[0] in self.bfloat16:
                    inputs[0] = self._marked_bfloat16(inputs[0])
                results = self._node(_bound(node, scope), inputs, scope)
                for index, name in enumerate(node.output):
                    if name:
                        scope.values[name] = self.held(results[index])
                        if (
                            self.typed
                            and not scope.depth
                            and quantising.holds_bytes(scope.values[name])
                        ):
                            self.builder.emit(scope.values[name], label_for(name))
            except (BadInputError, MemoryError, OSError):
                raise
            except UnsupportedError as error:
                raise support.refusal([f"{support.name_of(node)} {error}"]) from None
            except Exception as error:  # TVM's converters raise every kind.
                raise support.refusal([_described(node, inputs, self.sizes)]) from error

    def _marked_bfloat16(self, x: Any) -> Any:
        """Relax has no place for such a note, so an operator that does nothing carries it."""
        if not self.typed or is_constant(x) or shape_in(x.ty) is None:
            return x
        return self.builder.emit(relax.op.builtin.stop_lift_params(x))

    def _node(self, node: onnx.NodeProto, inputs: list[Any], scope: _Scope) -> list[Any]:
        if (function := self._local.get((node.domain, node.op_type))) is not None:
            return self._inline(function, node, inputs, scope)
        if node.domain == REGION_DOMAIN and node.op_type in self.regions:
            return self._region(node.op_type, inputs)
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
        is_kept = self.typed and quantising.dequantises_weights(node, inputs)
        may_fold = node.op_type not in _NEVER_FOLDED and not is_kept
        if may_fold and (folded := constants.folded(node, inputs, scope.opsets)):
            return folded
        # Exact sums come out of the float form only where an integer kernel will replace it.
        expands = node.op_type not in qoperators.EXACT or (
            self.typed and quantising.has_integer_kernel(*inputs)
        )
        if expands and (function := qoperators.expansion(support.name_of(node), node)):
            return self._inline(function, node, inputs, scope)
        attrs = {k: tuple(v) if isinstance(v, list) else v for k, v in attrs.items() if v != []}
        attrs["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
        named = max(index for index, name in enumerate(node.output, 1) if name)
        call = Call(
            self.builder,
            list(inputs),
            attrs,
            scope.opsets.get("", 1),
            named,
            self.sizes,
            self._shared,
        )
        if support.has_converter(node, scope.opsets):
            fold = functools.partial(constants.computed, node, scope.opsets)
            if isinstance(self.sizes, LiveSizes) and (
                found := on_sizes(support.name_of(node), call, self.sizes, fold)
            ):
                return found
            partials = self.sizes.follow(support.name_of(node), inputs, fold)
            if partials and all(each.is_constant for each in partials):
                return [constant(each.values) for each in partials]
            results = list(map(self.held, self._converted(node, call)))
            for result, partial in zip(results, partials, strict=False):
                self.sizes.note(result, partial)
            return results
        function = support.definition(node, scope.opsets, list(map(_type_of, inputs)))
        if function is None:
            raise support.refusal([support.name_of(node)])
        return self._inline(function, node, inputs, scope)

    def _region(self, name: str, inputs: list[Any]) -> list[Any]:
        taken, given = self.regions[name]
        args = [
            self.builder.emit(cast(self.builder.match_cast(x, _held_type(port)), port.dtype))
            for x, port in zip(inputs, taken, strict=True)
        ]
        args.append(self.builder.emit(self.packed_weights[0]))
        types = [relax.TensorType(port.shape, port.dtype) for port in given]
        call = relax.call_dps_packed(symbol_for_tvm(name), relax.Tuple(args), types)
        return self._parts(self.builder.emit(call))

    def _converted(self, node: onnx.NodeProto, call: Call) -> list[Any]:
        name = support.name_of(node)
        first = LIVE if isinstance(self.sizes, LiveSizes) else DATA_DEPENDENT
        ours = (table[name] for table in (first, AMENDED) if name in table)
        result = next((x for convert in ours if (x := convert(call)) is not None), None)
        if result is None:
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
        self.walk(function.node, scope)
        return [scope.values.get(name) for name in function.output]

    def _branch(self, condition: Any, attrs: dict[str, Any], scope: _Scope) -> list[Any]:
        graphs = attrs["then_branch"], attrs["else_branch"]
        if is_constant(condition):
            return self.graph(graphs[0 if condition.value.numpy().all() else 1], scope)
        results = (self.graph(graph, scope) for graph in graphs)
        bodies = [relax.SeqExpr([], r[0] if len(r) == 1 else relax.Tuple(r)) for r in results]
        return self._parts(self.builder.emit(relax.If(condition, *bodies)))


@dataclass(frozen=True)
class Importing:
    """A model that is ready for the import, with the folders of its external weights.

    With `regions`, it may call those, and its function takes their weights after its inputs.
    If it is for `typed` kernels, its quantised weights stay so, and the layers in `bfloat16` are
    marked. With ranges, the inputs' shapes have formulas.
    """

    model: onnx.ModelProto
    inputs: Sequence[Port]
    weight_folders: Sequence[Path]
    regions: Signatures | None = None
    typed: bool = False
    bfloat16: Collection[str] = ()
    seen: Seen = ()

    def _module(self, results: Callable[[_Importer, _Scope], list[Any]]) -> Any:
        importer = _Importer(self.model, self.weight_folders, self.seen)
        importer.typed, importer.bfloat16 = self.typed, self.bfloat16
        params = [
            relax.Var(f"input{number}", relax.TensorType(dimensions(port.shape), port.dtype))
            for number, port in enumerate(self.inputs)
        ]
        if self.regions is not None:
            importer.regions, importer.packed_weights = self.regions, weights_parameter()
            params.append(importer.packed_weights)
        with warnings.catch_warnings(action="ignore"), importer.builder.function("main", params):
            pairs = zip(self.inputs, params, strict=False)
            values = {port.name: importer.held(var) for port, var in pairs}
            scope = importer.entered(
                self.model.graph, _Scope(support.opsets_of(self.model), values)
            )
            importer.builder.emit_func_output(relax.Tuple(results(importer, scope)))
        return importer.builder.get()

    def whole(self, outputs: Sequence[Port]) -> Any:
        """The model as a Relax module."""

        def results(importer: _Importer, scope: _Scope) -> list[Any]:
            importer.walk(self.model.graph.node, scope)
            found = (scope.values[output.name] for output in self.model.graph.output)
            return [
                cast(result, "float16") if port.dtype == "float16" else result
                for port, result in zip(outputs, found, strict=True)
            ]

        return self._module(results)

    def first_nodes(self, count: int) -> tuple[Any, str]:
        """A module that gives every result of these nodes, and a description of the last."""
        nodes, described = self.model.graph.node[:count], ["a model without operators"]

        def results(importer: _Importer, scope: _Scope) -> list[Any]:
            importer.walk(nodes, scope)
            for node in nodes[-1:]:
                given = [scope.values.get(name) for name in node.input]
                described.append(_described(node, given, importer.sizes))
            found = (scope.values[name] for node in nodes for name in node.output if name)
            return [x for x in found if isinstance(x, relax.Var)]

        return self._module(results), described[-1]


def import_alone(
    like: onnx.ModelProto,
    node: onnx.NodeProto,
    operands: Mapping[str, Port | Array | SizeTensor],
    blobs: Path,
    *,
    typed: bool = False,
    seen: Seen = (),
) -> tuple[Any, list[Any]]:
    """A module of one of the model's nodes, and that node's results. An array is a constant."""
    model = onnx.ModelProto(opset_import=like.opset_import, functions=like.functions)
    ports = [each for each in operands.values() if isinstance(each, Port)]
    found: list[Any] = []

    def results(importer: _Importer, scope: _Scope) -> list[Any]:
        sizes = importer.sizes
        for name, operand in operands.items():
            if isinstance(operand, SizeTensor):
                assert isinstance(sizes, LiveSizes)
                scope.values[name] = sizes.holding(operand.array, operand.dtype)
            elif not isinstance(operand, Port):
                scope.values[name] = importer.held(constant(operand))
        importer.walk([node], scope)
        made = [scope.values[name] for name in node.output if name]
        found.extend(map(sizes.described, made) if isinstance(sizes, LiveSizes) else made)
        return made

    importing = Importing(model, ports, (blobs,), typed=typed and bool(ports), seen=seen)
    return importing._module(results), found
