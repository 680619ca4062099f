"""The check of a quantised model's layers: each gets the reference's inputs, and must give its
outputs to within one step.

The plan's calls run one by one. Wherever one of the source's quantised values has just been
written, it is compared with the reference's, which then takes its place.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.plan.execution_plan import ExecutionPlan, Operand
from trimfleet.core.manifest import Port
from trimfleet.runtime.tensors import Array, aligned_bytes

Kernels = Callable[[str, Sequence[Array], Sequence[int], Sequence[int]], None]
"""Calls a kernel, by its symbol, on memory; with a run's values, and each shape's place in them."""
Layers = Mapping[str, tuple[str, Array]]
"""The reference's quantised values by name, each with the label of its node."""
# A rounding inside a kernel cannot be replaced. One that goes the other way may be worth two steps
# after it, or more, but that happens only near a tie.
_NEAR_TIES = 0.002


def _judge(label: str, got: Array, want: Array, *, has_inner_roundings: bool) -> None:
    steps = abs(got.astype(int) - want)
    far = int((steps > 1).sum())
    if far > (math.ceil(_NEAR_TIES * want.size) if has_inner_roundings else 0):
        raise MismatchError(
            f"given the reference's inputs, {far} of {want.size} values of {label} differ from the "
            f"reference's by more than one step of quantisation, and by up to {steps.max()}",
            label,
        )


def check_layers(
    plan: ExecutionPlan,
    kernels: Kernels,
    weights: Sequence[Array],
    ports: tuple[Sequence[Array], Sequence[Port]],
    layers: Layers,
    symbols: Sequence[int] = (),
) -> None:
    """`weights` are the plan's, packed. `ports` are the sample's inputs, and the outputs."""
    values = plan.sizing.values(symbols) if plan.sizing else [0]
    given = [np.array(x).reshape(-1).view(np.uint8) for x in ports[0]]
    results = [aligned_bytes(math.prod(p.shape) * np.dtype(p.dtype).itemsize) for p in ports[1]]
    memory = {
        "arena": [aligned_bytes(values[plan.sizing.arena] if plan.sizing else plan.arena_bytes)],
        "values": [np.array(values, np.int64).view(np.uint8)],
        "weight": weights,
        "port": given + results,
    }

    def at(operand: Operand) -> Array:
        return memory[operand.base][operand.index][operand.offset + values[operand.further] :]

    points = [each for each in plan.checkpoints if each.name in layers]
    has_inner_roundings = len(points) < len(layers)
    for number, call in enumerate(plan.calls, 1):
        if not values[call.unless]:
            shapes = [each.shape for each in call.operands]
            kernels(call.symbol, list(map(at, call.operands)), values, shapes)
        for point in (each for each in points if each.calls == number):
            (label, want), got = layers[point.name], point.view.at(symbols).view(at(point.operand))
            held = (want.astype(int) - np.iinfo(want.dtype).min).astype(np.uint8)
            _judge(label, got, held, has_inner_roundings=has_inner_roundings)
            got[...] = held
