"""A team's limits, and how much of them it has used."""

import datetime
from collections.abc import Callable

from msgspec import Struct

from trimfleet.core.text.units import format_bytes, format_joules, format_money, format_seconds


class Allowance(Struct, frozen=True):
    """What a team has used of one thing. Without a `limit`, it may use any amount."""

    used: float = 0.0
    limit: float | None = None

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and self.used >= self.limit


class Quota(Struct, frozen=True):
    """A team's weight and allowances.

    `device_s`, `energy_j` and `money` count from the start of the `period`, a day, week or month,
    and begin again at `renews_at`. `notes` say what keeps a limit from holding.
    """

    team: str
    weight: float
    period: str
    renews_at: float
    currency: str
    stored_bytes: Allowance = Allowance()
    running_jobs: Allowance = Allowance()
    device_s: Allowance = Allowance()
    energy_j: Allowance = Allowance()
    money: Allowance = Allowance()
    notes: tuple[str, ...] = ()

    @property
    def renewal(self) -> str:
        moment = datetime.datetime.fromtimestamp(self.renews_at, datetime.UTC)
        return moment.strftime("%Y-%m-%d %H:%M UTC")

    def in_words(self, name: str) -> str:
        """The allowance in the field of that name, as "3 GiB of 20 GiB"."""
        allowance: Allowance = getattr(self, name)
        formats: dict[str, Callable[[float], str]] = {
            "stored_bytes": format_bytes,
            "running_jobs": "{:,.0f}".format,
            "device_s": format_seconds,
            "energy_j": format_joules,
            "money": lambda amount: format_money(amount, self.currency),
        }
        amounts = (each for each in (allowance.used, allowance.limit) if each is not None)
        return " of ".join(map(formats[name], amounts))
