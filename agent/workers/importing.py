"""Opens the user's ONNX file: to lower it, or to find which of its layers could be narrow."""

from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo

from trimfleet.agent.workers import steps
from trimfleet.agent.workers.heap import reserve_heap
from trimfleet.agent.workers.steps import RESULT
from trimfleet.compiler.graph import source, weights
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.precision.narrowed import FloatModel
from trimfleet.compiler.spaces import all_sketches
from trimfleet.compiler.target import Target
from trimfleet.core.errors import BadInputError
from trimfleet.core.model import Analysis
from trimfleet.core.precision import Precision

# An import holds about this many copies of the file at once. A larger reserve would only keep
# memory that a model of several gigabytes needs back.
_COPIES, _MOST_RESERVED_BYTES = 8, 768 * 2**20


def _reserve_for(model: str) -> None:
    reserve_heap(min(_COPIES * Path(model).stat().st_size, _MOST_RESERVED_BYTES))


def _require_listed_weights(step: steps.Lower | steps.Narrow) -> None:
    """Any other blob in the cache may be another user's, and not every kernel has Landlock."""
    model = onnx.load(step.model, format="protobuf", load_external_data=False)
    named = {ExternalDataInfo(tensor).location for tensor in weights.external(model)}
    if unlisted := named - {Path(path).name for path in step.weights}:
        raise BadInputError(
            f"the model has weights in the blob {min(unlisted)}. List it in `Source.weights`."
        )


def _given(path: str) -> Path | None:
    return Path(path) if path else None


def offer_narrowings(step: steps.Narrow, target: Target) -> Analysis:
    _reserve_for(step.model)
    path, options = Path(step.model), step.options
    model = source.open_model(path, step.max_nodes)
    _require_listed_weights(step)
    inputs = source.fix_shapes(model, step.shapes, step.ranges)
    sample, calibration = _given(step.sample), _given(step.calibration)
    wide = FloatModel(
        source.upgraded(model), path, inputs, sample, calibration, Path.cwd(), step.ranges
    )
    has_bfloat16 = any(
        s.precision is Precision.BFLOAT16 and s.suits(target) for s in all_sketches()
    )
    offers = wide.offers(options.precision, options.max_error, has_bfloat16=has_bfloat16)
    return Analysis((), 0, offers=offers, ranged=bool(step.ranges))


def lower_model(step: steps.Lower, target: Target) -> Analysis:
    folder = Path(step.lowered)
    try:
        return Lowered.read(folder).analysis(target, step.options.space)
    except (FileNotFoundError, PermissionError):  # It is not there, or came after this child began.
        folder = Path(RESULT).absolute()
    folder.mkdir()
    _reserve_for(step.model)
    lower(
        Path(step.model),
        step.shapes,
        target,
        folder,
        step.max_nodes,
        precision=step.options.asked_precision,
        sample=_given(step.sample),
        exposed=step.exposed,
        space=step.options.space,
        left_out=step.left_out,
        narrowing=step.narrowing,
        calibration=_given(step.calibration),
        ranges=step.ranges,
        usual=step.usual,
    )
    _require_listed_weights(step)
    return Lowered.read(folder).analysis(target, step.options.space)
