"""From a float model and the user's samples to the model that is compiled, and to its error."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import onnx

from trimfleet.compiler.check import checking, runtimes
from trimfleet.compiler.check.samples import Sample, numeric, save_sample
from trimfleet.compiler.precision import accuracy, choosing, layers, quantising
from trimfleet.compiler.precision.accuracy import Feed
from trimfleet.compiler.precision.running import blaming_the_sample
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Port
from trimfleet.core.precision import Accuracy, Narrowing, Offer, Precision
from trimfleet.core.ranges import Range

_ENTRY, _INDEX = "held-out-", "held-out.json"


@dataclass(frozen=True)
class _HeldOut:
    """The index of the held-out samples in a lowered folder."""

    count: int
    generated: bool
    ranged: bool = False


@dataclass(frozen=True)
class FloatModel:
    """A float model with the user's samples, from which narrowed ones are made.

    `model` has fixed shapes but for its `ranges`, and `path` is the user's file.

    `sample` and `calibration` are the user's files of inputs. Without the second, the error is
    measured on the check's one sample.
    """

    model: onnx.ModelProto
    path: Path
    inputs: Sequence[Port]
    sample: Path | None
    calibration: Path | None
    scratch: Path
    ranges: Sequence[Range] = ()

    @functools.cached_property
    def _reference(self) -> runtimes.Reference:
        return runtimes.Reference(self.model, self.path.parent)

    @functools.cached_property
    def _samples(self) -> tuple[list[Feed], list[Feed]]:
        if self.calibration:
            return accuracy.split(self.calibration, self.inputs, self.ranges)
        return [], [checking.first_sample(self._reference, self.inputs, self.sample)[0]]

    def _prepared(self) -> onnx.ModelProto:
        return layers.prepared(self.model, self.path.parent, self.scratch, self._samples[1][0])

    def offers(
        self, precision: Precision, max_error: float, *, has_bfloat16: bool
    ) -> tuple[Offer, ...]:
        if precision is Precision.BFLOAT16 and not has_bfloat16:
            raise BadInputError(
                "this CPU has no bfloat16 arithmetic (avx512_bf16), or its agent's `isa` or "
                "`extensions` leaves that out. Use --precision auto or int8, or another device."
            )
        return choosing.offers_of(
            self._prepared(),
            *(precision, max_error, *self._samples),
            has_bfloat16=has_bfloat16,
            blobs=self.path.parent,
            scratch=self.scratch,
        )

    def narrowed(self, narrowing: Narrowing, folder: Path) -> onnx.ModelProto:
        """With its int8 layers quantised. The held-out samples go into the lowered `folder`."""
        (calibrating, held_out), blobs = self._samples, self.path.parent
        for number, feed in enumerate(held_out):
            with blaming_the_sample():
                outputs = self._reference.run(feed, may_fall_back=False)
            save_sample(folder, number, feed, numeric(outputs), _ENTRY)
        generated = not (self.calibration or self.sample)
        index = _HeldOut(len(held_out), generated, ranged=bool(self.ranges))
        (folder / _INDEX).write_bytes(msgspec.json.encode(index))
        model = self._prepared()
        if unknown := {*narrowing.int8, *narrowing.bfloat16}.difference(layers.layers_of(model)):
            raise BadInputError(
                f"the model has no float layer {min(unknown)!r} to narrow. If the agents' versions "
                "of ONNX Runtime differ, make them equal, and submit the model again."
            )
        if not narrowing.int8:
            return model
        ranges = quantising.ranges_of(model, calibrating, blobs, self.scratch)
        return quantising.quantised(model, narrowing.int8, ranges, blobs)


def measured_accuracy(
    folder: Path, inputs: Sequence[Port], outputs: Sequence[Port], run: runtimes.Run
) -> Accuracy | None:
    """Of a model that was lowered into `folder`. None unless it was narrowed."""
    if not (folder / _INDEX).exists():
        return None
    index = msgspec.json.decode((folder / _INDEX).read_bytes(), type=_HeldOut)
    samples = [
        Sample.read(folder, inputs, outputs, number=n, entry=_ENTRY) for n in range(index.count)
    ]
    expected = [[array for _, array in sample.expected] for sample in samples]
    found = [numeric(run(sample.feed)) for sample in samples]
    return accuracy.accuracy_of(expected, found, generated=index.generated, ranged=index.ranged)
