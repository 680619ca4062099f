"""Compiles one candidate."""

import gc
from pathlib import Path

from trimfleet.agent.workers import sandbox
from trimfleet.agent.workers.steps import RESULT, Build
from trimfleet.compiler.build import build_kernel, build_with_templates
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload


def build(step: Build, target: Target) -> None:
    gc.disable()  # The child ends with this build, so collecting would only take time.
    if step.gpu is None:
        sandbox.forbid_processes()
    workload, candidate = Workload.decode(step.definition), step.kernel.candidate
    if step.templates:
        build_with_templates(workload, candidate, target, Path(RESULT), Path(step.templates))
    else:
        build_kernel(workload, candidate, target, Path(RESULT))
