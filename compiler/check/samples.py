"""A model's sample inputs, and how near its outputs must come to the expected ones."""

import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trimfleet.compiler.check.layers import Layers
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import ELEMENT_TYPES, STRING, Port
from trimfleet.core.precision import Precision
from trimfleet.core.text.units import format_shape
from trimfleet.core.tolerance import tolerance
from trimfleet.runtime.tensors import Array

ONNX_RUNTIME, ONNX_REFERENCE = "ONNX Runtime", "onnx.reference"
_ORIGIN, _LAYERS = "origin.json", "layers.npz"
# An input of so few numbers is a setting, such as a size. A larger one is the user's data.
_FEW = 8
_OVERFLOW = "; float16 may have overflowed, which --precision bfloat16 or tf32 would avoid"


@dataclass(frozen=True)
class Sized:
    """A sample of a model with ranges.

    The sample of this `number` has these sizes. One with a `weight` is timed.
    """

    number: int
    sizes: dict[str, int]
    weight: float | None = None


@dataclass(frozen=True)
class Origin:
    """Who computed the samples' outputs, and whether values passed through float16 on the way.

    `variations` describes each sample after the first. A quantised or bfloat16 model has `noise`:
    for each sample and output, the RMS difference that is allowed. None allows any. With ranges,
    `sizes` has the first sample and those at other sizes.

    A GPU's products have a `precision`. If that is narrow, `rounding` is like `noise`, for the
    difference that the type explains. `overflow` names a value that float16 cannot hold on the
    first sample, and `given` says that this sample is the user's.
    """

    reference: str = ONNX_RUNTIME
    half: bool = False
    variations: tuple[str, ...] = ()
    noise: tuple[tuple[float | None, ...], ...] = ()
    sizes: tuple[Sized, ...] = ()
    precision: Precision = Precision.FLOAT32
    rounding: tuple[tuple[float | None, ...], ...] = ()
    overflow: str = ""
    given: bool = False

    def save(self, folder: Path, entry: str = "") -> None:
        (folder / f"{entry}{_ORIGIN}").write_bytes(msgspec.json.encode(self))

    @staticmethod
    def read(folder: Path, entry: str = "") -> "Origin":
        """The usual one, for a sample that was copied without it."""
        path = folder / f"{entry}{_ORIGIN}"
        return msgspec.json.decode(path.read_bytes(), type=Origin) if path.exists() else Origin()


def is_numeric(output: object) -> bool:
    return isinstance(output, np.ndarray) and str(output.dtype) in ELEMENT_TYPES


def numeric(outputs: Sequence[Array]) -> list[Array]:
    """With an empty array for each that is no numeric tensor."""
    return [x if is_numeric(x) else np.zeros(0) for x in outputs]


def _samples(port: Port, random: np.random.Generator, *, positive: bool) -> Array:
    if port.dtype == STRING:  # Digits suit a model that takes its text for numbers, too.
        return np.asarray(random.integers(positive, 2, port.shape)).astype(str)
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
        array = feed[port.name]
        dtype = STRING if array.dtype.kind == "U" else str(array.dtype)
        if array.shape != port.shape or dtype != port.dtype:
            raise BadInputError(
                f"the sample of input {port.name!r} is {array.dtype} {format_shape(array.shape)}, "
                f"but the model takes {port.dtype} {format_shape(port.shape)}"
            )
    return feed


def _files(folder: Path, number: int, entry: str) -> tuple[Path, Path]:
    """A region's begin with the name of its `entry`."""
    suffix = f"-{number}.npz" if number else ".npz"
    return folder / f"{entry}inputs{suffix}", folder / f"{entry}outputs{suffix}"


def small_inputs(folder: Path, inputs: Sequence[Port]) -> dict[str, Any]:
    """The first sample's values of the inputs that have only a few numbers, as lists."""
    with np.load(_files(folder, 0, "")[0]) as arrays:
        named = zip(inputs, arrays.values(), strict=True)
        few = {port.name: x for port, x in named if x.size <= _FEW and port.dtype != STRING}
    return {name: x.tolist() for name, x in few.items() if np.isfinite(x).all()}


def save_sample(
    folder: Path, number: int, feed: dict[str, Array], outputs: Sequence[Array], entry: str = ""
) -> None:
    for path, arrays in zip(_files(folder, number, entry), (feed.values(), outputs), strict=True):
        np.savez(path, *arrays)


def save_layers(folder: Path, layers: Layers, entry: str = "") -> None:
    names = np.array([(name, label) for name, (label, _) in layers.items()], str)
    np.savez(folder / f"{entry}{_LAYERS}", names, *(values for _, values in layers.values()))


def read_layers(folder: Path, entry: str = "") -> Layers:
    if not (path := folder / f"{entry}{_LAYERS}").exists():
        return {}
    with np.load(path) as file:
        names, *arrays = file.values()
    return {name: (label, x) for (name, label), x in zip(names.tolist(), arrays, strict=True)}


def spread_of(a: Array, b: Array) -> float:
    """The largest difference. It is infinite if shapes, integers or special values differ."""
    if a.shape != b.shape:
        return math.inf
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if a.dtype.kind != "f":
        return math.inf if differs.any() else 0.0
    return float(
        np.nan_to_num(abs(a[differs] - b[differs]), nan=np.inf, posinf=np.inf).max(initial=0)
    )


