"""A TOML file that lists models, and the budget that they share."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from trimfleet.core.errors import BadInputError
from trimfleet.core.text import size_text, units
from trimfleet.core.text.config import Joules, Price, Seconds, Section, read_toml
from trimfleet.core.versions import MOST_VERSIONS

# Not tuple[int, int]: beside a constrained int, that crashes msgspec.
_Ends = Annotated[tuple[int, ...], Meta(min_length=2, max_length=2)]
Dim = Annotated[int, Meta(gt=0)] | str | _Ends
"""Written as 8, "1..256", [1, 256] or "past+length"."""


class Count(int):
    """A whole number, written as 50000, 1e6 or "20M"."""


class Number(float):
    """A number above zero."""


class Ratio(float):
    """A factor, written as 1.5 or "1.5x"."""


class Share(float):
    """A fraction, written as 0.02 or "2%"."""


class PrecisionName(str):
    """The name of a precision, such as "int8", in any letter case."""


class Sizes(tuple[size_text.Size, ...]):
    """A shape, written as [1, 3, 224, 224] or "1x3x224x224". A size may be a range, as "1..8"."""


class BudgetTable(Section, frozen=True):
    """The [budget] table.

    `goal` and `inferences` are for the models that have none of their own.
    """

    time: Seconds | None = None
    trials: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    energy: Joules | None = None
    money: Price | None = None
    goal: Seconds | None = None
    inferences: Count | None = None
    deadline: Seconds | None = None


class ModelTable(Section, frozen=True):
    """One [[model]] table."""

    path: Path
    name: str = ""
    shapes: dict[str, Sizes] = {}
    dims: dict[str, Dim] = {}
    inputs: Path | None = None
    goal: Seconds | None = None
    inferences: Count | None = None
    priority: Number | None = None
    labels: dict[str, str | int] = {}
    require_speedup: Ratio | None = None
    exclude_sketches: tuple[str, ...] = ()
    precision: PrecisionName | None = None
    calibration: Path | None = None
    max_error: Share | None = None
    usual: tuple[str, ...] = ()
    versions: Annotated[int, Meta(ge=1, le=MOST_VERSIONS)] = 1
    tags: dict[str, str | int] = {}


class JobFile(Section, frozen=True):
    """The whole file, as it is written."""

    version: Literal[1] = 1
    budget: BudgetTable = field(default_factory=BudgetTable)
    model: tuple[ModelTable, ...] = ()


_PARSERS = {
    Count: units.parse_count,
    Number: units.parse_number,
    Ratio: units.parse_ratio,
    Share: units.parse_share,
    PrecisionName: units.parse_precision,
    Sizes: size_text.parse_sizes,
}


def is_job_file(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def read_job_file(path: Path) -> JobFile:
    jobs = read_toml(JobFile, path, _PARSERS)
    if not jobs.model:
        raise BadInputError(f"{path} lists no model. Add a [[model]] table with a `path` for each.")
    return jobs
