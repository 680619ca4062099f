"""A GPU's clocks and power limit, through NVML."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import pynvml

from trimfleet.core.load import GPU_CLOCK, MEMORY_CLOCK, POWER_LIMIT

_MOST_CLOCKS, _POWER_STEPS = 16, 5
# Below this share of its top clock a GPU only gets slower, at the same voltage.
_LEAST_SHARE = 0.25
_LOCKS = {
    GPU_CLOCK: (pynvml.nvmlDeviceSetGpuLockedClocks, pynvml.nvmlDeviceResetGpuLockedClocks),
    MEMORY_CLOCK: (
        pynvml.nvmlDeviceSetMemoryLockedClocks,
        pynvml.nvmlDeviceResetMemoryLockedClocks,
    ),
}


def board_of(uuid: str) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def levels(board: Any, name: str) -> list[int]:
    """Never above the power limit that is set now."""
    if name == POWER_LIMIT:
        lowest = -(-pynvml.nvmlDeviceGetPowerManagementLimitConstraints(board)[0] // 1000)
        highest = pynvml.nvmlDeviceGetPowerManagementLimit(board) // 1000
        return sorted(
            {lowest + n * (highest - lowest) // _POWER_STEPS for n in range(_POWER_STEPS + 1)}
        )
    clocks = sorted(pynvml.nvmlDeviceGetSupportedMemoryClocks(board))
    if name == GPU_CLOCK and clocks:
        clocks = sorted(pynvml.nvmlDeviceGetSupportedGraphicsClocks(board, clocks[-1]))
    useful = [mhz for mhz in clocks if mhz >= _LEAST_SHARE * clocks[-1]]
    return sorted(useful[::-1][:: math.ceil(len(useful) / _MOST_CLOCKS) or 1])


def read(board: Any, name: str) -> dict[str, int]:
    """NVML cannot say whether a clock is locked, so undoing one frees it."""
    return {name: 0 if name in _LOCKS else pynvml.nvmlDeviceGetPowerManagementLimit(board)}


def cap(board: Any, name: str, value: int) -> None:
    if name in _LOCKS:
        _LOCKS[name][0](board, 0, value)
    else:
        pynvml.nvmlDeviceSetPowerManagementLimit(board, min(1000 * value, read(board, name)[name]))


def restore(board: Any, saved: Mapping[str, int]) -> None:
    """Tries each, whatever becomes of the others."""

    def undo(name: str, value: int) -> None:
        if name in _LOCKS:
            with contextlib.suppress(pynvml.NVMLError_NotSupported):
                _LOCKS[name][1](board)
        elif pynvml.nvmlDeviceGetPowerManagementLimit(board) != value:
            pynvml.nvmlDeviceSetPowerManagementLimit(board, value)

    with contextlib.ExitStack() as stack:
        for name, value in saved.items():
            stack.callback(undo, name, value)
