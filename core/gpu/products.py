"""What the knobs of a product's sketch come to on a GPU: a block's needs, and a rough time.

Nothing here was fitted to timings. It ranks starts, and the filter's network corrects it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimfleet.core.gpu.banks import BANKS, CHUNK_BYTES, CHUNK_WORDS, WORD_BYTES
from trimfleet.core.gpu.division import Division, conflicts_of
from trimfleet.core.gpu.multiprocessor import (
    MOST_THREADS,
    SCHEDULERS,
    WARP,
    Each,
    most_registers,
    multiprocessor_of,
)

SPARE_REGISTERS = 20
"""For addresses and loop counters."""
_MOST_PARTIAL_BYTES = 2**25
# In cycles: a wait for global memory, one for shared memory or a barrier, and a launch.
_FAR, _NEAR, _LAUNCH = 600, 30, 3000
# What one multiprocessor can read from global memory in a cycle.
_FAR_BYTES = 32
# Instructions for one load of an operand, with its address.
_LOAD_INSTRUCTIONS = 6


@dataclass(frozen=True)
class ProductTraits:
    """A product as its GPU sketch sees it: `batches` times (`height`, `depth`) by (`depth`,
    `columns`).

    An operand has `operand_bytes` in shared memory. `left_loads` and `right_loads` bring one chunk
    of it there through registers; with 0 it is copied asynchronously. Each load of a `padded`
    convolution's input is checked against the image's edges.
    """

    capability: int
    multiprocessors: int
    tensor: int
    operand_bytes: int
    batches: int
    height: int
    columns: int
    depth: int
    left_loads: int
    right_loads: int
    padded: int


def _parts(whole: Each, part: Each) -> Each:
    return -(-whole // part)


class ProductBlocks:
    """The blocks of one candidate, or of many: each knob is then an array."""

    def __init__(self, traits: ProductTraits, knobs: Mapping[str, Each]) -> None:
        self._traits, self._knobs = traits, knobs
        self._multiprocessor = multiprocessor_of(traits.capability)
        rows, columns, worker = (
            knobs["rows"],
            knobs["columns"],
            "warp" if traits.tensor else "thread",
        )
        own = knobs[f"{worker}_rows"], knobs[f"{worker}_columns"]
        self.division = Division(bool(traits.tensor), rows, columns, *own, knobs["split"])
        self.threads = self.division.threads
        self.chunks = knobs["depth"] * traits.operand_bytes // CHUNK_BYTES
        self.tiles = traits.batches * _parts(traits.height, rows) * _parts(traits.columns, columns)
        self.count = self.tiles * knobs["slices"]
        self.parts = _parts(_parts(traits.depth, knobs["depth"]), knobs["slices"])
        """How many parts of the depth each block goes through."""
        self.stage_bytes = (rows + columns) * self.chunks * CHUNK_BYTES
        self.steps = self.chunks // (knobs["split"] * self.division.step_chunks)

    @cached_property
    def shared_bytes(self) -> Each:
        """The sums pass through the memory that the operands had."""
        stages = np.minimum(self._knobs["stages"], self.parts)
        return np.maximum(stages * self.stage_bytes, self.division.sums_words * WORD_BYTES)

    @cached_property
    def _staged(self) -> list[tuple[Each, int]]:
        """For each operand: the chunks that a thread brings for a part, and the loads for each."""
        threads, traits = np.maximum(self.threads, 1), self._traits
        sides = (("rows", traits.left_loads), ("columns", traits.right_loads))
        return [(_parts(self._knobs[side] * self.chunks, threads), loads) for side, loads in sides]

    @cached_property
    def _addresses(self) -> Each:
        """Those that a thread computes for one part. One with bounds counts as three."""
        left, right = (chunks * (1 + loads) for chunks, loads in self._staged)
        return left * (3 if self._traits.padded else 1) + right

    @cached_property
    def values(self) -> Each:
        """What a thread cannot avoid keeping in registers."""
        held = sum(chunks for chunks, loads in self._staged if loads)
        operands = CHUNK_WORDS * (self.division.own_columns + 1)
        return (
            self.division.thread_sums + operands + held * CHUNK_BYTES // self._traits.operand_bytes
        )

    @cached_property
    def wanted_registers(self) -> Each:
        """Roughly what ptxas takes: the next step's operands too, and each load's address."""
        ahead = CHUNK_WORDS * (self.division.own_rows + self.division.own_columns)
        return self.values + ahead + 3 * self._addresses + SPARE_REGISTERS

    @cached_property
    def spills(self) -> Each:
        """Registers that are likely to be kept in memory."""
        return np.maximum(0, self.wanted_registers - most_registers(self.threads))

    @property
    def _needs(self) -> tuple[Each, Each, Each]:
        return np.maximum(self.threads, 1), self.wanted_registers - self.spills, self.shared_bytes

    @cached_property
    def occupancy(self) -> Each:
        return self._multiprocessor.occupancy(*self._needs)

    @cached_property
    def misfits(self) -> dict[str, Each]:
        """Each way in which knobs can make no sense together, and whether these do."""
        knobs, slices = self._knobs, self._knobs["slices"]
        before_last = (slices - 1) * self.parts * knobs["depth"]
        partial_bytes = self.count * knobs["rows"] * knobs["columns"] * WORD_BYTES
        return {
            "a worker's tile or slice exceeds the block's": self.threads * self.steps == 0,
            "the last slice of the depth is empty": before_last >= self._traits.depth,
            "there are more stages than the depth can fill": knobs["stages"] > self.parts + 1,
            "the slices' sums take too much memory": (slices > 1)
            & (partial_bytes > _MOST_PARTIAL_BYTES),
        }

    @cached_property
    def declined(self) -> Each:
        over = self.threads > MOST_THREADS
        over |= self.shared_bytes > self._multiprocessor.block_shared_bytes
        over |= self.values + SPARE_REGISTERS > most_registers(self.threads)
        return np.any([over, *self.misfits.values()], axis=0)

    @cached_property
    def conflicts(self) -> Each:
        """The worst bank conflict, in ways. It is 1 for a candidate that is declined."""
        tensor, *sizes = vars(self.division).values()
        rows = np.stack(np.broadcast_arrays(*sizes, self.chunks), -1).reshape(-1, len(sizes) + 1)
        ways, fits = np.ones(len(rows), np.int64), ~np.ravel(self.declined)
        # Many candidates share these sizes, and each is a power of two.
        keys = np.log2(rows[fits]).astype(np.int64) @ 16 ** np.arange(rows.shape[1])
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        distinct = rows[fits][firsts].tolist()
        found = [conflicts_of(Division(tensor, *each[:-1]), each[-1]) for each in distinct]
        ways[fits] = np.array(found, np.int64)[which]
        return ways.reshape(np.shape(self.declined))

    def _part_cycles(self, together: Each) -> Each:
        """For one part of the depth, when so many blocks share a multiprocessor."""
        traits, knobs, division = self._traits, self._knobs, self.division
        rate: float = self._multiprocessor.float32_rate
        if traits.tensor:
            rate = self._multiprocessor.tensor_rate * 2 / traits.operand_bytes
        warps = _parts(np.maximum(self.threads, 1), WARP)
        terms = knobs["rows"] * knobs["columns"] * knobs["depth"] / np.maximum(self.threads, 1)
        loads = self.steps * (division.own_rows + division.own_columns)
        warp_cycles = (
            terms * WARP * SCHEDULERS / rate + loads + _LOAD_INSTRUCTIONS * self._addresses
        )
        # A warp's wide load takes four turns, or two where its threads read the same words.
        turns = warps * loads * (4 if traits.tensor else 2) * (1 + self.conflicts) / 2
        limits = (
            warp_cycles * _parts(together * warps, SCHEDULERS),
            together * (turns + self.stage_bytes / (BANKS * WORD_BYTES)),
            together * self.stage_bytes / _FAR_BYTES,
            warp_cycles + _NEAR * (2 + self.steps / 2),
            _FAR / (1 if traits.left_loads or traits.right_loads else knobs["stages"] - 1),
        )
        # They overlap, but not perfectly.
        return sum(limit**3.0 for limit in limits) ** (1 / 3)

    @cached_property
    def together(self) -> Each:
        """How many of these blocks share a multiprocessor."""
        resident = np.maximum(self._multiprocessor.resident_blocks(*self._needs), 1)
        return np.minimum(resident, _parts(self.count, self._traits.multiprocessors))

    @cached_property
    def cycles(self) -> Each:
        knobs, slices = self._knobs, self._knobs["slices"]
        queued = _parts(self.count, self._traits.multiprocessors)
        waves = _parts(queued, self.together)
        together, sums = queued / waves, knobs["rows"] * knobs["columns"]
        finish = sums * (knobs["split"] * self.conflicts + 8) / np.maximum(self.threads, 1)
        finish += together * sums * (2 * knobs["split"] / BANKS + WORD_BYTES / _FAR_BYTES)
        # Slices write their sums and count themselves. Then one block reads them all.
        finish += np.where(slices > 1, 3 * _FAR + slices * sums * WORD_BYTES / _FAR_BYTES, 0)
        wave = self.parts * self._part_cycles(together) * (1 + self.spills / 16) + finish + 2 * _FAR
        return _LAUNCH + waves * wave
