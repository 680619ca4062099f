"""Makes tasks of the operators without a sketch that weigh on the model."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from trimfleet.compiler import workload as w
from trimfleet.compiler.graph.nodes import Foreign, Node, Value, shape_of
from trimfleet.compiler.graph.reader import Reader, name_of
from trimfleet.compiler.live.formulas import low
from trimfleet.compiler.loop_nests.default_schedule import iterations_of

# An iteration of untuned code takes about as long as this many FLOPs of a tuned product.
_FLOPS_AN_ITERATION = 30
_LEAST_SHARE, _LEAST_ITERATIONS = 0.01, 100_000


def _flops(node: Node) -> int:
    each = 1
    if isinstance(node.op, w.Conv):
        each = 2 * math.prod(shape_of(node.inputs[1])[1:])
    elif isinstance(node.op, w.Matmul):
        each = 2 * shape_of(node.inputs[0])[-1]
    return low(each * math.prod(node.shape or ())) if isinstance(node.op, w.Core) else 0


def _loop_nest(module: Any, call: Any) -> tuple[Any, Any] | None:
    """The TIR function that a call comes to and its arguments, if it is just one."""
    if not isinstance(call, relax.Call) or not isinstance(call.op, tvm.ir.Op):
        return None
    if legalize := call.op.get_attr("FLegalize"):
        builder = relax.BlockBuilder()
        call = legalize(builder, call)
        module = builder.get()
    if not isinstance(call, relax.Call) or getattr(call.op, "name", "") != "relax.call_tir":
        return None
    function, args = module[call.args[0]], call.args[1].fields
    regular = isinstance(function, tirx.PrimFunc) and len(function.params) == len(args) + 1
    return (function, args) if regular else None


def promote(nodes: Sequence[Node], module: Any, reader: Reader) -> None:
    """In place. Only operators on float32 tensors of known size can be checked as tasks."""
    least = max(_LEAST_ITERATIONS, _LEAST_SHARE * sum(map(_flops, nodes)) / _FLOPS_AN_ITERATION)
    for node in nodes:
        if not isinstance(node.op, Foreign) or node.dtype != "float32":
            continue
        call = node.op.binding.value
        try:
            function, args = _loop_nest(module, call) or (None, ())
        except (RuntimeError, ValueError, TypeError):  # It needs its surroundings, or a target.
            continue
        inputs: list[Value] | None = reader.tensors(args)
        if function is not None and inputs and (iterations := iterations_of(function)) >= least:
            definition = str(tvm.ir.save_json(function))
            node.op = w.Generic(name_of(call).split(".")[-1], definition, len(inputs), iterations)
            node.inputs = inputs
