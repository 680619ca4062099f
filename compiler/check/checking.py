"""The check of a whole model: its samples, with what the user's file gives for them.

That file runs as it is written, in ONNX Runtime with the optimiser off, or in `onnx.reference`
where ONNX Runtime lacks the opset or a kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trimfleet.compiler.check import noise
from trimfleet.compiler.check.exact_integers import with_float_products
from trimfleet.compiler.check.float64 import Float64Model, Rounding
from trimfleet.compiler.check.layers import Layers
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.check.runtimes import Reference, Run
from trimfleet.compiler.check.samples import (
    Origin,
    Sample,
    Sized,
    given_inputs,
    is_numeric,
    numeric,
    read_layers,
    sample_inputs,
    save_layers,
    save_sample,
    spread_of,
)
from trimfleet.compiler.check.sizes import SUM_ADVICE, SizeSamples
from trimfleet.compiler.check.structured import table_sizes, variations
from trimfleet.compiler.check.tensor_cores import twin_of
from trimfleet.compiler.graph.exposing import label_of
from trimfleet.compiler.graph.source import uses_float16
from trimfleet.compiler.graph.support import inlined
from trimfleet.compiler.live.inputs import Live, Values
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import NO_TENSOR, STRING, Port
from trimfleet.core.precision import Precision
from trimfleet.core.ranges import Usual, format_sizes
from trimfleet.runtime.tensors import Array

_CHANGED = "reference.onnx"
# How far a correct kernel's rounding may move a value, by the narrowest type that is involved.
_ROUNDING = {
    Precision.FLOAT32: 2.0**-18,
    Precision.TF32: 2.0**-10,
    Precision.FLOAT16: 2.0**-10,
    Precision.BFLOAT16: 2.0**-7,
}
_SEEDS, _SPREADS = (0, 1), 4
# An output's noise is estimated from about so many values, in up to so many runs.
_NOISE_VALUES, _MOST_NOISE_RUNS = 1000, 8


class UnloadableError(BadInputError):
    """No reference can run the model."""


def port_of(name: str, value: Any) -> Port:
    if not isinstance(value, np.ndarray):
        return Port(name, (), NO_TENSOR)
    return Port(name, value.shape, STRING if value.dtype.kind in "OU" else str(value.dtype))


def share_of_nans(outputs: Sequence[Array]) -> float:
    nans = sum(int(np.isnan(each).sum()) for each in filter(is_numeric, outputs))
    return nans / max(1, sum(each.size if is_numeric(each) else 1 for each in outputs))


def first_sample(
    reference: Reference, inputs: Sequence[Port], given: Path | None, live: Live | None = None
) -> tuple[dict[str, Array], Sequence[Array]]:
    problem, samples = "", []
    which = "the given inputs" if given else "generated inputs"
    advice = "" if given else " Give real ones with --inputs FILE.npz."
    if live and not given:
        which += f" at {format_sizes(live.sizes(live.values_of(inputs)))}"
        advice = f" {SUM_ADVICE} Otherwise, give real inputs with --inputs FILE.npz."
    # A model that divides by an input, or takes its logarithm, needs positive values.
    for positive in (False,) if given else (False, True):
        feed = given_inputs(given, inputs) if given else sample_inputs(inputs, positive=positive)
        try:
            outputs = reference.run(feed, may_fall_back=True)
        except MemoryError:
            raise
        except Exception as error:
            if not reference.is_loaded:
                raise UnloadableError(
                    f"ONNX Runtime cannot load the model, so no result could be checked: "
                    f"{brief(error)}"
                ) from None
            problem = brief(error)
            continue
        samples.append((share_of_nans(outputs), feed, outputs))
        if samples[-1][0] == 0:
            break
    if not samples:
        raise BadInputError(f"ONNX Runtime cannot run the model on {which}: {problem}.{advice}")
    nans, feed, outputs = min(samples, key=lambda sample: sample[0])
    if nans == 1:
        raise BadInputError(
            f"the model gives nothing but NaN on {which}, so no result could be checked.{advice}"
        )
    return feed, outputs


def reference_file(path: Path, folder: Path) -> Path:
    return folder / _CHANGED if (folder / _CHANGED).exists() else path


def varied_runs(
    reference: Reference, feed: dict[str, Array], model: onnx.ModelProto, *, given: bool
) -> Iterator[tuple[str, dict[str, Array], Sequence[Array]]]:
    """Each variation that the model takes: its description, its inputs and its outputs."""
    for description, varied in variations(feed, table_sizes(model.graph), given=given):
        try:
            outputs = reference.run(varied, may_fall_back=False)
        except Exception:  # The model does not take such inputs.
            continue
        yield description, varied, outputs


def record_samples(
    path: Path,
    model: onnx.ModelProto,
    inputs: Sequence[Port],
    folder: Path,
    given: Path | None = None,
    *,
    changed: bool = False,
    varied: bool = True,
    live: Live | None = None,
    usual: Sequence[Usual] = (),
) -> tuple[Port, ...]:
    """Saves the `given` or seeded inputs, and if `varied` their variations, with the reference's
    outputs. An output that is no numeric tensor is saved as an empty one. A `live` model also gets
    samples throughout its ranges.

    Returns the outputs' description. A `changed` model is the reference in its file's place.
    """
    if changed:
        (folder / _CHANGED).write_bytes(model.SerializeToString())
    reference = Reference(reference_file(path, folder), path.parent)
    names = [output.name for output in model.graph.output]
    feed, outputs = first_sample(reference, inputs, given, live)
    save_sample(folder, 0, feed, numeric(outputs))
    described: list[str] = []
    if varied and all(map(is_numeric, outputs)):
        for description, other, found in varied_runs(reference, feed, model, given=bool(given)):
            if share_of_nans(found) < 1:
                described.append(description)
                save_sample(folder, len(described), other, found)
    Origin(reference.name, uses_float16(model), tuple(described), given=bool(given)).save(folder)
    if live:
        samples = SizeSamples(reference, feed, live, folder)
        samples.add_whole_ranges(usual)
        samples.save()
    return tuple(map(port_of, names, outputs))


class Check:
    """Holds a model to the samples in `folder`. `path` is the user's file.

    A region has the name of its `entry`, and `nodes`, which gives it as a model of its own.
    """

    def __init__(
        self,
        path: Path,
        folder: Path,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        *,
        entry: str = "",
        nodes: Callable[[], onnx.ModelProto] | None = None,
    ) -> None:
        self._path, self._folder, self._nodes, self._entry = path, folder, nodes, entry
        self._read = functools.partial(Sample.read, folder, inputs, outputs, entry=entry)
        self._origin = Origin.read(folder, entry)
        self.first = self._read()

    @property
    def sizes(self) -> tuple[Sized, ...]:
        return self._origin.sizes

    def sample(self, number: int) -> Sample:
        return self._read(number=number) if number else self.first

    @functools.cached_property
    def timed(self) -> list[tuple[Sized, dict[str, Array]]]:
        """The inputs that the model is timed with."""
        timed = [each for each in self.sizes if each.weight is not None] or [Sized(0, {}, 1.0)]
        return [(each, self.sample(each.number).feed) for each in timed]

    @property
    def usual(self) -> list[tuple[dict[str, Array], float]]:
        """Those of them that count in the mean, with their weights."""
        return [(feed, each.weight) for each, feed in self.timed if each.weight]

    def model(self) -> onnx.ModelProto:
        """The one whose outputs are expected."""
        if self._nodes:
            return self._nodes()
        return onnx.load_model_from_string(reference_file(self._path, self._folder).read_bytes())

    def add_sizes(self, live: Live, sizes: Sequence[Values], bfloat16: Collection[str]) -> None:
        """Samples at or near these, as far as the source takes them."""
        model = self.model()
        reference = Reference(model, self._path.parent)
        samples = SizeSamples(reference, self.first.feed, live, self._folder, self._entry)
        for values in sizes:
            samples.add_near(values)
        samples.save()
        self._origin = Origin.read(self._folder, self._entry)
        del reference, samples
        if self._origin.noise:
            self.record_narrow(model, bfloat16)

    def _quantised_values(self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> Layers:
        """For the first sample."""
        labels = {name: label_of(node, name) for node in nodes for name in node.output}
        (probe := onnx.ModelProto()).CopyFrom(model)
        del probe.graph.output[:]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in labels)
        values = Reference(probe, self._path.parent).run(self.first.feed, may_fall_back=True)
        named = zip(labels.items(), values, strict=True)
        return {name: (label, x) for (name, label), x in named if x.dtype.kind in "iu"}

    def record_narrow(self, model: onnx.ModelProto, bfloat16: Collection[str] = ()) -> None:
        """Records what a quantised model is judged by, or one with `bfloat16` layers, for the
        samples that lack it.
        """
        model = with_float_products(inlined(model), ["DynamicQuantizeMatMul"])  # It rounds inside.
        rounded = [name for node in model.graph.node for name in node.output if name in bfloat16]
        nodes = noise.rounding_nodes(model)
        if not (nodes or rounded):
            return
        try:
            layers = self._quantised_values(model, nodes) if nodes else {}
            moved = {name: values for name, (_, values) in layers.items()}
            twin = Reference(noise.noisy_twin(model, moved, rounded), self._path.parent)
            allowed = list(self._origin.noise)
            for sample in map(self.sample, range(len(allowed), 1 + len(self._origin.variations))):
                fewest = min(want.size for _, want in sample.expected) or 1
                count = min(_MOST_NOISE_RUNS, -(-_NOISE_VALUES // fewest)) if moved else 1
                runs = [numeric(twin.run(sample.feed, may_fall_back=True)) for _ in range(count)]
                outputs = zip(zip(*runs, strict=True), sample.expected, strict=True)
                allowed.append(
                    tuple(
                        noise.allowed(x, want, has_bfloat16=bool(rounded))
                        for x, (_, want) in outputs
                    )
                )
        except MemoryError:
            raise
        except Exception:  # As with 4-bit values, which it cannot give. The strict check stays.
            return
        self._origin = dataclasses.replace(self._origin, noise=tuple(allowed))
        self._origin.save(self._folder, self._entry)
        save_layers(self._folder, layers, self._entry)
        self.first = self._read()

    def _rounded_runs(
        self, model: onnx.ModelProto, precision: Precision
    ) -> Iterator[tuple[tuple[float | None, ...], str]]:
        """For each sample: the difference that each output is allowed, and what overflowed."""
        if (twin := twin_of(inlined(model), precision)) is None:
            return
        reference = Reference(twin.model, self._path.parent)
        for sample in map(self.sample, range(1 + len(self._origin.variations))):
            outputs, overflow = twin.split(reference.run(sample.feed, may_fall_back=False))
            pairs = zip(numeric(outputs), sample.expected, strict=True)
            allowed = (noise.allowed([x], want, has_bfloat16=True) for x, (_, want) in pairs)
            yield tuple(None if overflow else each for each in allowed), overflow

    def record_rounding(self, model: onnx.ModelProto, precision: Precision) -> None:
        """Records what a model is judged by whose products run on tensor cores, in this type."""
        try:
            runs = list(self._rounded_runs(model, precision))
        except MemoryError:
            raise
        except Exception:  # ONNX Runtime cannot run the twin. The type's tolerance still holds.
            runs = []
        self._origin = dataclasses.replace(
            self._origin,
            precision=precision,
            rounding=tuple(allowed for allowed, _ in runs),
            overflow=runs[0][1] if runs else "",
        )
        self._origin.save(self._folder, self._entry)
        self.first = self._read()

    def within_tolerance(self, outputs: Sequence[Array]) -> bool:
        """Whether the first sample's outputs pass with no allowance for the twin's rounding."""
        try:
            self._judged(dataclasses.replace(self.first, rounding=()), outputs, varied=False)
        except MismatchError:
            return False
        return True

    def layers(self) -> Layers:
        return read_layers(self._folder, self._entry)

    def first_sample(self, run: Run) -> float:
        """The largest absolute error, if it is within the tolerance."""
        return self._judged(self.first, run(self.first.feed), varied=False)

    def _samples(self, run: Run, numbers: Iterable[int]) -> float:
        error = self.first_sample(run)
        for number in filter(None, numbers):
            sample = self.sample(number)
            try:
                self._judged(sample, run(sample.feed), varied=True)
            except MismatchError as mismatch:
                said = f"{mismatch}, on inputs with {self._origin.variations[number - 1]}"
                raise MismatchError(said, mismatch.output) from None
        return error

    def every_sample(self, run: Run) -> float:
        """As `first_sample`, once the variations and the other sizes are right too."""
        return self._samples(run, range(1 + len(self._origin.variations)))

    def every_size(self, run: Run) -> float:
        return self._samples(run, (each.number for each in self.sizes))

    def every_variation(self, run: Run) -> float:
        """Those that have the first sample's sizes."""
        others = {each.number for each in self.sizes}
        return self._samples(run, sorted({*range(1 + len(self._origin.variations))} - others))

    @functools.cached_property
    def _float64(self) -> Float64Model:
        return Float64Model(self.model(), self._path.parent)

    def _judged(self, sample: Sample, outputs: Sequence[Array], *, varied: bool) -> float:
        """Where the outputs differ from the reference's, float64 decides.

        A variation may also be one on which no two correct runs agree: it leads to NaN, to ties,
        or to the normalising of a constant. So it is allowed what rounding alone would change.
        """
        try:
            return sample.check(outputs)
        except MismatchError as error:
            if sample.is_noisy(error.output):  # Its roundings would go otherwise in float64 too.
                raise
            mismatch = error
        try:
            exact = self._float64.run(sample.feed)
            if varied and self._float64.undefined:
                return 0.0
            if varied and not sample.accepts(outputs, exact):
                return sample.check(outputs, exact, self._allowances(sample, exact))
            return sample.check(outputs, exact)
        except (MismatchError, MemoryError):
            raise
        except Exception:  # There is no second opinion on this model.
            raise mismatch from None

    def _allowances(self, sample: Sample, exact: Sequence[Array]) -> list[float]:
        size = max(_ROUNDING[sample.precision], _ROUNDING[Precision.FLOAT16] if sample.half else 0)
        roundings = (Rounding(sign * size, seed) for seed in _SEEDS for sign in (1, -1))
        runs = (self._float64.run(sample.feed, rounding) for rounding in roundings)
        spreads = [list(map(spread_of, exact, run)) for run in runs]
        return [_SPREADS * max(each) for each in zip(*spreads, strict=True)]
