"""A stage: a part of the visit that has a process and a deadline of its own."""

import sys
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.gpu_check.host.results import Absent, Problem, Results
from trimfleet.agent.gpus import Card, configured_cards
from trimfleet.core.device import Device


class Stage(Struct):
    """What a stage's processes are told. `device` is the one that this host really has.

    It starts no more work after `stop_at`, by the monotonic clock, and is killed a little later.
    A GPU that is `shared` held other processes when the visit began.
    """

    name: str
    device: Device
    shared: bool
    out: str
    scratch: str
    stop_at: float
    suite: int = 0
    option: str = ""

    @staticmethod
    def given() -> "Stage":
        return msgspec.json.decode(sys.argv[1], type=Stage)

    def command(self, module: str, *arguments: str) -> list[str]:
        """Runs a module of this package, which finds the stage by `given`."""
        told = msgspec.json.encode(self).decode()
        modules = [module] if module == "peer" else ["without_torch", module]
        names = (f"{__package__}.{name}" for name in modules)
        return [sys.executable, "-P", "-m", *names, told, *arguments]

    @property
    def results(self) -> Results:
        return Results(Path(self.out))

    @property
    def left_s(self) -> float:
        return max(0.0, self.stop_at - time.monotonic())

    def card(self) -> Card | None:
        return configured_cards((self.device.id,)).cards[0] if self.device.gpu else None

    def problem(self, text: str) -> None:
        self.results.add(Problem(self.name, text))

    def absent(self, text: str, slow: str = "") -> None:
        self.results.add(Absent(self.name, text, slow))
