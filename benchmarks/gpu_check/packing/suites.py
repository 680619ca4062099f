"""Lowers networks, and says what the host needs to check, tune and run them."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.gpu_check.networks import Network
from benchmarks.gpu_check.packing import choosing
from benchmarks.gpu_check.packing.as_onnx import INPUT, as_onnx
from benchmarks.gpu_check.packing.cores import core_of
from benchmarks.gpu_check.packing.kernels import kernel_of
from benchmarks.gpu_check.plan import Case, Layer, Suite, Weight
from trimfleet.compiler.build import build_kernel
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.lowered import Lowered, read_constant
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.spaces import task_name
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.manifest import WEIGHTS
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array

_SOURCE = "model.onnx"


def _lowered(network: Network, precision: Precision, target: Target, work: Path) -> Lowered:
    onnx.save(as_onnx(network), work / _SOURCE)
    lower(work / _SOURCE, (), target, work, precision=precision)
    return Lowered.read(work)


def cases_of(
    networks: Sequence[Network], precision: Precision, target: Target, most: int | None
) -> list[Case]:
    workloads: dict[str, Workload] = {}
    for network in networks:
        with tempfile.TemporaryDirectory() as work:
            workloads |= _lowered(network, precision, target, Path(work)).workloads
    names = {each.digest: task_name(n, each) for n, each in enumerate(workloads.values(), 1)}
    return [
        Case(names[x.workload], precision, workloads[x.workload].encode(), kernel_of(x, target))
        for x in choosing.to_check(workloads.values(), target, most)
    ]


def _contents(array: Array) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def _weights(
    network: Network, lowered: Lowered, work: Path, root: Path, folder: str
) -> list[Weight]:
    """Lowering hands the large ones on as they are, so the host can make those from the seed."""
    seeded = {
        _contents(array): (value, part)
        for value in range(1, len(network.nodes) + 1)
        for part, array in enumerate(network.parameters(value))
    }
    assert lowered.whole is not None
    weights = []
    for slot in lowered.whole.slots:
        constant = read_constant(work, slot.digest)
        # Only kernels take their weights as flat memory.
        if slot.workload and (place := seeded.get(_contents(constant))):
            weights.append(Weight(slot.workload, slot.arg, *place))
        else:
            weights.append(Weight(slot.workload, slot.arg, file=f"{folder}/{slot.digest}.npy"))
            np.save(root / weights[-1].file, constant)
    return weights


def _link(lowered: Lowered, layers: Sequence[Layer], target: Target, work: Path, out: Path) -> None:
    """A GPU's program finds its kernels by name, so the host can add any of them as it loads."""
    chosen, kernels = {each.task.workload: each.kernels[0].candidate for each in layers}, []
    if target.gpu is None:
        for digest, workload in lowered.workloads.items():
            kernels.append(work / f"{digest}.kernel")
            build_kernel(workload, chosen[digest], target, kernels[-1])
    linker = Linker(lowered, work, work, target, "gpu-check", work / _SOURCE)
    linker.link(chosen, kernels, out)
    linker.complete(chosen, out)
    if target.gpu:
        (out / WEIGHTS).unlink()


def suite_of(
    network: Network, precision: Precision, target: Target, candidates: int, root: Path
) -> Suite:
    """Writes its folder. Its kernels remain to be built."""
    folder = f"models/{network.name.replace(' ', '-')}-{precision}"
    expected = f"{folder}/expected.npy"
    (root / folder).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        lowered = _lowered(network, precision, target, work)
        analysis, layers = lowered.analysis(target, SpaceKind.OWN), []
        for task in analysis.tasks:
            workload = lowered.workloads[task.workload]
            kernels = [kernel_of(x, target) for x in choosing.to_tune(workload, target, candidates)]
            layers.append(Layer(task, core_of(workload), kernels))
        _link(lowered, layers, target, work, root / folder)
        weights = _weights(network, lowered, work, root, folder) if target.gpu else []
        session = onnxruntime.InferenceSession(work / _SOURCE, providers=["CPUExecutionProvider"])
        np.save(root / expected, session.run(None, {INPUT: network.input()})[0])
    return Suite(network, precision, layers, folder, weights, analysis.weight_bytes, expected)
