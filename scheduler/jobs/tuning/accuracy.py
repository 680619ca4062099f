"""Judges a narrowed model's error, widens its layers, and words what became of them."""

import math

from msgspec.structs import replace

from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.model import Evaluation
from trimfleet.core.precision import Narrowing, Offer, capped
from trimfleet.core.text.units import counted, format_share
from trimfleet.core.text.user_text import listed

_MAX_NAMES, _FEW_SAMPLES = 6, 8


def storable(offer: Offer) -> Offer:
    error, bound = capped(offer.error_of_all), capped(offer.bound_for_all)
    return replace(offer, error_of_all=error, bound_for_all=bound)


def excess(evaluation: Evaluation, narrowing: Narrowing, max_error: float) -> float | None:
    """The error of an assessed or delivered model, if it is narrowed and breaks the bound."""
    if not narrowing or evaluation.problem:
        return None
    if evaluation.accuracy is None:
        raise UnsuitableHostError(
            "an agent did not measure the narrowed model's error. Upgrade the agents."
        )
    error = capped(evaluation.accuracy.relative_error)
    return error if error > max_error else None


def widened(offer: Offer, error: float) -> Offer:
    """The offer without the most harmful quarter of its narrowest layers, which gave `error`."""
    narrowing = offer.narrowing
    layers = narrowing.int8 or narrowing.bfloat16
    kept = len(layers) - max(1, len(layers) // 4)
    return Offer(
        offer.precision,
        replace(narrowing, **{"int8" if narrowing.int8 else "bfloat16": layers[:kept]}),
        offer.error_of_all if offer.widened else error,
        tuple(dict.fromkeys((*offer.widened, *reversed(layers[kept:])))),
        offer.bound_for_all,
    )


def error_in_words(error: float) -> str:
    return format_share(error) if error < 1 else "100% or more"


def way_out(error: float) -> str:
    """The bound that would allow this error: a tenth above it, and rounded up to two digits."""
    if error >= 1:
        return "no useful --max-error allows that"
    step = 10 ** (math.floor(math.log10(1.1 * error)) - 1)
    return f"--max-error {math.ceil(1.1 * error / step) * step:.2g} would allow that"


def caveats(delivered: Evaluation, *, automatic: bool) -> list[str]:
    """Notes for a narrowed model's result."""
    notes, found = [], delivered.accuracy
    if delivered.parts and not any(part.tuned for part in delivered.parts):
        advice = "" if automatic else ". --precision auto tries float32 kernels too"
        notes.append(
            "the narrow layers do not beat ONNX Runtime here, so model.onnx is your float model"
            + advice
        )
    elif found and found.generated:
        notes.append(
            "the error was measured on random numbers. Give real inputs with --calibration, "
            "to measure it on those"
        )
    elif found and found.samples < _FEW_SAMPLES:
        notes.append(
            f"the error was measured on only {counted(found.samples, 'sample')}, so other inputs "
            f"may break the bound. Give {4 * _FEW_SAMPLES} or more with --calibration"
        )
    return notes


def what_was_widened(offer: Offer, max_error: float) -> str:
    """A note for the result. Empty if every layer has the offer's type."""
    if not offer.widened:
        if offer.narrowing:
            return ""
        return (
            "the model keeps its own types: it has no float32 convolution, and no float32 matmul "
            "with constant weights"
        )
    bound, error = format_share(max_error), offer.error_of_all
    if offer.narrowing:
        layers = counted(len(offer.widened), "layer")
        said = f"{layers} went back to a wider type, to keep the error within {bound}: "
        said += listed(offer.widened, _MAX_NAMES)
    else:
        said = f"the model stayed float32: no layer in {offer.precision} keeps the error within "
        said += bound
    if (needed := max(error, offer.bound_for_all)) <= max_error:
        return said
    figure = error_in_words(error)
    return f"{said}. With every layer in {offer.precision} the error is {figure}; {way_out(needed)}"
