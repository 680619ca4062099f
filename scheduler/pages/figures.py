"""Numbers as the pages write them. An absent figure is never a zero."""

from datetime import UTC, datetime
from decimal import Decimal

from trimfleet.core.text.units import format_joules, format_money

ABSENT = "–"


def number(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value:,.0f}" if abs(value) >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def _scaled(value: float | None, *units: tuple[float, float, str]) -> str:
    """The value in the first unit that suits it.

    Each unit has the least value that it is for, and its size; the last takes the rest.
    """
    if value is None:
        return ABSENT
    _, size, name = next((unit for unit in units if value >= unit[0]), units[-1])
    return f"{number(value / size)} {name}"


def seconds(value: float | None) -> str:
    return _scaled(value, (7200, 3600, "h"), (600, 60, "min"), (0, 1, "s"))


def joules(value: float | None) -> str:
    return ABSENT if value is None else format_joules(value)


def money(value: float | None, currency: str) -> str:
    return ABSENT if value is None else format_money(value, currency)


def micros(value: float | None) -> str:
    return _scaled(value, (1e3, 1e3, "ms"), (0, 1, "µs"))


def millis(value: float | None) -> str:
    return _scaled(value, (0, 1, "ms"))


def moment(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def words(name: str) -> str:
    return name.replace("_", " ")
