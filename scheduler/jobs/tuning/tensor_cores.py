"""Judges the error of a model whose products run on a GPU's tensor cores."""

from trimfleet.core.model import Evaluation, Options
from trimfleet.core.precision import DEFAULT_MAX_ERROR, Accuracy, Precision
from trimfleet.core.text.units import format_share
from trimfleet.scheduler.jobs.tuning.accuracy import error_in_words, way_out

_RANDOM = "the error was measured on random numbers. Give a real input with --inputs FILE.npz"


def _precision(options: Options) -> Precision:
    """Of a model that has an accuracy. If no type was asked for, its source is float16."""
    return options.on_tensor_cores if options.on_tensor_cores.narrows else Precision.FLOAT16


def _measured(evaluation: Evaluation, options: Options) -> Accuracy | None:
    return None if options.target == "cpu" else evaluation.accuracy


def _is_excused(found: Accuracy, options: Options) -> bool:
    """Version 0.1.0 held float16 to its tolerance alone, and what it delivered must still pass."""
    is_default = options.max_error == DEFAULT_MAX_ERROR
    return found.within_tolerance and is_default and _precision(options) is Precision.FLOAT16


def refusal(evaluation: Evaluation, options: Options) -> str:
    """Why an assessed or delivered model cannot have its precision, and the way out; or nothing."""
    if (found := _measured(evaluation, options)) is None:
        return ""
    error, precision = found.relative_error, _precision(options)
    sample = f" Also, {_RANDOM}." if found.generated else ""
    if error <= options.max_error or _is_excused(found, options):
        return ""
    wider = "tf32 or float16" if precision is Precision.BFLOAT16 else "float32"
    looser = way_out(error)
    if error < 1 and not options.on_tensor_cores.narrows:
        looser = f"--precision float16 {looser}"
    return (
        f"in {precision} the error is {error_in_words(error)}, above the bound of "
        f"{format_share(options.max_error)}. Use --precision {wider}; {looser}.{sample}"
    )


def caveats(delivered: Evaluation, options: Options) -> list[str]:
    """Notes for the result."""
    if (found := _measured(delivered, options)) is None:
        return []
    notes = [_RANDOM] if found.generated else []
    if found.relative_error > options.max_error:
        notes.append(
            "the error is above the default --max-error, but was accepted since every output is "
            "within float16's tolerance. Give another --max-error to have it enforced"
        )
    return notes
