"""Our contender: a suite's model and its layers, with the kernels that won."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from benchmarks.gpu_check.host.contender import Request, Work, host_seconds, serve
from benchmarks.gpu_check.host.runner import built
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.host.tuning import standings_of
from benchmarks.gpu_check.host.unconfined import leave_out_sandbox
from benchmarks.gpu_check.networks import Floats
from benchmarks.gpu_check.plan import ROOT, Kernel, Layer, Plan, Suite
from trimfleet.agent.workers import timing
from trimfleet.agent.workers.gpu_call import GpuCall
from trimfleet.agent.workers.harness import harness_for
from trimfleet.compiler.build import LIBRARY, member_of, packings_of
from trimfleet.compiler.check.probes import inputs_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core import manifest
from trimfleet.runtime import Model, cuda, load, vm
from trimfleet.runtime.tensors import Array


def _winner(stage: Stage, plan: Plan, layer: Layer) -> Kernel:
    """The first candidate, if tuning found none."""
    best = standings_of(stage, layer).best
    return plan.kernel_of(best) if best else layer.kernels[0]


def _weights(suite: Suite, winners: list[Kernel], target: Target) -> list[Array]:
    """As the linker writes them."""
    packings = {
        layer.task.workload: packings_of(
            Workload.decode(layer.task.definition), winner.candidate, target
        )
        for layer, winner in zip(suite.layers, winners, strict=True)
    }
    arrays = []
    for weight in suite.weights:
        if weight.file:
            array = np.load(ROOT / weight.file)
        else:
            array = suite.network.parameters(weight.value)[weight.part]
        packing = packings.get(weight.workload, {}).get(weight.arg)
        arrays.append(packing.apply(array.reshape(-1)) if packing else array)
    return arrays


def _gpu_model(suite: Suite, winners: list[Kernel], target: Target) -> Model:
    """As `load` makes it, but the kernels are imported into the library, for want of a linker."""
    device, folder = cuda.gpu_device(), ROOT / suite.folder
    described = manifest.read_manifest(folder)
    library: Any = tvm.runtime.load_module(str(folder / manifest.LIBRARY))
    for number, winner in enumerate(winners):
        code = member_of(ROOT / winner.file, LIBRARY)
        if cuda.takes_workspace(code):
            raise RuntimeError(f"{winner.candidate.key} takes scratch memory, so it has no graph")
        (path := Path(f"kernel{number}.so").absolute()).write_bytes(code)
        library.import_module(tvm.runtime.load_module(str(path)))
    if not described.cuda_graph:
        raise RuntimeError("the model cannot run as one CUDA graph")
    return vm.GpuModel(described, library, _weights(suite, winners, target), device)


class _Model:
    copies = launches = 1

    def __init__(self, model: Model, x: Floats) -> None:
        self._model, self._feed = model, {model.manifest.inputs[0].name: x}

    def seconds(self, runs: int) -> float:
        if self._model.manifest.gpu:
            return vm.device_seconds(self._model, self._feed, runs)
        return host_seconds(self.output, runs)

    def output(self) -> Floats:
        return np.asarray(self._model.run(self._feed)[0])


class _Layer:
    """A kernel, as the agent's runner times it."""

    def __init__(self, workload: Workload, kernel: Kernel, target: Target, footprint: int) -> None:
        self._harness = harness_for(workload, inputs_of(workload), target, footprint)
        (self._call,) = self._harness.calls([built(kernel)])
        self.copies = self.launches = 1
        if isinstance(self._call, GpuCall):
            self.copies, self.launches = self._call.copies, self._call.launches

    def seconds(self, runs: int) -> float:
        return timing.mean_seconds(self._call, runs)

    def output(self) -> Floats:
        return self._harness.output()


def _prepare(request: Request) -> Work:
    stage, plan = Stage.given(), Plan.read()
    suite, device = plan.suites[stage.suite], plan.device
    target = Target.of(device.cpu, device.threads, device.gpu)
    if request.layer is not None:
        layer = suite.layers[request.layer]
        workload, winner = Workload.decode(layer.task.definition), _winner(stage, plan, layer)
        # Only a GPU's harness says how many copies it makes, which the peer must be told.
        return _Layer(workload, winner, target, suite.footprint_bytes if device.gpu else 0)
    if device.gpu is None:
        return _Model(load(ROOT / suite.folder), suite.network.input())
    winners = [_winner(stage, plan, layer) for layer in suite.layers]
    return _Model(_gpu_model(suite, winners, target), suite.network.input())


if __name__ == "__main__":
    leave_out_sandbox()
    os.chdir(tempfile.mkdtemp(dir=Stage.given().scratch))
    serve(_prepare)
