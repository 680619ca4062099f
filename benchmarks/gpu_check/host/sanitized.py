"""The program that compute-sanitizer watches. It runs a group's kernels, or the faulting one."""

import os
import sys
import tempfile

from benchmarks.gpu_check.host.runner import built
from benchmarks.gpu_check.host.sanitizing import FAULTING, RAN, RUNNING
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.host.unconfined import leave_out_sandbox
from benchmarks.gpu_check.plan import Plan
from trimfleet.agent.workers.harness import GpuHarness
from trimfleet.compiler.check.probes import inputs_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload


def main(stage: Stage, plan: Plan, group: str) -> None:
    leave_out_sandbox()
    os.chdir(tempfile.mkdtemp(dir=stage.scratch))
    target = Target.of(plan.device.cpu, plan.device.threads, plan.device.gpu)
    for case in [plan.faulting] if group == FAULTING else plan.groups[group]:
        if not stage.left_s:
            return
        workload = Workload.decode(case.definition)
        (call,) = GpuHarness(workload, inputs_of(workload), target, 0).calls([built(case.kernel)])
        print(RUNNING, case, flush=True)
        call()
        print(RAN, flush=True)


if __name__ == "__main__":
    main(Stage.given(), Plan.read(), sys.argv[2])
