"""NVIDIA GPUs' meters."""

import time
from typing import Any

import pynvml

from trimfleet.agent.gpus import Card, ask
from trimfleet.agent.meters import Meter
from trimfleet.core.cost import Component


class CounterMeter:
    """The board's energy counter, from Volta on. It moves about every 100 ms."""

    component, method = Component.GPU, "nvml counter"

    def __init__(self, handle: Any, uuid: str) -> None:
        self.name, self._handle = uuid, handle
        self._last_mj = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)

    def read(self) -> float | None:
        before_mj = self._last_mj
        self._last_mj = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        if before_mj is None or self._last_mj is None or self._last_mj < before_mj:
            return None  # It starts from zero when the driver is loaded again.
        return float(self._last_mj - before_mj) / 1e3


class PowerMeter:
    """The meter of a GPU without a counter: power readings, joined by straight lines."""

    component, method = Component.GPU, "nvml sampled power"

    def __init__(self, handle: Any, uuid: str) -> None:
        self.name, self._handle = uuid, handle
        self._last_mw, self._last_at = (
            ask(pynvml.nvmlDeviceGetPowerUsage, handle),
            time.monotonic(),
        )

    def read(self) -> float | None:
        before_mw, before_at = self._last_mw, self._last_at
        self._last_mw, self._last_at = (
            ask(pynvml.nvmlDeviceGetPowerUsage, self._handle),
            time.monotonic(),
        )
        if before_mw is None or self._last_mw is None:
            return None
        return float(before_mw + self._last_mw) / 2e3 * (self._last_at - before_at)


def meter_of(card: Card) -> tuple[Meter | None, str]:
    """The GPU's meter, or why it has none."""
    if card.handle is not card.board:
        return None, "it is a MIG slice, and the meter covers the whole board"
    if ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, card.board) is not None:
        return CounterMeter(card.board, card.uuid), ""
    if ask(pynvml.nvmlDeviceGetPowerUsage, card.board) is not None:
        return PowerMeter(card.board, card.uuid), ""
    return None, "the GPU reports neither energy nor power"
