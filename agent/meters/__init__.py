"""Energy meters, and the sharing out of what they read."""

from dataclasses import dataclass
from typing import Protocol

from trimfleet.core.cost import Component


class Meter(Protocol):
    """An energy counter for one component, such as a CPU package or a GPU's board."""

    component: Component
    method: str
    name: str

    def read(self) -> float | None:
        """Joules since the last read, never negative; None if that cannot be known."""
        ...


@dataclass(frozen=True)
class Found:
    """The meters that a search found.

    `problem` says why meters are missing, and `fix` what would help.
    """

    meters: list[Meter]
    problem: str = ""
    fix: str = ""
