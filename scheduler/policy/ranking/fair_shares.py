"""Divides one device class between teams, by their weights. Pure: the time is passed in."""

from collections.abc import Callable
from dataclasses import dataclass

IDLE_S = 5.0
"""A team that has had no work for so long is idle. The pause between two epochs is shorter."""
CREDIT_S = 30.0
"""A team that cannot use all its share can make up this much later, for each device."""


@dataclass
class _Standing:
    """One team's device seconds over its weight, and when it last had work."""

    served: float
    seen_at: float


class FairShares:
    """The order in which teams get a class's devices: the least served for its weight is first.

    This is start-time fair queuing, with costs that are not known beforehand. The *level* is the
    standing of the team that last began some work. A team that was idle comes back at that level,
    so it has banked nothing.
    """

    def __init__(self, weight_of: Callable[[str], float]) -> None:
        self._weight_of = weight_of
        self._teams: dict[str, _Standing] = {}
        self._level = 0.0
        self.devices = 0

    def has_work(self, team: str, now: float) -> None:
        """The team has work that waits or runs."""
        standing = self._teams.setdefault(team, _Standing(self._level, now))
        idle = now - standing.seen_at > IDLE_S
        credit = 0.0 if idle else CREDIT_S * self.devices / self._weight_of(team)
        standing.served, standing.seen_at = max(standing.served, self._level - credit), now

    def began(self, team: str) -> None:
        self._level = max(self._level, self._teams[team].served)

    def charge(self, team: str, device_s: float, now: float) -> None:
        self.has_work(team, now)
        self._teams[team].served += device_s / self._weight_of(team)

    def order(self, now: float) -> list[str]:
        """The teams that are not idle, the least served first."""
        present = [team for team, each in self._teams.items() if now - each.seen_at <= IDLE_S]
        return sorted(present, key=lambda team: self._teams[team].served)

    def forget_idle(self, now: float) -> None:
        """Except a team that has had more than its share, and would come back with that debt."""
        self._teams = {
            team: each
            for team, each in self._teams.items()
            if now - each.seen_at <= IDLE_S or each.served > self._level
        }
