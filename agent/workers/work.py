"""What a child does with its step."""

import contextlib
import tempfile
from pathlib import Path

from trimfleet.agent.devices import discover_cpu
from trimfleet.agent.workers import (
    assessing,
    building,
    delivering,
    importing,
    kernel_run,
    linking,
    model_run,
    probe,
    profiling,
    sandbox,
    steps,
)
from trimfleet.agent.workers.engine_load import serve_in_engine
from trimfleet.agent.workers.exercise import exercise
from trimfleet.agent.workers.protocol import Reply, Start
from trimfleet.agent.workers.replies import reply_to
from trimfleet.agent.workers.roofline import measure_roofline
from trimfleet.agent.workers.serving import serve_load
from trimfleet.agent.workers.steps import RESULT
from trimfleet.agent.workers.versions.measuring import time_versions
from trimfleet.compiler.build import code_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import bare_linker, runtime_files
from trimfleet.compiler.workload import Workload
from trimfleet.core.errors import UnsuitableHostError


def warm_up(scratch: Path) -> None:
    """One build in the fork server spares every child LLVM's start-up, and the C runtime's."""
    with contextlib.suppress(UnsuitableHostError):  # A step that needs it tries again, and says so.
        runtime_files()
    bare_linker()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        probe.build_standard_kernel(Target.of(discover_cpu().cpu, 2), Path(folder, "warm.o"))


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
            return importing.offer_narrowings(step, target)
        case steps.Lower():
            sandbox.forbid_processes()
            return importing.lower_model(step, target)
        case steps.Build():
            building.build(step, target)
            return None
        case steps.ShowCode():
            return code_of(Workload.decode(step.definition), step.candidate, target)
        case steps.Run():
            return kernel_run.run(step, target)
        case steps.RunTogether():
            return kernel_run.run_together(step, target)
        case steps.Profile():
            return profiling.profile(step, target)
        case steps.MeasureRoofline():
            return measure_roofline(target, step.weight_bytes)
        case steps.Serve():
            return serve_in_engine(step) if step.in_engine else serve_load(step)
        case steps.Exercise():
            return exercise(step)
        case steps.TimeModel():
            return model_run.time_model(step, target)
        case steps.AssessModel():
            return assessing.assess_model(step, target)
        case steps.MeterModel():
            return model_run.meter_model(step, target)
        case steps.TimeVersions():
            return time_versions(step, target)
        case steps.Deliver():
            return delivering.deliver(step, target)
        case steps.DeliverUnchecked():
            return linking.deliver_unchecked(step, target)
        case steps.LinkUnchecked():
            return linking.link_unchecked(step, target)


def perform(start: Start) -> Reply:
    """Runs in the child's own scratch folder."""
    return reply_to(start, _dispatch)
