"""A calibration file's samples, and how far a narrowed model's outputs are from its source's."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import STRING, Port
from trimfleet.core.model import numbered_key
from trimfleet.core.precision import Accuracy
from trimfleet.core.ranges import Range, require_within, shapes_at, sizes_of
from trimfleet.core.text.units import format_shape
from trimfleet.runtime.tensors import Array

Feed = dict[str, Array]
_MAX_CALIBRATING, _MAX_HELD_OUT = 64, 32


def _misfit(port: Port, array: Array, wanted: str) -> BadInputError:
    return BadInputError(
        f"the calibration samples of input {port.name!r} are {array.dtype} "
        f"{format_shape(array.shape)}, but {wanted}"
    )


def _has_type(port: Port, array: Array) -> bool:
    return port.dtype == (STRING if array.dtype.kind == "U" else str(array.dtype))


def _unstacked(arrays: Feed, inputs: Sequence[Port], *, ranged: bool) -> list[Feed]:
    for port in inputs:
        array = arrays[port.name]
        fits = array.ndim and (ranged or array.shape[1:] == port.shape)
        if not (fits and _has_type(port, array)):
            shape = format_shape(("N", *port.shape))
            raise _misfit(port, array, f"N samples for this model are {port.dtype} {shape}")
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise BadInputError(
            f"the calibration file's inputs differ in their number of samples: {counts}. "
            "Give each input the same number."
        )
    count = min(counts.values(), default=0)
    return [{name: x[n, ...] for name, x in arrays.items()} for n in range(count)]


def _require_taken(feed: Feed, inputs: Sequence[Port], ranges: Sequence[Range]) -> None:
    found = {name: array.shape for name, array in feed.items()}
    wanted = {port.name: port.shape for port in inputs}
    if all(len(found[name]) == len(shape) for name, shape in wanted.items()):
        try:
            require_within(ranges, found)
        except BadInputError as error:
            raise BadInputError(f"in a calibration sample, {error}") from None
        wanted = shapes_at(ranges, wanted, sizes_of(ranges, found))
    for port in inputs:
        if found[port.name] != wanted[port.name] or not _has_type(port, feed[port.name]):
            takes = f"the model takes {port.dtype} {format_shape(wanted[port.name])}"
            raise _misfit(port, feed[port.name], takes)


def _read(path: Path, inputs: Sequence[Port], ranges: Sequence[Range]) -> list[Feed]:
    names = [port.name for port in inputs]
    try:
        with np.load(path, allow_pickle=False) as file:
            if ranges and not all(name in file for name in names):
                feeds = [
                    {name: np.asarray(file[numbered_key(number, name)]) for name in names}
                    for number in range(max(1, len(file) // len(names)))
                ]
            else:
                arrays = {name: np.asarray(file[name]) for name in names}
                feeds = _unstacked(arrays, inputs, ranged=bool(ranges))
    except BadInputError:
        raise
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInputError(
            f"the calibration file is not an .npz file with an array for each input: {brief(error)}"
        ) from None
    for feed in feeds:
        _require_taken(feed, inputs, ranges)
    return feeds


def split(
    calibration: Path, inputs: Sequence[Port], ranges: Sequence[Range] = ()
) -> tuple[list[Feed], list[Feed]]:
    """The samples to calibrate on, and those held out to measure the error. They alternate."""
    feeds = _read(calibration, inputs, ranges)
    count = len(feeds)
    if count < 2:
        raise BadInputError(
            "the calibration file needs at least 2 samples, since half of them are held out to "
            f"measure the error, but it has {count}. Give 32 or more if you can."
        )

    def spread(places: range, most: int) -> list[Feed]:
        taken = min(most, len(places))
        chosen = (places[n * len(places) // taken] for n in range(taken))
        return [{name: x.copy() for name, x in feeds[place].items()} for place in chosen]

    return spread(range(0, count, 2), _MAX_CALIBRATING), spread(range(1, count, 2), _MAX_HELD_OUT)


def is_float(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"


def _squares(want: Array, got: Array) -> tuple[float, float]:
    if isinstance(want, np.ndarray) and want.shape != np.shape(got):
        return math.inf, 0.0
    if not is_float(want):
        return 0.0, 0.0
    finite = np.isfinite(want)
    signal, found = want[finite].astype(float), got[finite].astype(float)
    error = np.square(found - signal).sum() if np.isfinite(found).all() else math.inf
    return float(error), float(np.square(signal).sum())


def squares_of(expected: Sequence[Array], found: Sequence[Array]) -> Array:
    """For each output of one sample: the sum of its squared errors, and of its squared values.

    Places where the source's own value is not finite do not count.
    """
    return np.array([_squares(*pair) for pair in zip(expected, found, strict=True)])


def error_of(squares: Sequence[Array], standard_errors: float = 0.0) -> float:
    """The worst output's relative RMS error, pooled over the samples' `squares_of`.

    With `standard_errors` it is an upper confidence bound, from the spread between the samples.
    """
    worst, count = 0.0, len(squares)
    for errors, signals in np.transpose(squares, (1, 2, 0)):
        if not errors.any():
            continue
        if not (np.isfinite(errors).all() and signals.any()):
            return math.inf
        ratio = errors.sum() / signals.sum()
        # The standard error of a ratio of sums. A single sample is taken to be off by a quarter.
        spread = np.std(errors - ratio * signals, ddof=1) if count > 1 else errors[0] / 4
        worst = max(worst, ratio + standard_errors * spread * math.sqrt(count) / signals.sum())
    return math.sqrt(worst)


def _agreement(
    expected: Sequence[Sequence[Array]], found: Sequence[Sequence[Array]], *, ranged: bool
) -> float | None:
    """Of the first output that has one shape (rows, classes), and that narrowing has changed.

    In a `ranged` model the rows may differ between samples, as their batches do.
    """
    for index, first in enumerate(expected[0]):
        pairs = [(a[index], b[index]) for a, b in zip(expected, found, strict=True)]
        if not (is_float(first) and first.ndim == 2 and first.shape[0] and first.shape[1] >= 2):
            continue
        has_one_shape = all(
            np.shape(a) == np.shape(b) == (len(a) if ranged else len(first), first.shape[1])
            for a, b in pairs
        )
        if has_one_shape and not all(np.array_equal(*pair) for pair in pairs):
            return float(np.concatenate([a.argmax(1) == b.argmax(1) for a, b in pairs]).mean())
    return None


def accuracy_of(
    expected: Sequence[Sequence[Array]],
    found: Sequence[Sequence[Array]],
    *,
    generated: bool = False,
    ranged: bool = False,
) -> Accuracy:
    """Each has a list of outputs for each sample. `expected` are the source model's."""
    squares = [squares_of(*pair) for pair in zip(expected, found, strict=True)]
    agreement = _agreement(expected, found, ranged=ranged)
    return Accuracy(error_of(squares), len(squares), agreement, generated)
