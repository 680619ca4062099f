"""Turns the operators that have no sketch into calls of loop nests, which a plan can hold."""

from collections.abc import Iterable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from trimfleet.compiler.graph.dimensions import shape_in
from trimfleet.compiler.graph.legalising import LOOP_NESTS
from trimfleet.compiler.graph.nodes import Foreign, Node
from trimfleet.compiler.graph.reader import dtype_of, name_of, static_shape
from trimfleet.compiler.plan.top_k import top_k
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import ELEMENT_TYPES


def has_fixed_size(ty: Any) -> bool:
    """Whether this is a tensor of a known shape and element type, or a tuple of those.

    A live size counts as known.
    """
    if isinstance(ty, relax.TupleType):
        return all(map(has_fixed_size, ty.fields))
    if shape_in(ty) is None or ty.dtype is None:
        return False
    return str(ty.dtype.dtype) in ELEMENT_TYPES


def bindings_of(function: Any) -> list[Any]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _stands_alone(function: Any) -> bool:
    """Some of TVM's loop nests call back into its runtime, as its sort does."""
    found: list[str] = []

    def note(call: Any) -> None:
        found.append(str(getattr(call.op, "name", "")))

    tvm_ffi.structural_walk(function.body, (tvm.ir.Call, note))
    return not any("call_packed" in name for name in found)


def _is_plannable(module: Any, value: Any) -> bool:
    if not has_fixed_size(value.ty):
        return False
    if not isinstance(value, relax.Call):
        return not isinstance(value, relax.If)
    if getattr(value.op, "name", "") != "relax.call_tir" or len(value.args) != 2:
        return False
    return has_fixed_size(value.args[1].ty) and _stands_alone(module[value.args[0]])


def _as_function(builder: Any, foreign: Foreign) -> Any:
    """The binding, as a function of the variables that it uses."""
    value, ty = foreign.binding.value, foreign.binding.var.ty
    if (
        isinstance(value, relax.Call)
        and name_of(value) == "topk"
        and value.attrs.ret_type == "both"
        and static_shape(value.args[0].ty) is not None
    ):
        x = value.args[0]
        kernel = top_k(static_shape(x.ty) or (), dtype_of(x), value.attrs)
        value = relax.call_tir(builder.add_func(kernel, "topk"), [x], list(ty.fields))
    result = relax.Var("result", ty)
    body = relax.SeqExpr([relax.BindingBlock([relax.VarBinding(result, value)])], result)
    return relax.utils.copy_with_new_vars(relax.Function(foreign.captured, body, ty))


def _has_fixed_sizes(foreigns: Iterable[Foreign]) -> bool:
    for foreign in foreigns:
        binding = foreign.binding
        if not (has_fixed_size(binding.var.ty) and has_fixed_size(binding.value.ty)):
            return False
        if isinstance(binding.value, relax.If):
            return False
    return True


def legalised(
    module: Any, nodes: Sequence[Node], target: Target
) -> tuple[Any, dict[Node, Any]] | None:
    """A module of loop nests, and for each foreign node a Relax function that only calls those.

    None if a node needs TVM's virtual machine.
    """
    foreigns = {node: node.op for node in nodes if isinstance(node.op, Foreign)}
    if not _has_fixed_sizes(foreigns.values()):
        return None
    nests = {var: f for var, f in module.functions_items() if isinstance(f, tirx.PrimFunc)}
    builder, names = relax.BlockBuilder(tvm.IRModule(nests)), {}
    for number, (node, foreign) in enumerate(foreigns.items()):
        function = _as_function(builder, foreign).with_attr("global_symbol", f"node{number}")
        names[node] = builder.add_func(function, f"node{number}").name_hint
    with target.for_tvm():
        lowered = relax.transform.Normalize()(builder.get())
        lowered = relax.transform.LegalizeOps(LOOP_NESTS)(relax.backend.DispatchSortScan()(lowered))
    functions = {node: lowered[name] for node, name in names.items()}
    values = (binding.value for f in functions.values() for binding in bindings_of(f))
    return (lowered, functions) if all(_is_plannable(lowered, v) for v in values) else None
