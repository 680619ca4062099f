"""Compiles one candidate."""

from pathlib import Path

from trimfleet.agent.workers import sandbox
from trimfleet.agent.workers.steps import RESULT, Build
from trimfleet.compiler.build import build_kernel
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload


def build(step: Build, target: Target) -> None:
    if step.gpu is None:
        sandbox.forbid_processes()
    build_kernel(Workload.decode(step.definition), step.kernel.candidate, target, Path(RESULT))
