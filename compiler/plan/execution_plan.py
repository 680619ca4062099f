"""The execution plan: kernel calls in order, and where each operand lies. It is plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from trimfleet.compiler.live.sizing import Sizing
from trimfleet.compiler.workload import Arg
from trimfleet.runtime.tensors import aligned_size

_Buffer = TypeVar("_Buffer")


@dataclass(frozen=True)
class Operand:
    """An address: `offset` bytes into the arena, or into the weight or the port numbered `index`.

    The ports are the model's inputs, then its outputs. With live sizes it may lie among the plan's
    values, and the value `further` is added to it. A loop nest reads its sizes from `shape` on.
    """

    base: Literal["arena", "weight", "port", "values"]
    index: int
    offset: int
    further: int = 0
    shape: int = 0


@dataclass(frozen=True)
class KernelCall:
    """One call of a kernel in a plan.

    `symbol` is the kernel's name in the library, and `name` is what a profile calls it.

    `plain` names its operator, if no sketch was written for that. It is left out at sizes that make
    the value `unless` other than zero.
    """

    symbol: str
    name: str
    operands: tuple[Operand, ...]
    plain: str = ""
    unless: int = 0


@dataclass(frozen=True)
class Checkpoint:
    """One of the source's quantised values. After so many `calls` it is the `view` of `operand`."""

    name: str
    calls: int
    operand: Operand
    view: Arg


@dataclass(frozen=True)
class ExecutionPlan:
    """An entry's kernel calls in order, and the arena that they share.

    With live sizes it has a `sizing`, which says how large the arena is.
    """

    calls: tuple[KernelCall, ...]
    arena_bytes: int
    checkpoints: tuple[Checkpoint, ...] = ()
    sizing: Sizing | None = None


def lives_of(uses: Sequence[Sequence[_Buffer]]) -> dict[_Buffer, tuple[int, int]]:
    """The first and the last call that touch each buffer."""
    lives: dict[_Buffer, tuple[int, int]] = {}
    for number, buffers in enumerate(uses):
        for buffer in buffers:
            lives[buffer] = lives.get(buffer, (number, number))[0], number
    return lives


def place_in_arena(
    sizes: Mapping[_Buffer, int], uses: Sequence[Sequence[_Buffer]]
) -> tuple[dict[_Buffer, int], int]:
    """Each buffer's offset, and the arena's size. `uses` has the buffers that each call touches.

    A buffer lives from its first call to its last, and those that live at once do not overlap. So
    no call's output overlaps its inputs, which work stealing needs. The largest are placed first,
    each in the lowest gap that holds it.
    """
    lives = lives_of(uses)
    offsets: dict[_Buffer, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for buffer in sorted(lives, key=lambda buffer: -sizes[buffer]):
        (first, last), size, at = lives[buffer], aligned_size(sizes[buffer]), 0
        beside = (
            (start, end) for start, end, born, dies in placed if born <= last and first <= dies
        )
        for start, end in sorted(beside):
            if at + size <= start:
                break
            at = max(at, end)
        offsets[buffer] = at
        placed.append((at, at + size, first, last))
    return offsets, max((end for _, end, *_ in placed), default=0)
