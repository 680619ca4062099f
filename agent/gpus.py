"""This host's NVIDIA GPUs. They go by UUID, since NVML and CUDA number them differently."""

import contextlib
import ctypes
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from typing import Any

import pynvml

from trimfleet.core.device import Gpu, absent_gpu
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.units import OLDEST_ARCH

# Hardware slowdown, the two thermal reasons and the power brake. The power cap (0x4) is left out:
# every heavy kernel reaches it, and will when it is served too. Idling and clocks that an
# administrator has set are reasons as well, but steady ones.
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80
_CORES_EACH = {"sm_75": 64, "sm_80": 64}
_ASK_CUDA_S = 60


def ask(query: Any, *args: Any) -> Any:
    """Any query may be unsupported, missing from the driver, or meet a GPU that has gone."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


@dataclass(frozen=True)
class Card:
    """A whole GPU, whose `handle` is its `board`, or a MIG slice of one."""

    uuid: str
    gpu: Gpu
    handle: Any
    board: Any

    def processes(self) -> list[int] | None:
        """Those with a context on it, by the host's numbers."""
        found = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle)
        return None if found is None else [process.pid for process in found]

    def is_throttled(self) -> bool:
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self.board)
        if reasons is None:
            reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self.board)
        return bool((reasons or 0) & _THROTTLED)


@dataclass(frozen=True)
class Inventory:
    """The usable GPUs, and why any others are not."""

    cards: list[Card]
    problems: list[str]
    driver: str = ""


def _slices(board: Any) -> list[Any]:
    indices = range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, board) or 0)
    found = (ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, board, index) for index in indices)
    return [handle for handle in found if handle is not None]


def _card(handle: Any, board: Any, arch: str) -> Card | None:
    if handle is board:
        cores = ask(pynvml.nvmlDeviceGetNumGpuCores, board) or 0
        multiprocessors = cores // _CORES_EACH.get(arch, 128)
    else:
        attributes = ask(pynvml.nvmlDeviceGetAttributes, handle)
        multiprocessors = attributes.multiprocessorCount if attributes else 0
    gpu = Gpu(
        model=ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA",
        arch=arch,
        multiprocessors=multiprocessors or absent_gpu(arch).multiprocessors,
        power_limit_w=(ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, board) or 0) // 1000,
    )
    name = ask(pynvml.nvmlDeviceGetUUID, handle)
    return Card(name, gpu, handle, board) if name else None


def _load_modules() -> None:
    """CUDA's first start after boot runs a setuid helper, which no sandboxed child may."""
    if os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm"):
        start = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, "-Ic", start], capture_output=True, timeout=_ASK_CUDA_S)


def find_cards() -> Inventory:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Inventory([], [f"no NVIDIA driver answers ({error})"])
    _load_modules()
    cards: list[Card] = []
    problems = [] if count else ["the NVIDIA driver has no GPU; see `nvidia-smi`"]
    for index in range(count):
        board = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        version = ask(pynvml.nvmlDeviceGetCudaComputeCapability, board) if board else None
        if version is None:
            problems.append(f"GPU {index} does not answer; see `nvidia-smi`")
        elif (number := 10 * version[0] + version[1]) < OLDEST_ARCH:
            problems.append(
                f"GPU {index} is sm_{number}, and CUDA 13 needs sm_{OLDEST_ARCH} or later"
            )
        else:
            sliced = (ask(pynvml.nvmlDeviceGetMigMode, board) or [0])[0]
            handles = _slices(board) if sliced else [board]
            found = [card for each in handles if (card := _card(each, board, f"sm_{number}"))]
            cards += found
            problems += [] if found else [f"GPU {index} has no MIG slice, or does not answer"]
    return Inventory(cards, problems, ask(pynvml.nvmlSystemGetDriverVersion) or "")


def _print_visible() -> None:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(raw, device)
        print(uuid.UUID(bytes=raw.raw))


def _visible(cards: list[Card]) -> list[Card]:
    """Only CUDA knows what CUDA_VISIBLE_DEVICES means, and this process must not start CUDA."""
    if not cards or "CUDA_VISIBLE_DEVICES" not in os.environ:
        return cards
    command = [sys.executable, "-P", "-m", __name__]
    try:
        seen = subprocess.run(command, capture_output=True, text=True, timeout=_ASK_CUDA_S).stdout
    except subprocess.TimeoutExpired:
        return []
    return [card for card in cards if card.uuid.partition("-")[2] in seen.split()]


def configured_cards(wanted: tuple[str, ...] | None) -> Inventory:
    """Those that the config lists; by default, all that this process may use."""
    if wanted == ():
        return Inventory([], ["`gpus` in the config is empty"])
    found = find_cards()
    if wanted is None:
        cards = _visible(found.cards)
        hidden = ["CUDA_VISIBLE_DEVICES hides GPUs"] if len(cards) < len(found.cards) else []
        return Inventory(cards, found.problems + hidden, found.driver)
    known = {card.uuid.lower(): card for card in found.cards}
    names = list(dict.fromkeys(name.strip().lower() for name in wanted))
    if missing := [name for name in names if name not in known]:
        here = ", ".join(card.uuid for card in found.cards) or "; ".join(found.problems)
        raise BadInputError(f"`gpus` has {missing[0]!r}, which is no UUID of this host ({here})")
    return Inventory([known[name] for name in names], [], found.driver)


if __name__ == "__main__":
    _print_visible()
