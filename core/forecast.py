"""What work is likely to take. Every figure here is an estimate."""

from collections.abc import Callable
from enum import StrEnum, auto

from msgspec import Struct

from trimfleet.core.text.units import format_joules, format_money, format_seconds


class Range(Struct, frozen=True):
    """An estimate with its bounds, which are meant to hold the outcome four times in five."""

    low: float
    likely: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.likely * factor, self.high * factor)

    def words(self, form: Callable[[float], str] = "{:.3g}".format) -> str:
        low, likely, high = form(self.low), form(self.likely), form(self.high)
        unit = high.partition(" ")[2]
        return likely if low == high else f"{likely} ({low.removesuffix(f' {unit}')} to {high})"

    def as_money(self, currency: str) -> str:
        return self.words(lambda amount: format_money(float(f"{amount:.2g}"), currency))


class Bottleneck(StrEnum):
    """What can slow a job's trials down."""

    BUILDING = auto()
    RUNNING = auto()
    TRANSFER = auto()
    SEARCH = auto()
    STORE = auto()
    AGENT = auto()


class Shortfall(Struct, frozen=True):
    """A warning that trials come at only `share` of the rate that was forecast.

    `message` explains it in whole sentences.
    """

    bottleneck: Bottleneck
    share: float
    message: str


class Forecast(Struct, frozen=True):
    """What a running job still needs, on the devices that it has now.

    `history` counts the past jobs like it, on its class, that the forecast rests on.
    """

    trials: int
    time_s: Range
    energy_j: Range | None = None
    money: Range | None = None
    history: int = 0
    shortfall: Shortfall | None = None


def time_left(forecast: Forecast) -> str:
    """The forecast at a glance. It says that a job is slow, and leaves the cause to `remaining`."""
    left = f"about {format_seconds(forecast.time_s.likely)} left"
    return f"{left}, slower than expected" if forecast.shortfall else left


def remaining(forecast: Forecast, currency: str = "") -> str:
    """The whole forecast, for someone who has asked for it."""
    said = f"about {forecast.time_s.words(format_seconds)} left."
    costs = [f"{forecast.energy_j.words(format_joules)} of energy"] if forecast.energy_j else []
    costs += [forecast.money.as_money(currency)] if forecast.money else []
    if costs:
        said += f" Still to spend: {' and '.join(costs)}."
    if forecast.shortfall:
        said += f" {forecast.shortfall.message}"
    return said


class Mix(Struct, frozen=True):
    """One way to do some jobs: so many agents of each pool, with the time and the price.

    `agents` counts them by pool, and they work beside the `fixed` devices, which are in no pool.
    `money` is what the pools bill.
    """

    agents: dict[str, int]
    time_s: Range
    money: Range
    meets_deadline: bool
    revocations: float = 0.0
    fixed: int = 0
    device_class: str = ""


class Plan(Struct, frozen=True):
    """The forecast for jobs that would share devices, with the mixes of pools that could do them.

    The first of the `mixes` is the one recommended.
    """

    models: tuple[str, ...]
    deadline_s: float
    trials: int
    device_s: Range
    mixes: tuple[Mix, ...]
    energy_j: Range | None = None
    history: int = 0
    currency: str = ""
