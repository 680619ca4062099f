"""A multiprocessor of each architecture, and how many blocks it holds at once.

The limits are from the table of compute capabilities in NVIDIA's CUDA Programming Guide.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

Each = Any
"""A number, or an array with one for each candidate."""

WARP = 32
MOST_THREADS = 1024
"""Of one block."""
_REGISTERS, _MOST_THREAD_REGISTERS, _REGISTER_UNIT = 64 * 1024, 255, 8
# A multiprocessor has four schedulers, each with a quarter of the registers and of the arithmetic.
SCHEDULERS = 4
# The driver keeps this much shared memory for each block, from sm_80 on.
_RESERVED_BYTES = 1024


@dataclass(frozen=True)
class Multiprocessor:
    """One multiprocessor: what it holds, and its multiply-adds a cycle.

    `block_shared_bytes` is the most shared memory that one block can get. `tensor_rate` is for
    16-bit operands through `mma.sync`.
    """

    threads: int
    blocks: int
    block_shared_bytes: int
    float32_rate: int
    tensor_rate: int

    def resident_blocks(self, threads: Each, registers: Each, shared_bytes: Each) -> Each:
        """For blocks of so many threads, with so many registers each."""
        warps = np.ceil(threads / WARP)
        warp_registers = WARP * _REGISTER_UNIT * np.ceil(np.maximum(registers, 1) / _REGISTER_UNIT)
        by_registers = _REGISTERS // SCHEDULERS // warp_registers * SCHEDULERS // warps
        by_memory = (self.block_shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
        by_threads = np.minimum(self.threads // WARP // warps, self.blocks)
        return np.minimum(np.minimum(by_registers, by_memory), by_threads)

    def occupancy(self, threads: Each, registers: Each, shared_bytes: Each) -> Each:
        """The share of its places for warps that such blocks fill."""
        blocks = self.resident_blocks(threads, registers, shared_bytes)
        return blocks * np.ceil(threads / WARP) * WARP / self.threads


_KIB = 1024
_KNOWN = {
    75: Multiprocessor(1024, 16, 64 * _KIB, 64, 512),
    80: Multiprocessor(2048, 32, 163 * _KIB, 64, 1024),
    86: Multiprocessor(1536, 16, 99 * _KIB, 128, 512),
    89: Multiprocessor(1536, 24, 99 * _KIB, 128, 512),
    90: Multiprocessor(2048, 32, 227 * _KIB, 128, 1280),
    100: Multiprocessor(2048, 32, 227 * _KIB, 128, 1280),
    103: Multiprocessor(2048, 32, 227 * _KIB, 128, 1280),
}


def capability_of(arch: str) -> int:
    """90 for "sm_90"."""
    return int(arch.removeprefix("sm_"))


def multiprocessor_of(capability: int) -> Multiprocessor:
    """Every architecture after sm_75 has at least sm_86's limits."""
    return _KNOWN.get(capability, _KNOWN[86])


def most_registers(threads: Each) -> Each:
    """That each thread of such a block can get."""
    warps_each = np.ceil(threads / WARP / SCHEDULERS).clip(min=1)
    units = _REGISTERS // SCHEDULERS // WARP // warps_each // _REGISTER_UNIT
    return np.minimum(units * _REGISTER_UNIT, _MOST_THREAD_REGISTERS)
