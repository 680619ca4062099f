"""The user's samples for calibration, and for measuring a narrowed model's error."""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimfleet.client.sizes.settling import Settled
from trimfleet.client.submission import sample
from trimfleet.client.submission.entry import Calibration
from trimfleet.client.submission.sample import Arrays
from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import Input, Shape
from trimfleet.core.model import numbered_key
from trimfleet.core.ranges import sizes_of
from trimfleet.core.text.units import counted, format_shape
from trimfleet.core.text.user_text import listed

LEAST_SAMPLES = 4
_HOW = "Give an array for each input, with one more leading axis: a sample each."


@dataclass(frozen=True)
class Apart:
    """Samples that were given one by one, under their names for errors. Their sizes may differ."""

    samples: dict[str, Arrays]


Data = Arrays | Apart
"""`Arrays` hold all the samples of each input, stacked."""


def _files_in(folder: Path) -> list[Path]:
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise BadInputError(f"cannot read {folder}: {error.strerror}") from None
    if files := [path for path in visible if path.suffix.lower() in (".npz", ".npy")]:
        return files
    raise BadInputError(
        f"{folder} has no .npz or .npy file. Save each sample there as you would for --inputs, "
        "after the model's own preprocessing."
    )


def _matched(given: Any, inputs: Sequence[Input], origin: str) -> Arrays:
    if isinstance(given, np.ndarray):
        given = {"arr_0": given}
    try:
        return sample.matched(sample.read(given), inputs)
    except BadInputError as error:
        raise BadInputError(f"in {origin}: {error}") from None


def _gathered(samples: Mapping[str, Any], inputs: Sequence[Input]) -> Apart:
    """`samples` are what `--inputs` takes, by their names for errors."""
    found = {origin: _matched(given, inputs, origin) for origin, given in samples.items()}
    if not found:
        raise BadInputError(f"the calibration data is empty. Give {LEAST_SAMPLES} samples or more.")
    return Apart(found)


def _shapes(arrays: Arrays) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}


def _stacked(samples: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([arrays[name] for arrays in samples]) for name in samples[0]}


def _require_alike(samples: Mapping[str, Arrays]) -> None:
    first_origin, first = next(iter(samples.items()))
    for origin, arrays in samples.items():
        for name, array in arrays.items():
            if array.shape != first[name].shape:
                raise BadInputError(
                    f"{name!r} is {format_shape(array.shape)} in {origin}, but "
                    f"{format_shape(first[name].shape)} in {first_origin}. Pad or cut every "
                    "sample to the shapes that the model is tuned for, or tune it for a range of "
                    "sizes, as in --dim length=1..256."
                )


def read(given: Calibration, inputs: Sequence[Input]) -> Data:
    """In the model's order and types."""
    if not inputs:
        raise BadInputError("the model has no inputs, so there is nothing to calibrate with")
    if isinstance(given, str | os.PathLike) and os.path.isdir(given):
        files = _files_in(Path(given))
        return _gathered({f"the calibration file {path}": path for path in files}, inputs)
    if isinstance(given, str | os.PathLike | Mapping | np.ndarray):
        return _matched(given, inputs, "the calibration data")
    if not isinstance(given, Iterable):
        raise BadInputError(
            "calibration takes a path, arrays by input name, or a list of samples, and not a "
            f"{type(given).__name__}"
        )
    return _gathered({f"calibration sample {n}": each for n, each in enumerate(given)}, inputs)


def shapes_of(
    data: Data, inputs: Sequence[Input], examples: Mapping[str, Shape]
) -> dict[str, Shape]:
    """The shape of the first sample, for each input.

    Samples that are stacked along the batch axis do not tell its size, so that is the size in
    `examples`, or 1.
    """
    if isinstance(data, Apart):
        first, count = next(iter(data.samples.values())), len(data.samples)
        stacked = {name: (count, *array.shape) for name, array in first.items()}
    else:
        stacked = _shapes(data)
    shapes = {}
    for each in inputs:
        shape = stacked[each.name]
        if each.sizes is None or len(shape) == len(each.sizes) + 1:
            shapes[each.name] = shape[1:]
        elif shape and len(shape) == len(each.sizes):
            shapes[each.name] = (examples.get(each.name, (1,))[0], *shape[1:])
        else:
            raise _misfit(each.name, shape, each.sizes)
        if 0 in shape[:1]:
            raise BadInputError(f"the calibration data of {each.name!r} is empty. {_HOW}")
    return shapes


