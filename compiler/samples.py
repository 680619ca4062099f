"""A model's seeded inputs, and how near its outputs must come to the expected ones."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from trimfleet.compiler.reference import MismatchError
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import Port
from trimfleet.core.units import format_shape
from trimfleet.runtime.tensors import Array

# Errors allowed, by bytes of the float type: a share of the element plus a share of the largest.
_TOLERANCES = {2: (2e-2, 1e-2), 4: (1e-3, 1e-4), 8: (1e-3, 1e-4)}
ONNX_RUNTIME, ONNX_REFERENCE = "ONNX Runtime", "onnx.reference"
_ORIGIN = "origin.json"


@dataclass(frozen=True)
class Origin:
    """Who computed a sample's outputs, and whether values passed through float16 on the way."""

    reference: str = ONNX_RUNTIME
    half: bool = False

    def save(self, folder: Path) -> None:
        (folder / _ORIGIN).write_bytes(msgspec.json.encode(self))

    @staticmethod
    def read(folder: Path) -> "Origin":
        """The usual one, for a sample that was copied without it."""
        path = folder / _ORIGIN
        return msgspec.json.decode(path.read_bytes(), type=Origin) if path.exists() else Origin()


def _samples(port: Port, random: np.random.Generator, *, positive: bool) -> Array:
    if np.dtype(port.dtype).kind in "iub":
        # Zeros and ones are in range as token ids, indices and masks alike.
        return np.asarray(random.integers(positive, 2, port.shape), port.dtype)
    values = random.uniform(0.1, 1, port.shape) if positive else random.standard_normal(port.shape)
    return np.asarray(values, port.dtype)


def sample_inputs(inputs: Sequence[Port], *, positive: bool) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {port.name: _samples(port, random, positive=positive) for port in inputs}


def given_inputs(path: Path, inputs: Sequence[Port]) -> dict[str, Array]:
    """The user's own, from an .npz file. trimfleet's client has checked it; another may not."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            feed = {port.name: arrays[port.name] for port in inputs}
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInputError(
            f"the sample inputs are not an .npz file with an array for each input: {brief(error)}"
        ) from None
    for port in inputs:
        if (array := feed[port.name]).shape != port.shape or array.dtype != port.dtype:
            raise BadInputError(
                f"the sample of input {port.name!r} is {array.dtype} {format_shape(array.shape)}, "
                f"but the model takes {port.dtype} {format_shape(port.shape)}"
            )
    return feed


def _largest_error(name: str, got: Array, want: Array, reference: str, *, reduced: bool) -> float:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise MismatchError(
            f"output {name!r} is {got.dtype} {format_shape(got.shape)}, "
            f"but {reference}'s is {want.dtype} {format_shape(want.shape)}"
        )
    finite = np.isfinite(want)
    error = float(abs(got[finite].astype(float) - want[finite]).max(initial=0))
    if want.dtype.kind == "f":
        each, overall = _TOLERANCES[2 if reduced else want.itemsize]
        floor = overall * float(abs(want[finite]).max(initial=0)) + 1e-6
        right = np.isclose(got, want, rtol=each, atol=floor, equal_nan=True)
    else:
        right = got == want
    if not right.all():
        raise MismatchError(
            f"{(~right).sum()} of {right.size} values of output {name!r} differ from "
            f"{reference}'s, by up to {error:.3g}"
        )
    return error


@dataclass(frozen=True)
class Sample:
    """A `reduced` model is held to float16's tolerance."""

    feed: dict[str, Array]
    expected: list[tuple[str, Array]]
    reduced: bool = False
    reference: str = ONNX_RUNTIME

    @staticmethod
    def read(
        folder: Path, inputs: Sequence[Port], outputs: Sequence[Port], *, reduced: bool = False
    ) -> "Sample":
        def named(file: str, ports: Sequence[Port]) -> list[tuple[str, Array]]:
            with np.load(folder / file) as arrays:
                return list(zip((port.name for port in ports), arrays.values(), strict=True))

        feed, origin = dict(named("inputs.npz", inputs)), Origin.read(folder)
        return Sample(feed, named("outputs.npz", outputs), reduced or origin.half, origin.reference)

    def check(self, outputs: Sequence[Array]) -> float:
        """The largest absolute error, if it is within the tolerance."""
        pairs = zip(self.expected, outputs, strict=True)
        return max(
            _largest_error(name, got, want, self.reference, reduced=self.reduced)
            for (name, want), got in pairs
        )
