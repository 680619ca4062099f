"""Energy meters, and the sharing out of what they read."""

from dataclasses import dataclass
from typing import Protocol

from trimfleet.core.cost import Component


class Meter(Protocol):
    component: Component
    method: str
    name: str

    def read(self) -> float | None:
        """Joules since the last read, never negative; None if that cannot be known."""
        ...


@dataclass(frozen=True)
class Found:
    """`problem` says why meters are missing, and `fix` what would help."""

    meters: list[Meter]
    problem: str = ""
    fix: str = ""
