"""Reads a TOML file, such as a daemon's settings, naming whatever is wrong."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import msgspec.inspect
from msgspec import Struct

from trimfleet.core.errors import BadInputError
from trimfleet.core.text import units
from trimfleet.core.text.currencies import parse_currency, require_currency
from trimfleet.core.text.user_text import read_text

VERSION = 1
"""The format version of config files and job files."""


class Seconds(float):
    """A duration, which a file writes with a unit, as "90s"."""


class Age(float):
    """A duration after which data is deleted. It refuses "3m", whose writer may mean months."""

    @staticmethod
    def read(text: str) -> float:
        if re.search(r"[0-9]\s*m\s*$", text.lower()):
            raise BadInputError(f"{text!r} may be minutes or months. Write it as 90d, or as 5min")
        return units.parse_seconds(text)


class Bytes(int):
    """A size, which a file writes with a unit, as "4GiB"."""


class Joules(float):
    """An energy, which a file writes with a unit, as "20kWh"."""


class Cores(tuple[int, ...]):
    """A list of cores, which a file writes as "0-3,8"."""


class Price(float):
    """An amount of money from 0, which a file writes as 0.4 or "$0.40". `sign` is the "$"."""

    sign = ""

    @classmethod
    def read(cls, text: str) -> "Price":
        amount, sign = units.parse_price(text)
        price = cls(amount)
        price.sign = sign
        return price


class Currency(str):
    """A currency's ISO code, such as "EUR"."""


def require_prices_in(currency: str, table: Struct) -> None:
    """Refuses a table in which a price has the sign of another currency."""
    for key, value in msgspec.structs.asdict(table).items():
        if isinstance(value, Price):
            require_currency(value.sign, currency, f"`{key}`")


class Prices(Struct, frozen=True):
    """The keys of an agent's config that say what currency it charges in."""

    currency: Currency | None = None
    price_per_hour: Price | None = None
    price_per_gpu_hour: Price | None = None
    price_per_kwh: Price | None = None

    @property
    def sign(self) -> str:
        """`currency`, or else a sign on one of the prices. It may be empty."""
        prices = (self.price_per_hour, self.price_per_gpu_hour, self.price_per_kwh)
        signs = (price.sign for price in prices if isinstance(price, Price))
        return str(self.currency or max(signs, key=len, default=""))


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a TOML file. It refuses unknown keys."""


class Tls(Section, frozen=True):
    """The paths of one party's files. All are read again when they change."""

    ca: Path
    """The certificate of the authority that signs the other parties'."""
    cert: Path
    """This party's certificate."""
    key: Path
    """Its private key."""
    deny: Path | None = None
    """A list of identities to refuse, one a line. See docs/security.md#certificates."""

    @staticmethod
    def in_folder(folder: Path) -> "Tls":
        """The layout that `trimfleet certs issue` writes."""
        folder = folder.absolute()
        return Tls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")


class ListenerConfig(Section, frozen=True):
    """The settings that the scheduler, the agent and the server all have."""

    version: Literal[1] = 1
    """The version of this file's format."""
    listen: str = ""
    """The address to serve on, as `HOST:PORT` or `unix:PATH`. Default: required."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`."""
    tls: Tls | None = None
    """A `[tls]` table, with the files for mutual TLS. See docs/config.md#tls."""
    insecure: bool = False
    """Whether to listen beyond this host without TLS."""
    drain_time: Seconds = Seconds(30)
    """How long SIGTERM waits for work in progress."""


class DaemonConfig(ListenerConfig, frozen=True):
    """The settings that the scheduler and the agent both have."""

    state: Path | None = None
    """The folder for the store and caches. Default: `$XDG_STATE_HOME/trimfleet`."""
    max_upload: Bytes = Bytes(2**31)
    """The largest blob that it accepts."""


C = TypeVar("C", bound=ListenerConfig)
S = TypeVar("S", bound=Struct)
Parsers = Mapping[type, Callable[[str], object]]
_PARSERS: Parsers = {
    Seconds: units.parse_seconds,
    Age: Age.read,
    Bytes: units.parse_bytes,
    Joules: units.parse_joules,
    Cores: units.parse_cores,
    Price: Price.read,
    Currency: parse_currency,
}
_SLASHES = "Write paths with forward slashes, as in models/a.onnx"