def _misfit(name: str, found: Shape, wanted: Sequence[int | str]) -> BadInputError:
    return BadInputError(
        f"the calibration data of {name!r} is {format_shape(found)}, but it must be "
        f"{format_shape(('N', *wanted))} for the sizes that are tuned. {_HOW}"
    )


def _by_sample(name: str, array: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Of samples that are stacked along the batch axis, those that fill no batch are dropped."""
    if array.ndim and array.shape[1:] == shape:
        return array
    if shape and array.ndim == len(shape) and array.shape[1:] == shape[1:]:
        count = len(array) // shape[0]
        return array[: count * shape[0]].reshape(count, *shape)
    raise _misfit(name, array.shape, shape)


def _require_finite(samples: Sequence[Arrays]) -> None:
    for number, arrays in enumerate(samples):
        for name, values in arrays.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise BadInputError(
                    f"calibration sample {number} (counting from 0) has a NaN or an infinity in "
                    f"{name!r}, so it has no range to calibrate with. Remove or fix that sample."
                )


def _distinct(samples: Sequence[Arrays]) -> list[Arrays]:
    """Without copies. One that was held out would only repeat what calibration saw."""
    firsts: dict[tuple[object, ...], Arrays] = {}
    for arrays in samples:
        values = b"".join(array.tobytes() for array in arrays.values())
        firsts.setdefault((hashlib.sha256(values).digest(), *_shapes(arrays).values()), arrays)
    if len(firsts) < LEAST_SAMPLES:
        raise BadInputError(
            f"of the {len(samples)} calibration samples only {len(firsts)} differ, and at least "
            f"{LEAST_SAMPLES} must. Give real inputs, and copy each if a loader reuses its buffer."
        )
    return list(firsts.values())


def _unstacked(arrays: Arrays, shapes: Mapping[str, Shape]) -> list[Arrays]:
    samples = {name: _by_sample(name, array, shapes[name]) for name, array in arrays.items()}
    counts = {len(array) for array in samples.values()}
    if len(counts) > 1:
        found = listed([f"{len(array)} of {name!r}" for name, array in samples.items()], 8)
        raise BadInputError(
            f"the calibration data has unequal numbers of samples: {found}. Give every input a "
            "value in every sample."
        )
    return [{name: x[n, ...] for name, x in samples.items()} for n in range(counts.pop())]


def _within_ranges(data: Data, settled: Settled) -> list[Arrays]:
    """Samples that are stacked along a batch axis with a range get its least size."""
    if isinstance(data, Apart):
        for origin, arrays in data.samples.items():
            settled.require_holds(_shapes(arrays), origin)
        return list(data.samples.values())
    least = settled.at(settled.least)
    shapes = {name: array.shape[1:] for name, array in data.items()}
    for name, shape in shapes.items():
        if len(shape) < len(least[name]):
            shapes[name] = (least[name][0], *shape)
    settled.require_holds(shapes, "the calibration data")
    return _unstacked(data, shapes)


def samples_of(data: Data, settled: Settled) -> list[Arrays]:
    """Each of a size that the model takes, once they are known to be fit for calibration."""
    if settled.ranges:
        samples = _within_ranges(data, settled)
    elif isinstance(data, Apart):
        _require_alike(data.samples)
        samples = _unstacked(_stacked(list(data.samples.values())), settled.shapes)
    else:
        samples = _unstacked(data, settled.shapes)
    if (count := len(samples)) < LEAST_SAMPLES:
        raise BadInputError(
            f"the calibration data has {counted(count, 'sample')}, and at least {LEAST_SAMPLES} "
            f"are needed, since some are held out to measure the error. {_HOW}"
        )
    _require_finite(samples)
    return _distinct(samples)


def nearest(samples: Sequence[Arrays], settled: Settled) -> Arrays:
    """The first of those whose sizes are nearest to the settled point, by their ratios."""

    def distance(arrays: Arrays) -> float:
        sizes = sizes_of(settled.ranges, _shapes(arrays))
        return sum(abs(math.log((sizes[n] + 1) / (size + 1))) for n, size in settled.point.items())

    return {name: array.copy() for name, array in min(samples, key=distance).items()}


def packed(samples: Sequence[Arrays]) -> bytes:
    """The file that `Source.calibration` names."""
    if all(_shapes(arrays) == _shapes(samples[0]) for arrays in samples):
        return sample.packed(_stacked(samples))
    numbered = enumerate(samples)
    return sample.packed(
        {numbered_key(n, name): x for n, arrays in numbered for name, x in arrays.items()}
    )
