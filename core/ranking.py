"""How jobs that compete for a device class stand."""

from enum import StrEnum, auto

from msgspec import Struct


class Form(Struct, frozen=True):
    """A job's recent results. An interval is one of its epochs.

    `gain` is the share of its latency that the latest interval saved, for `cost_s` device seconds.
    `plateaus` counts the intervals in a row that gained nothing beyond noise.
    """

    intervals: int = 0
    gain: float = 0.0
    cost_s: float = 0.0
    plateaus: int = 0
    competed: bool = False
    suspended: bool = False


class Stage(StrEnum):
    """What a job is doing, as the ranking sees it."""

    BUILDING = auto()
    """It needs only its final build, which goes first."""
    TUNING = auto()
    SUSPENDED = auto()
    WAITING = auto()
    """It waits for its first build, or for another job."""


class Place(Struct, frozen=True):
    """A job's place in the ranking of its device class.

    `score` is the weighted gain per device second; a job in its warm-up has none yet. With teams
    in use, `team` is set, and `position` and `weight` count within that team.
    """

    job: str
    name: str
    device_class: str
    position: int
    stage: Stage
    weight: float
    form: Form
    score: float | None = None
    latency_ms: float | None = None
    team: str = ""