def _syntax_advice(error: tomllib.TOMLDecodeError, text: str) -> str:
    place = re.search(r"at line ([0-9]+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
    for sign, advice in (
        (r"\\", f"A backslash starts an escape. {_SLASHES}"),
        ("[\xa0\u2009\u200b\u202f]", "It has a no-break or invisible space. Type a plain one"),
        ("[“”‘’„]", 'Use plain quotes, as in "text"'),
        (r"=\s*[^\s\"'\[{][^\"']*$", 'Text and quantities need quotes, as in "90s"'),
    ):
        if re.search(sign, line) and "overwrite" not in str(error):
            return f": {line[:120]!r}. {advice}."
    return f": {line[:120]!r}" if line else ""


def _fields_at(kind: type, place: str) -> dict[str, Any]:
    """The keys that the table at a place such as `model[0]` may have, with their types."""
    table: Any = msgspec.inspect.type_info(kind)
    for key in re.findall(r"(?:^|\.)(\w+)", place):
        table = next(field.type for field in table.fields if field.encode_name == key)
        while not isinstance(table, msgspec.inspect.StructType):  # An array, or optional.
            table = table.item_type if hasattr(table, "item_type") else table.types[0]
    return {field.encode_name: field.type for field in table.fields}


def _explained(error: msgspec.ValidationError, kind: type) -> str:
    text = str(error).replace("`$.", "`").replace("Object contains unknown field", "unknown key")
    text = text.replace("Object missing required field", "missing key")
    if unknown := re.fullmatch("unknown key `(.*?)`(?: - at `([^`]*)`)?", text, re.DOTALL):
        known = list(_fields_at(kind, unknown[2] or ""))
        close = difflib.get_close_matches(unknown[1].lower(), known, 1)
        text += f". Did you mean `{close[0]}`?" if close else f". The keys are {', '.join(known)}."
    elif wrong := re.fullmatch(r"Invalid enum value .* - at `(?:(.*)\.)?(\w+)`", text, re.DOTALL):
        wanted = _fields_at(kind, wrong[1] or "")[wrong[2]]
        if isinstance(wanted, msgspec.inspect.LiteralType):
            text += f". Give {' or '.join(map(repr, wanted.values))}."
    elif single := re.fullmatch(r"Expected `array`, got `object` - at `(\w+)`", text):
        text += f". Start each such table with [[{single[1]}]]."
    return text


def _path(value: object, file: Path) -> Path:
    if not isinstance(value, str) or not value:
        raise TypeError(f"{value!r} is not a path")
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        raise ValueError(f"this locale cannot name the file {value!r}. Set PYTHONUTF8=1") from None
    found = file.absolute().parent / os.path.expanduser(value)
    # TOML reads the \n of "models\new.onnx" as a line break.
    if re.search(r"[\\\x00-\x1f]|^[A-Za-z]:/", value) and not os.path.lexists(found):
        raise ValueError(
            f"{value!r} looks like a Windows path. {_SLASHES}, from this file's folder"
        )
    return found


def _require_version(table: Mapping[str, object], path: Path) -> None:
    """Refuses a later version's file, before its new keys are taken for misspelt ones."""
    version = str(table.get("version", VERSION))
    if version.isdecimal() and float(version) > VERSION:
        raise BadInputError(
            f"{path} has `version` {version}, and this trimfleet reads version {VERSION}. "
            "Upgrade trimfleet."
        )


def read_toml(kind: type[S], path: Path, parsers: Parsers | None = None) -> S:
    """Paths in the file are relative to it. `parsers` read the text of more kinds of values."""
    known = {**_PARSERS, **(parsers or {})}

    def convert(wanted: type, value: object) -> object:
        if wanted is Path:
            return _path(value, path)
        if isinstance(value, dict):
            raise TypeError('a table is not expected. Quote a key with a dot, as in "input.1"')
        listed = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        parsed = known[wanted](listed)
        return parsed if type(parsed) is wanted else wanted(parsed)

    text = read_text(path)
    try:
        _require_version(table := tomllib.loads(text), path)
        return msgspec.convert(table, kind, strict=False, dec_hook=convert)
    except tomllib.TOMLDecodeError as error:
        advice = _syntax_advice(error, text)
        raise BadInputError(f"{path} is not valid TOML: {error}{advice}") from None
    except msgspec.ValidationError as error:
        raise BadInputError(f"{path}: {_explained(error, kind)}") from None


def read_config(kind: type[C], path: Path | None, flags: Mapping[str, Any]) -> C:
    """Flags that were given replace the file's values."""
    config = read_toml(kind, path) if path else kind()
    given = {key: value for key, value in flags.items() if value}
    if config.tls and "tls" in given:  # The deny list holds for other certificates too.
        given["tls"] = msgspec.structs.replace(given["tls"], deny=config.tls.deny)
    config = msgspec.structs.replace(config, **given)
    if not config.listen:
        raise BadInputError(
            "there is no address to listen on. Give --listen, or `listen` in --config."
        )
    return config
