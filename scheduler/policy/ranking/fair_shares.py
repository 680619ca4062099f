"""Divides one device class between teams, by their weights. Pure: the time is passed in."""

from collections.abc import Callable
from dataclasses import dataclass

IDLE_S = 5.0
"""A team that has had no work for so long is idle. The pause between two epochs is shorter."""
CREDIT_S = 30.0
"""A team that cannot use all its share can later make up at most this, for each device."""


@dataclass
class _Standing:
    """One team's device seconds over its weight, and when it last had work."""

    served: float
    seen_at: float


class FairShares:
    """The order in which teams get a class's devices: the least served for its weight is first.

    This is start-time fair queuing, with costs that are not known beforehand. A device's *level* is
    the standing of the team that last began some work there. A team that was idle comes back at
    that level, so it has banked nothing. Levels are by device, since labels may keep some teams to
    a few devices, where they fall behind the others without having been passed over.
    """

    def __init__(self, weight_of: Callable[[str], float]) -> None:
        self._weight_of = weight_of
        self._teams: dict[str, _Standing] = {}
        self._levels: dict[str, float] = {}
        self._highest = 0.0

    def add_device(self, device: str) -> None:
        self._levels[device] = self._highest

    def remove_device(self, device: str) -> None:
        del self._levels[device]

    def has_work(self, team: str, device: str, now: float) -> None:
        """The team has work that waits or runs there."""
        level = self._levels[device]
        standing = self._teams.setdefault(team, _Standing(level, now))
        if now - standing.seen_at > IDLE_S:
            standing.served = max(standing.served, level)
        elif standing.served < level:
            # The same for every team, or the lighter of two that are both behind would go first.
            credit = CREDIT_S * len(self._levels) / max(map(self._weight_of, self._teams))
            standing.served = max(standing.served, level - credit)
        standing.seen_at = now

    def began(self, team: str, device: str) -> None:
        served = self._teams[team].served
        self._levels[device] = max(self._levels[device], served)
        self._highest = max(self._highest, served)

    def charge(self, team: str, device: str, device_s: float, now: float) -> None:
        self.has_work(team, device, now)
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
            if now - each.seen_at <= IDLE_S or each.served > self._highest
        }
