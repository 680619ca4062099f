"""Reads a kernel's TIR for what ptxas does not report: its block and its bank conflicts.

Addresses are computed for all threads of a block, at a few places in the loops around them. One
that depends on the data cannot be judged, and is left out.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from trimfleet.core.gpu.banks import CHUNK_WORDS, WORD_BYTES, conflict_ways
from trimfleet.core.gpu.multiprocessor import capability_of, multiprocessor_of

_SAMPLES = 8
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    **{name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")},
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
    "Mod": np.fmod,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
}


class _UnknownError(Exception):
    """An expression's value is not known before the kernel runs."""


def _is_shared(buffer: Any) -> bool:
    return bool(buffer.scope().startswith("shared"))


def _bytes_of(value: Any) -> int:
    dtype = tvm.DataType(str(value))
    return int(dtype.bits * dtype.lanes // 8)


class _Inspection:
    """One pass over a kernel. A value is an array of (sample, thread)."""

    def __init__(self, function: Any) -> None:
        self.threads = self.ways = 1
        self.dynamic_bytes = 0
        self._chance = np.random.default_rng(0)
        self._values: dict[Any, Any] = {}
        self._bound: dict[Any, Any] = {}
        self._visit(function.body, [])

    def _value(self, expr: Any) -> Any:
        kind = type(expr).__name__
        if kind == "IntImm":
            return expr.value
        if kind in _BINARY:
            return _BINARY[kind](self._value(expr.a), self._value(expr.b))
        if kind == "Select":
            return np.where(*map(self._value, (expr.condition, expr.true_value, expr.false_value)))
        if kind == "Var" and expr in self._bound:
            self._values[expr] = self._value(self._bound.pop(expr))
        if kind == "Var" and expr in self._values:
            return self._values[expr]
        raise _UnknownError

    def _sample(self, var: Any, extent: Any) -> None:
        if isinstance(extent, tirx.IntImm):
            self._values[var] = self._chance.integers(extent.value, size=(_SAMPLES, 1))

    def _access(self, buffer: Any, index: Any, words: int, conditions: list[Any]) -> None:
        try:
            first = self._value(index.base if isinstance(index, tirx.Ramp) else index)
        except _UnknownError:
            return
        first = first * _bytes_of(buffer.dtype) // WORD_BYTES + np.zeros((1, self.threads), int)
        for condition in conditions:
            try:
                first = np.where(self._value(condition), first, -1)
            except _UnknownError:
                continue
        self.ways = max(self.ways, conflict_ways(first, max(1, words)))

    def _reads(self, statement: Any, conditions: list[Any]) -> None:
        """A device function that is given an address moves a whole chunk there."""
        loads: list[Any] = []
        calls: list[Any] = []
        found = [(tvm.ir.TensorLoad, loads.append), (tvm.ir.Call, calls.append)]
        tvm_ffi.structural_walk(statement, found)
        addressed = [call.args[0] for call in calls if call.op.name == "tirx.address_of"]
        for load in (each for each in loads if _is_shared(each.source)):
            is_chunk = any(map(load.same_as, addressed))
            words = CHUNK_WORDS if is_chunk else _bytes_of(load.ty.dtype) // WORD_BYTES
            self._access(load.source, load.indices[0], words, conditions)

    def _visit(self, statement: Any, conditions: list[Any]) -> None:
        match statement:
            case tirx.SeqStmt():
                for each in statement.seq:
                    self._visit(each, conditions)
            case tirx.AttrStmt():
                if statement.attr_key == "thread_extent":
                    self._sample(statement.node.var, statement.value)
                    if statement.node.thread_tag == "threadIdx.x":
                        self.threads = statement.value.value
                        self._values[statement.node.var] = np.arange(self.threads)[None]
                self._visit(statement.body, conditions)
            case tirx.For():
                self._sample(statement.loop_var, statement.extent)
                self._visit(statement.body, conditions)
            case tirx.While():
                self._visit(statement.body, conditions)
            case tirx.IfThenElse():
                self._visit(statement.then_case, [*conditions, statement.condition])
                if statement.else_case is not None:
                    self._visit(statement.else_case, conditions)
            case tirx.AllocBuffer() if statement.buffer.scope() == "shared.dyn":
                self.dynamic_bytes += int(statement.buffer.shape[0]) * WORD_BYTES
            case tirx.BufferStore() if _is_shared(statement.buffer):
                words = _bytes_of(statement.value.ty.dtype) // WORD_BYTES
                self._access(statement.buffer, statement.indices[0], words, conditions)
                self._reads(statement.value, conditions)
            case tirx.Bind():
                self._bound[statement.var] = statement.value
                self._reads(statement.value, conditions)
            case tirx.BufferStore() | tirx.Evaluate():
                self._reads(statement.value, conditions)


def resources_of(function: Any, reported: dict[str, int], arch: str) -> dict[str, int]:
    """What ptxas `reported` of a kernel that `GpuKernel` wrote, and what follows from its code."""
    found, multiprocessor = _Inspection(function), multiprocessor_of(capability_of(arch))
    shared_bytes = reported.get("shared_bytes", 0) + found.dynamic_bytes
    occupancy = multiprocessor.occupancy(found.threads, reported.get("registers", 0), shared_bytes)
    return reported | {
        "shared_bytes": shared_bytes,
        "bank_conflict_ways": found.ways,
        "occupancy_percent": round(100 * occupancy),
    }
