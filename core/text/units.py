"""Reads quantities as people type them, and formats them for people."""

import contextlib
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.currencies import DEFAULT_CURRENCY, SYMBOLS, WITHOUT_CENTS

_SECONDS = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_SECONDS |= {"d": 24 * 3600, "day": 24 * 3600, "days": 24 * 3600}
_SECONDS |= dict.fromkeys(("sec", "secs", "second", "seconds"), 1)
_SECONDS |= dict.fromkeys(("mins", "minute", "minutes"), 60)
_SECONDS |= dict.fromkeys(("hr", "hrs", "hour", "hours"), 3600)
_BYTES = {
    **{"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12},
    **{"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40},
    **{"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40},
}
_JOULES = {"j": 1, "kj": 1e3, "mj": 1e6, "wh": 3600, "kwh": 3.6e6}
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}
_PRECISIONS = {n: n for n in ("own", "float32", "tf32", "float16", "bfloat16", "int8", "auto")}
_PRECISIONS |= {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# Possessive, or a long run of digits would take minutes to refuse.
_DECIMAL = r"[0-9]++\.?+[0-9]*+"
_TERM = rf"\s*+({_DECIMAL}|\.[0-9]++)\s*+([a-zµμ]++)\s*+"
_LARGEST = 2**62
_SIGN = "|".join(["[A-Z]{3}", *map(re.escape, SYMBOLS.values())])
_AMOUNT = rf"(?:{_DECIMAL}|\.[0-9]++)(?:E[-+]?[0-9]{{1,3}})?"


def _quantity(text: str, units: Mapping[str, float], expected: str) -> float:
    lowered = text.lower()
    terms = re.findall(_TERM, lowered) if re.fullmatch(f"(?:{_TERM})+", lowered) else []
    if not terms or any(unit not in units for _, unit in terms):
        raise BadInputError(f"{text!r} is not {expected}")
    total = sum(float(number) * units[unit] for number, unit in terms)
    if not 0 < total < _LARGEST:
        raise BadInputError(f"{text!r} is out of range: give {expected}, above zero")
    return total


def parse_seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a duration with a unit, such as 12ms, 90s or 1h30m")


def parse_bytes(text: str) -> int:
    return math.ceil(_quantity(text, _BYTES, "a size with a unit, such as 512MiB or 4GB"))


def parse_joules(text: str) -> float:
    if "mJ" in text:  # Letter case means nothing elsewhere, but here it is a factor of a billion.
        raise BadInputError(f"{text!r} is too little to tune with. For megajoules, write MJ.")
    return _quantity(text, _JOULES, "an energy with a unit, such as 500J, 20kJ or 0.1kWh")


def parse_number(text: str) -> float:
    try:
        if 0 < float(text) < _LARGEST:
            return float(text)
    except ValueError:
        pass
    raise BadInputError(f"{text!r} is not a plain number above zero, such as 2 or 0.5")


class Money(NamedTuple):
    """An amount as it was typed. `sign` is its currency's symbol or code, if it had one."""

    amount: float
    sign: str


def parse_price(text: str) -> Money:
    """Reads 0, 0.40, $0.40, 0,40 €, $1,200 or 5 CHF."""
    plain = text.strip().upper().replace("US$", "USD")
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}[^0-9.,]*+", plain):
        raise BadInputError(
            f"{text!r} may have a decimal comma, or thousands. Write a point, or no comma."
        )
    in_thousands = re.fullmatch(r"[^0-9.,]*+[1-9][0-9]{0,2}(?:,[0-9]{3})++(?![0-9])[^,]*+", plain)
    plain = plain.replace(",", "" if in_thousands else ".")
    found = re.fullmatch(rf"({_SIGN})?\s*+({_AMOUNT})\s*+({_SIGN})?", plain)
    if not found or (found[1] and found[3]) or float(found[2]) > 1e12:
        raise BadInputError(f"{text!r} is not an amount of money, such as 5, '$0.50' or '2 EUR'")
    return Money(float(found[2]), found[1] or found[3] or "")


def parse_money(text: str) -> Money:
    """Reads an amount above zero, as `parse_price` does."""
    if re.fullmatch(r"\S*sh\.[0-9]+", text):  # What a shell makes of $0.50.
        raise BadInputError(f"{text!r} is not an amount of money. Put a $ in single quotes.")
    if not (money := parse_price(text)).amount:
        raise BadInputError(f"{text!r} is not an amount of money above zero")
    return money


def parse_ratio(text: str) -> float:
    """Reads 1.5 or 1.5x."""
    return parse_number(re.sub(r"(?<=[0-9])\s*[xX×]\s*$", "", text))


def parse_share(text: str) -> float:
    """Reads 0.02 or 2%."""
    number = text.strip().removesuffix("%")
    with contextlib.suppress(BadInputError):
        return parse_number(number) / (100 if "%" in text else 1)
    raise BadInputError(f"{text!r} is not a share above zero, such as 0.02 or 2%")


def parse_precision(text: str) -> str:
    """The value of a `Precision`."""
    if found := _PRECISIONS.get(str(text).strip().lower()):
        return found
    raise BadInputError(
        f"{text!r} is not a precision. Give float32, tf32, float16, bfloat16, int8 or auto."
    )


def parse_percentile(text: str) -> float:
    """Reads 99, p99 or 99.9%."""
    return parse_number(re.sub(r"^\s*[pP]|%\s*$", "", text))


def parse_rate(text: str) -> float:
    """Calls a second: 100, 100/s or 6000/min."""
    count, slash, unit = text.lower().partition("/")
    with contextlib.suppress(BadInputError, KeyError):
        return parse_number(count) / (_SECONDS[unit.strip()] if slash else 1)
    raise BadInputError(f"{text!r} is not a rate above zero, such as 100 (a second) or 600/min")


def parse_count(text: str) -> int:
    """Reads 1000000, 1,000,000, 1e6 or 1M."""
    ungrouped = re.sub(r"(?<=[0-9])[,_ ](?=[0-9]{3}(?![0-9]))", "", text.strip().lower())
    found = re.fullmatch(rf"({_DECIMAL}(?:e\+?[0-9]{{1,2}})?)\s*([kmbg]?)", ungrouped)
    if not found or not 1 <= (count := float(found[1]) * _COUNTS[found[2]]) < _LARGEST:
        raise BadInputError(f"{text!r} is not a count from 1, such as 50000, 1e6 or 20M")
    return round(count)


def parse_cores(text: str) -> tuple[int, ...]:
    """The kernel's list format: 0-3,8."""
    cores: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise BadInputError(f"{text!r} is not a list of cores, such as 0-3,8")
        cores.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return tuple(sorted(cores))


def parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise BadInputError(f"{text!r} is not a label, such as rack=a")
    return key.strip(), value.strip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_shape(shape: tuple[object, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 1000 else f"{per_second:.4g}"


def format_share(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 1 else f"{share:.0%}"


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size:.0f} B"


def format_joules(joules: float) -> str:
    for unit, scale in (("MJ", 1e6), ("kJ", 1e3)):
        if joules >= 0.9995 * scale:
            return f"{joules / scale:.3g} {unit}"
    return f"{joules:.3g} J"


def format_money(amount: float, currency: str) -> str:
    """As $1,204.50, $0.02, $0.000049 or CHF 3.20. An empty `currency` is the default one.

    An amount under 1 keeps three significant digits, so only nothing at all reads as $0.00.
    """
    currency = currency or DEFAULT_CURRENCY
    places = 0 if currency in WITHOUT_CENTS else 2
    if 0 < amount < 10 ** (2 - places):
        amount = float(f"{amount:.3g}")
        places = max(places, len(f"{Decimal(f'{amount:g}'):f}".partition(".")[2]))
    return f"{SYMBOLS.get(currency, f'{currency} ')}{amount:,.{places}f}"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 1.5 * scale:
            return f"{seconds / scale:.{int(seconds < 10 * scale)}f} {unit}"
    return f"{seconds:.{int(seconds < 1)}f} s"


# The oldest that CUDA 13, and so TVM's wheel, supports.
OLDEST_ARCH = 75


def parse_target(text: str) -> str:
    match = re.fullmatch(r"cpu|cuda(?::sm_?([0-9]{2,3}))?", "".join(text.lower().split()))
    if not match:
        raise BadInputError(f"{text!r} is not a target. Give cpu, cuda, or one such as cuda:sm_90.")
    if match[1] and int(match[1]) < OLDEST_ARCH:
        raise BadInputError(
            f"{text!r} is too old for CUDA 13, which needs sm_{OLDEST_ARCH} or later"
        )
    return f"cuda:sm_{int(match[1])}" if match[1] else match[0]