def distance(got: Array, want: Array) -> float:
    """The RMS difference. Between integers that are no quantised values, any difference is 1."""
    if got.shape != want.shape:
        return math.inf
    differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
    if want.dtype.kind == "b" or (want.dtype.kind != "f" and want.itemsize > 2):
        return math.sqrt(differs.sum() / max(1, want.size))
    sizes = abs(got[differs].astype(float) - want[differs])
    errors = np.nan_to_num(sizes, nan=np.inf, posinf=np.inf)
    return math.sqrt(np.square(errors).sum() / max(1, want.size))


def _largest_error(got: Array, want: Array) -> float:
    finite = np.isfinite(want)
    return float(abs(got[finite].astype(float) - want[finite]).max(initial=0))


@dataclass(frozen=True)
class Sample:
    """Inputs, and the reference's outputs. The other fields are as in `Origin`."""

    feed: dict[str, Array]
    expected: list[tuple[str, Array]]
    half: bool = False
    reference: str = ONNX_RUNTIME
    noise: tuple[float | None, ...] = ()
    precision: Precision = Precision.FLOAT32
    rounding: tuple[float | None, ...] = ()

    @staticmethod
    def read(
        folder: Path,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        *,
        number: int = 0,
        entry: str = "",
    ) -> "Sample":
        def named(file: Path, ports: Sequence[Port]) -> list[tuple[str, Array]]:
            with np.load(file) as arrays:
                return list(zip((port.name for port in ports), arrays.values(), strict=True))

        (feed, expected), origin = _files(folder, number, entry), Origin.read(folder, entry)
        noise = origin.noise[number] if number < len(origin.noise) else ()
        rounding = origin.rounding[number] if origin.rounding else ()
        return Sample(
            dict(named(feed, inputs)),
            named(expected, outputs),
            origin.half,
            origin.reference,
            noise,
            origin.precision,
            rounding,
        )

    def check(
        self,
        outputs: Sequence[Array],
        exact: Sequence[Array] | None = None,
        allowances: Sequence[float] | None = None,
    ) -> float:
        """The largest absolute error, if it is within the tolerance.

        A value may instead be near its `exact` one, give or take its output's allowance.
        """
        errors = [0.0]
        for index, ((name, want), got) in enumerate(zip(self.expected, outputs, strict=True)):
            allowance = allowances[index] if allowances else 0.0
            if self._rounding_explains(index, got, want):
                errors.append(0.0 if self.rounding[index] is None else _largest_error(got, want))
            elif self.is_noisy(name):
                errors.append(self._noisy_error(name, got, want, self.noise[index]))
            elif allowance < math.inf:
                other = exact[index] if exact else None
                errors.append(self._error(name, got, want, other, allowance))
        return max(errors)

    def accepts(self, outputs: Sequence[Array], exact: Sequence[Array] | None) -> bool:
        try:
            self.check(outputs, exact)
        except MismatchError:
            return False
        return True

    def is_noisy(self, output: str) -> bool:
        outputs = zip(self.expected, self.noise, strict=False)
        return any(name == output and noise != 0 for (name, _), noise in outputs)

    def _rounding_explains(self, index: int, got: Array, want: Array) -> bool:
        if not self.rounding or (got.shape, got.dtype) != (want.shape, want.dtype):
            return False
        allowed = self.rounding[index]
        return allowed is None or distance(got, want) <= allowed

    def _close(self, got: Array, want: Array, allowance: float = 0.0) -> Array:
        if want.dtype.kind != "f":
            return np.asarray(got == want)
        largest = float(abs(want[np.isfinite(want)]).max(initial=0))
        each, floor = tolerance(2 if self.half else want.itemsize, largest, self.precision)
        return np.isclose(got, want, rtol=each, atol=floor + allowance, equal_nan=True)

    def _noisy_error(self, name: str, got: Array, want: Array, noise: float | None) -> float:
        if noise is None or noise == math.inf:  # JSON has no infinity.
            return 0.0
        found = distance(got, want)
        if found <= noise and got.dtype == want.dtype:
            return _largest_error(got, want)
        try:
            return self._error(name, got, want, None, 0.0)
        except MismatchError as error:
            said = (
                f"{error}. The RMS difference is {found:.3g}, and the model's own rounding "
                f"explains only {noise:.3g}"
            )
            raise MismatchError(said, name) from None

    def _error(
        self, name: str, got: Array, want: Array, exact: Array | None, allowance: float
    ) -> float:
        if exact is not None:
            with np.errstate(over="ignore"):
                exact = exact.astype(want.dtype)
            if got.shape == exact.shape != want.shape:
                want = exact
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise MismatchError(
                f"output {name!r} is {got.dtype} {format_shape(got.shape)}, "
                f"but {self.reference}'s is {want.dtype} {format_shape(want.shape)}",
                name,
            )
        right = self._close(got, want)
        if exact is not None and exact.shape == want.shape:
            near_exact = self._close(got, exact, allowance)
            right, want = right | near_exact, np.where(near_exact, exact, want)
        error = _largest_error(got, want)
        if not right.all():
            may_overflow = self.precision is Precision.FLOAT16 and not math.isfinite(error)
            raise MismatchError(
                f"{(~right).sum()} of {right.size} values of output {name!r} differ from "
                f"{self.reference}'s, by up to {error:.3g}{_OVERFLOW if may_overflow else ''}",
                name,
            )
        return error
