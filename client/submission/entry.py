"""One model of a submission."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trimfleet.client.files import as_text
from trimfleet.client.sizes.asked import GivenSize, GivenUsual
from trimfleet.core.model import Options
from trimfleet.core.precision import DEFAULT_MAX_ERROR, Precision
from trimfleet.core.precision_rules import require_narrowing, validate_precision
from trimfleet.core.text.units import parse_precision

Sample = str | os.PathLike[str] | Mapping[str, Any]
Calibration = Sample | Iterable[Sample]


@dataclass(frozen=True)
class Entry:
    """One model to tune, with the settings that are its own.

    `goal_ms` and `inferences` take the place of the budget's. `name` defaults to the stem.
    `labels` select agents, and `tags` describe the job for totals of usage.

    Symbolic sizes are fixed by `shapes`, by input; by `dims`, by the size's name; or by `inputs`,
    the sample for the check: an .npz file, or arrays by input name.

    A size may be a range instead: `(1, 256)`, `"1..256"` or `range(1, 257)`. One in `dims` may be a
    sum, such as `"past+length"`. Each of `usual` is sizes by name, or those and a weight.

    `exclude_sketches` adds to those that the submission's search excludes, and `versions` takes the
    place of the search's.

    `precision` and `max_error` take the place of those in the submission's options. `calibration`
    is like `inputs`, with one more leading axis for the samples; or a folder or a list of `inputs`.
    """

    model: str | os.PathLike[str]
    _: KW_ONLY
    name: str = ""
    shapes: Mapping[str, Sequence[GivenSize]] | None = None
    dims: Mapping[str, GivenSize] | None = None
    inputs: Sample | None = None
    labels: Mapping[str, str] | None = None
    goal_ms: float | None = None
    inferences: int | None = None
    priority: float = 1.0
    exclude_sketches: Sequence[str] = ()
    precision: Precision | str | None = None
    calibration: Calibration | None = None
    max_error: float | None = None
    usual: Sequence[GivenUsual] | None = None
    versions: int | None = None
    tags: Mapping[str, str] | None = None

    @property
    def title(self) -> str:
        return self.name or as_text(Path(self.model).stem)


def options_for(entry: Entry, shared: Options) -> Options:
    """The submission's options with the entry's own precision. Raises if they make no sense."""
    asked = shared.precision if entry.precision is None else entry.precision
    precision = Precision(parse_precision(asked))
    calibrated, max_error = entry.calibration is not None, entry.max_error
    if max_error is None:
        opted_out = entry.precision is not None and not precision.narrows
        max_error = DEFAULT_MAX_ERROR if opted_out else shared.max_error
    options = replace(shared, precision=precision, max_error=max_error)
    validate_precision(options, calibrated=calibrated)
    require_narrowing(options, calibration=calibrated, max_error=entry.max_error is not None)
    return replace(options.canonical(), max_error=float(max_error))  # It may be numpy's.
