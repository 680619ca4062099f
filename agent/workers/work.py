"""What a child does with its step."""

import contextlib
import tempfile
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo

from trimfleet.agent.devices import discover_cpu
from trimfleet.agent.workers import kernel_run, model_run, probe, profiling, sandbox, steps
from trimfleet.agent.workers.exercise import exercise
from trimfleet.agent.workers.replies import reply_to
from trimfleet.agent.workers.roofline import measure_roofline
from trimfleet.agent.workers.serving import serve_load
from trimfleet.agent.workers.steps import RESULT, Reply, Start
from trimfleet.compiler.build import build_kernel, code_of
from trimfleet.compiler.graph import source, weights
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.precision.narrowed import FloatModel
from trimfleet.compiler.spaces import all_sketches
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import runtime_files
from trimfleet.compiler.workload import Workload
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.model import Analysis
from trimfleet.core.precision import Precision


def warm_up(scratch: Path) -> None:
    """One build in the fork server spares every child LLVM's start-up, and the C runtime's."""
    with contextlib.suppress(UnsuitableHostError):  # A step that needs it tries again, and says so.
        runtime_files()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        probe.build_standard_kernel(Target.of(discover_cpu().cpu, 2), Path(folder, "warm.o"))


def _require_listed_weights(step: steps.Lower) -> None:
    """Any other blob in the cache may be another user's, and not every kernel has Landlock."""
    model = onnx.load(step.model, format="protobuf", load_external_data=False)
    named = {ExternalDataInfo(tensor).location for tensor in weights.external(model)}
    if unlisted := named - {Path(path).name for path in step.weights}:
        raise BadInputError(
            f"the model has weights in the blob {min(unlisted)}. List it in `Source.weights`."
        )


def _given(path: str) -> Path | None:
    return Path(path) if path else None


def _offers(step: steps.Narrow, target: Target) -> Analysis:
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


def _lower(step: steps.Lower, target: Target) -> Analysis:
    folder = Path(step.lowered)
    try:
        return Lowered.read(folder).analysis(target, step.options.space)
    except (FileNotFoundError, PermissionError):  # It is not there, or came after this child began.
        folder = Path(RESULT).absolute()
    folder.mkdir()
    lower(
        Path(step.model),
        step.shapes,
        target,
        folder,
        step.max_nodes,
        reduced_precision=step.options.reduced_precision,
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


def _dispatch(step: steps.AnyStep) -> object:
    target = Target.of(step.cpu, step.threads, step.gpu, step.extensions)
    match step:
        case steps.Probe():
            return probe.probe(step, target)
        case steps.BuildStandard():
            probe.build_standard_kernel(target, Path(RESULT))
            return None
        case steps.Calibrate():
            return probe.calibrate(step, target)
        case steps.Narrow():
            sandbox.forbid_processes()
            return _offers(step, target)
        case steps.Lower():
            sandbox.forbid_processes()
            return _lower(step, target)
        case steps.Build():
            if step.gpu is None:
                sandbox.forbid_processes()
            build_kernel(
                Workload.decode(step.definition), step.kernel.candidate, target, Path(RESULT)
            )
            return None
        case steps.ShowCode():
            return code_of(Workload.decode(step.definition), step.candidate, target)
        case steps.Run():
            return kernel_run.run(step, target)
        case steps.Profile():
            return profiling.profile(step, target)
        case steps.MeasureRoofline():
            return measure_roofline(target, step.weight_bytes)
        case steps.Serve():
            return serve_load(step)
        case steps.Exercise():
            return exercise(step)
        case steps.Assemble():
            return model_run.assemble(step, target)
        case steps.Evaluate():
            return model_run.evaluate(step, target)


def perform(start: Start) -> Reply:
    """Runs in the child's own scratch folder."""
    return reply_to(start, _dispatch)
