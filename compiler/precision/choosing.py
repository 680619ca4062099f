"""Chooses the layers that take a narrow type, by simulating them in ONNX Runtime."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from trimfleet.compiler.check.bfloat16 import write_bfloat16
from trimfleet.compiler.graph.draft import Draft
from trimfleet.compiler.partition.graph import OnnxGraph
from trimfleet.compiler.precision.accuracy import Feed, error_of, is_float, squares_of
from trimfleet.compiler.precision.layers import layer_nodes, layers_of
from trimfleet.compiler.precision.quantising import Quantiser, Ranges, ranges_of
from trimfleet.compiler.precision.running import DraftRunner
from trimfleet.core.errors import BadInputError
from trimfleet.core.precision import Narrowing, Offer, Precision
from trimfleet.runtime.tensors import Array

# Student's t for a one-sided confidence of 99.5%, by the number of samples. One sample has a guess
# for its spread, and so no t.
_STANDARD_ERRORS = {1: 3, 2: 63.7, 3: 9.92, 4: 5.84, 5: 4.6, 6: 4.03, 8: 3.5, 16: 2.95, 32: 2.74}
# Real kernels round in other places than the simulation does.
_KERNEL_MARGIN = 1.03
# A narrowing that is over the bound after so many samples is not run on the rest.
_ENOUGH_TO_FAIL = 4
# Ranking runs the model once for each layer and sample, so a large model gets fewer samples.
_RANKING_FLOPS, _MAX_RANKING_SAMPLES = 1e12, 4


def _narrowing(precision: Precision, layers: Sequence[str]) -> Narrowing:
    names = tuple(layers)
    return Narrowing(int8=names) if precision is Precision.INT8 else Narrowing(bfloat16=names)


class _Simulation:
    """One model's narrowings, compared with the model itself."""

    def __init__(
        self,
        model: onnx.ModelProto,
        max_error: float,
        calibrating: list[Feed],
        held_out: list[Feed],
        ranges: Ranges,
        blobs: Path,
    ) -> None:
        self._model, self._max_error, self._runner = model, max_error, DraftRunner(model, blobs)
        self._quantiser = Quantiser(model, ranges, blobs, unsigned=True)
        self._calibrating, self._held_out = calibrating or held_out, held_out
        self._expected = list(map(self._open(Narrowing()), held_out))
        if not any(map(is_float, self._expected[0])):
            raise BadInputError(
                "the model has no float output, so the error of a narrower type cannot be "
                "measured. Export it with its scores as an output, or tune it without --precision."
            )

    @functools.cached_property
    def _measurable(self) -> set[str]:
        """The values that a float output depends on. No error would show of any other layer."""
        outputs = zip(self._model.graph.output, self._expected[0], strict=True)
        floats = [output.name for output, value in outputs if is_float(value)]
        return {
            name for node in OnnxGraph(self._model).needed(floats, (), ()) for name in node.output
        }

    def _open(self, narrowing: Narrowing) -> Callable[[Feed], list[Array]]:
        draft = Draft(self._model)
        self._quantiser.write(draft, set(narrowing.int8))
        write_bfloat16(draft, narrowing.bfloat16)
        return self._runner.open(draft)

    def _measure(self, narrowing: Narrowing, *, to_the_end: bool) -> tuple[float, float]:
        """The error on the held-out samples, and the bound that it keeps with the margin."""
        run, squares = self._open(narrowing), []
        for feed, expected in zip(self._held_out, self._expected, strict=True):
            squares.append(squares_of(expected, run(feed)))
            may_stop = not to_the_end and len(squares) >= _ENOUGH_TO_FAIL
            if may_stop and error_of(squares) > self._max_error:
                break
        factor = np.interp(len(squares), list(_STANDARD_ERRORS), list(_STANDARD_ERRORS.values()))
        return error_of(squares), _KERNEL_MARGIN * error_of(squares, float(factor))

    def keeps_bound(self, narrowing: Narrowing) -> bool:
        return self._measure(narrowing, to_the_end=False)[1] <= self._max_error

    @functools.cached_property
    def _flops(self) -> dict[str, int]:
        """Twice a layer's results, times the weights that each is summed over."""
        draft, nodes = Draft(self._model), layer_nodes(self._model)
        sizes = [draft.add("Size", [name], f"{name}_size") for name in nodes]
        results = self._runner.open(draft, sizes)(self._calibrating[0])
        shapes = {tensor.name: tensor.dims for tensor in self._model.graph.initializer}
        flops = {}
        for (name, node), count in zip(nodes.items(), results, strict=True):
            shape = shapes[node.input[1]]
            by_rows = node.op_type == "Conv" or any(
                a.name == "transB" and a.i for a in node.attribute
            )
            depth = math.prod(shape[1:]) if by_rows else shape[-2:][0]
            flops[name] = max(1, 2 * int(count) * depth)
        return flops

    def _ranked(self, precision: Precision, layers: Sequence[str]) -> list[str]:
        """By the squared error that a layer causes alone, for each of its flops: least first.

        Squares, since the layers' errors are nearly independent, and so add as squares.
        """
        affordable = int(_RANKING_FLOPS / (len(layers) * sum(self._flops.values())))
        count = max(1, min(affordable, _MAX_RANKING_SAMPLES, len(self._calibrating)))
        feeds = self._calibrating[:: len(self._calibrating) // count][:count]
        expected = list(map(self._open(Narrowing()), feeds))

        def harm(layer: str) -> float:
            found = map(self._open(_narrowing(precision, [layer])), feeds)
            return error_of(list(map(squares_of, expected, found))) ** 2 / self._flops[layer]

        return sorted(layers, key=harm)

    def offer(self, precision: Precision) -> Offer:
        every = layers_of(self._model)
        able = [n for n in every if precision is not Precision.INT8 or self._quantiser.can_take(n)]
        able = [name for name in able if name in self._measurable]
        error = bound = 0.0
        if able:
            error, bound = self._measure(_narrowing(precision, able), to_the_end=True)
        count = len(able)
        if bound > self._max_error:
            able = self._ranked(precision, able)
            count, too_many = 0, len(able)
            while count + 1 < too_many:
                middle = (count + too_many) // 2
                if self.keeps_bound(_narrowing(precision, able[:middle])):
                    count = middle
                else:
                    too_many = middle
        widened = (*able[count:], *(name for name in every if name not in able))
        return Offer(precision, _narrowing(precision, able[:count]), error, widened, bound)


def offers_of(
    model: onnx.ModelProto,
    precision: Precision,
    max_error: float,
    calibrating: list[Feed],
    held_out: list[Feed],
    *,
    has_bfloat16: bool,
    blobs: Path,
    scratch: Path,
) -> tuple[Offer, ...]:
    """For each narrow type that `precision` allows, the layers of a `prepared` model that can
    take it within `max_error` on the held-out samples. int8 comes first.
    """
    if precision is Precision.INT8 and not calibrating:
        raise BadInputError("int8 needs real inputs. Give some with --calibration FILE.npz.")
    is_auto = precision is Precision.AUTO
    tries_int8 = precision is Precision.INT8 or (is_auto and bool(calibrating))
    tries_bfloat16 = precision is Precision.BFLOAT16 or (is_auto and has_bfloat16)
    ranges = ranges_of(model, calibrating, blobs, scratch) if tries_int8 else {}
    simulation, offers = _Simulation(model, max_error, calibrating, held_out, ranges, blobs), []
    if tries_int8:
        offer = simulation.offer(Precision.INT8)
        mixed = Narrowing(offer.narrowing.int8, offer.widened)
        if tries_bfloat16 and mixed.int8 and mixed.bfloat16 and simulation.keeps_bound(mixed):
            offer = replace(offer, narrowing=mixed)
        offers.append(offer)
    if tries_bfloat16:
        offers.append(simulation.offer(Precision.BFLOAT16))
    return tuple(offers)
