"""A decision to stop, with what it rests on."""

from dataclasses import dataclass, field

from trimfleet.core.job import StopReason


@dataclass(frozen=True)
class Stop:
    """A decision to stop: the reason, the same in words, and the figures behind it."""

    reason: StopReason
    why: str
    figures: dict[str, float] = field(default_factory=dict)
