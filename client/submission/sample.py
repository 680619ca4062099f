"""The user's own inputs for the check."""

import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.inputs import Input, Shape
from trimfleet.core.manifest import STRING
from trimfleet.core.text.units import counted

Arrays = dict[str, NDArray[Any]]
_HOW = "Save an array of numbers for each input, by name: numpy.savez(FILE, NAME=array, ...)"


def read(given: str | os.PathLike[str] | Mapping[str, Any]) -> Arrays:
    """A .npy file's array is named as the first of a positional `numpy.savez` would be."""
    if isinstance(given, Mapping):
        try:
            return {name: np.asarray(value) for name, value in given.items()}
        except (ValueError, TypeError, RuntimeError) as error:
            raise BadInputError(f"the sample inputs are not arrays: {brief(error)}") from None
    if not isinstance(given, str | os.PathLike):
        raise BadInputError(
            f"inputs takes a path, or arrays by input name, and not a {type(given).__name__}"
        )
    try:
        with Path(given).open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise BadInputError(f"cannot read {given}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        arrays = {}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise BadInputError(
            f"{given} is not an .npz or .npy file of plain arrays, or it was cut off. Pickled "
            f"objects are never loaded. {_HOW}"
        )
    return arrays


def is_positional(arrays: Arrays) -> bool:
    return bool(arrays) and arrays.keys() == {f"arr_{n}" for n in range(len(arrays))}


def _cast(array: NDArray[Any], to: Input) -> NDArray[Any]:
    if to.dtype == STRING:
        if all(isinstance(item, str) for item in array.flat):
            return array.astype(str)
        raise BadInputError(f"the sample of {to.name!r} is {array.dtype}, but the model takes str")
    if array.dtype.kind in "biuf" and np.dtype(to.dtype).kind in "biuf":
        with warnings.catch_warnings(action="ignore"):  # Of overflows, which are caught below.
            cast = array.astype(to.dtype, order="C")
            exact = np.array_equal(cast, array, equal_nan=True)
            if exact and np.array_equal(cast.astype(array.dtype), array, equal_nan=True):
                return cast
        narrowed = (array.dtype.name, to.dtype) == ("float64", "float32")
        if narrowed and np.array_equal(np.isfinite(cast), np.isfinite(array)):
            return cast
    raise BadInputError(
        f"the sample of {to.name!r} is {array.dtype}, and its values do not fit the {to.dtype} "
        f"that the model takes. If they may change, convert it with .astype('{to.dtype}')."
    )


def matched(arrays: Arrays, inputs: Sequence[Input]) -> Arrays:
    """In the model's order and types. Unnamed arrays are taken in that order."""
    names = [each.name for each in inputs]
    if is_positional(arrays) and arrays.keys() != set(names):
        if len(arrays) != len(names):
            raise BadInputError(
                f"the sample has {counted(len(arrays), 'unnamed array')}, but the "
                f"inputs are {names}. {_HOW}"
            )
        arrays = {name: arrays[f"arr_{n}"] for n, name in enumerate(names)}
    lacks = [name for name in names if name not in arrays]
    extra = [name for name in arrays if name not in names]
    if lacks or extra:
        faults = [f"lacks {lacks}"] if lacks else []
        if extra:
            faults.append(f"has {extra} too many")
        raise BadInputError(f"the sample {' and '.join(faults)}: the inputs are {names}. {_HOW}")
    return {each.name: _cast(arrays[each.name], each) for each in inputs}


def resized(array: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Cut or repeated along each axis, so that values such as token ids stay in range."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array


def packed(arrays: Arrays) -> bytes:
    """An .npz file that depends only on the arrays, so that equal submissions are equal."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, np.asarray(array, order="C"), allow_pickle=False)
    return file.getvalue()
