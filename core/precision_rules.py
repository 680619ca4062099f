"""Which precisions go with which targets, flags and agents."""

import numbers

from trimfleet.core.device import Gpu
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.model import Analysis, Options, SpaceKind
from trimfleet.core.precision import DEFAULT_MAX_ERROR, Precision
from trimfleet.core.text.units import parse_target

_FIRST_WITH_EVERY_TYPE = 80


def why_arch_lacks(arch: str, precision: Precision) -> str:
    """Empty if a GPU of this architecture, such as "sm_75", can multiply in the type."""
    if precision not in (Precision.TF32, Precision.BFLOAT16):
        return ""
    if int(arch.removeprefix("sm_")) >= _FIRST_WITH_EVERY_TYPE:
        return ""
    return (
        f"--precision {precision} needs sm_{_FIRST_WITH_EVERY_TYPE} or later, not {arch}. "
        "Use --precision float16 there, or a newer GPU."
    )


def why_gpu_lacks(gpu: Gpu | None, options: Options) -> str:
    """Empty if the device has the precision that the options ask of it. A CPU is not judged."""
    return why_arch_lacks(gpu.arch, options.on_tensor_cores) if gpu else ""


def require_narrowing(options: Options, *, calibration: bool, max_error: bool) -> None:
    """Refuses calibration data or an error bound, if it was given and would have no effect."""
    if options.target != "cpu":
        if calibration:
            raise BadInputError(
                "--calibration is for --target cpu. Drop it, and give a real input with --inputs "
                "to have the error measured on that."
            )
        if max_error and options.on_tensor_cores is Precision.FLOAT32:
            raise BadInputError(
                "on a GPU, --max-error is for --precision tf32, float16 or bfloat16. Add one of "
                "those, or drop it."
            )
    elif not options.precision.narrows and (calibration or max_error):
        flag = "--calibration" if calibration else "--max-error"
        raise BadInputError(
            f"{flag} is for --precision int8, bfloat16 or auto. Add one of those, or drop it."
        )


def _require_for_cpu(options: Options) -> None:
    if options.reduced_precision:
        raise BadInputError("--reduced-precision is for tensor cores. Add --target cuda.")
    if options.precision in (Precision.FLOAT16, Precision.TF32):
        raise BadInputError(
            f"--precision {options.precision} is for tensor cores. Add --target cuda, or on a CPU "
            "use --precision bfloat16, int8 or auto."
        )


def require_for_gpu(options: Options) -> None:
    """Refuses a precision that GPUs lack, or that the named architecture does."""
    precision = options.precision
    if options.reduced_precision and precision not in (Precision.OWN, Precision.FLOAT16):
        raise BadInputError(
            "--reduced-precision is another name for --precision float16, so it contradicts "
            f"--precision {precision}. Give only one of them."
        )
    if precision in (Precision.INT8, Precision.AUTO):
        raise BadInputError(
            f"--precision {precision} is for --target cpu. On a GPU, use --precision tf32, float16 "
            "or bfloat16."
        )
    arch = parse_target(options.target).partition(":")[2]
    if arch and (problem := why_arch_lacks(arch, precision)):
        raise BadInputError(problem)


def validate_precision(options: Options, *, calibrated: bool) -> None:
    precision, max_error = options.precision, options.max_error
    if not (isinstance(max_error, numbers.Real) and 0 < float(max_error) < 1):
        raise BadInputError(
            f"max_error is a number above zero and below 1, as 0.02 is for 2%, not {max_error!r}"
        )
    if options.target == "cpu":
        _require_for_cpu(options)
    else:
        require_for_gpu(options)
    require_narrowing(options, calibration=calibrated, max_error=max_error != DEFAULT_MAX_ERROR)
    # Version 0.1.0 took --reduced-precision with either space.
    if precision.narrows and options.space != SpaceKind.OWN and not options.reduced_precision:
        raise BadInputError(
            f"--precision {precision} needs our own sketches. Drop --space {options.space}."
        )
    if precision is Precision.INT8 and not calibrated:
        raise BadInputError(
            "--precision int8 needs real inputs, to find the range of each layer's values. Give "
            "them with --calibration FILE.npz, or use --precision bfloat16 or auto, which work "
            "without. A model that is already quantised needs no --precision."
        )


def require_precision_heeded(options: Options, analysis: Analysis, agent: str) -> None:
    """Refuses the analysis of an agent that knows only `reduced_precision`, if more was asked."""
    if options.target == "cpu" or analysis.precision is not Precision.OWN:
        return
    sketches = {sketch.name for task in analysis.tasks for sketch in task.space.sketches}
    keeps_float16 = options.precision is Precision.FLOAT32 and "gpu_tensor" in sketches
    if options.precision.narrows or keeps_float16:
        flag = f"--precision {options.precision}"
    elif options.max_error != DEFAULT_MAX_ERROR:
        flag = "--max-error"
    else:
        return
    raise UnsuitableHostError(
        f"{agent} is too old for {flag} on a GPU. Upgrade it, or leave that out."
    )
