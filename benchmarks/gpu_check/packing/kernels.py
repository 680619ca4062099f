"""Builds the bundle's kernels."""

import tempfile
import zipfile
from pathlib import Path

from benchmarks.gpu_check.plan import Case, Kernel
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import HOST_OBJECT, build_kernel
from trimfleet.compiler.gpu.kernel import GpuKernel
from trimfleet.compiler.gpu.packaging import TREE
from trimfleet.compiler.kernel.base import BaseKernel, BaseSketch, Knobs
from trimfleet.compiler.sketches import SKETCHES
from trimfleet.compiler.sketches import builder as ir
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import link_native
from trimfleet.core.precision import Precision
from trimfleet.core.space import Candidate
from trimfleet.core.system.files import key_of

FOLDER = "kernels"
"""One for them all, since the runner's resident child may read only the folders it began with."""


def kernel_of(candidate: Candidate, target: Target) -> Kernel:
    name = key_of(candidate.workload, candidate.key)[:16]
    return Kernel(candidate, f"{FOLDER}/{name}{'' if target.gpu else '.so'}")


def build(workload: w.Workload, kernel: Kernel, target: Target, root: Path) -> None:
    """Keeps what the runner loads, and nothing that only a linker could use."""
    with tempfile.TemporaryDirectory() as folder:
        build_kernel(workload, kernel.candidate, target, built := Path(folder, "kernel.o"))
        if target.gpu is None:
            link_native([built], root / kernel.file)
            return
        with zipfile.ZipFile(built) as whole, zipfile.ZipFile(root / kernel.file, "w") as kept:
            for member in sorted(set(whole.namelist()) - {HOST_OBJECT, TREE}):
                kept.writestr(member, whole.read(member))


class _Faulting(BaseSketch):
    name, version = "faulting", 1

    def serves(self, workload: w.Workload, target: Target) -> bool:
        return True

    def knobs(self, workload: w.Workload, target: Target) -> dict[str, w.Ints]:
        return {}

    def starts(self, workload: w.Workload, target: Target) -> list[Knobs]:
        return []

    def function(self, workload: w.Workload, target: Target, knobs: Knobs) -> object:
        k = (GpuKernel if target.gpu else BaseKernel)(workload, target, {})
        with k.launch(1, 1) if isinstance(k, GpuKernel) else k.when(True), k.loop(2**11, "i") as i:
            k.store(k.buffers[-1], i * 2**20, ir.splat(1, 1))
        return k.function()


def build_controls(target: Target, root: Path) -> tuple[Case, Case]:
    """A copy that is sound, and one that faults."""
    row = w.Arg.dense((1024,))
    copy = w.Workload(w.Map(), (row,), (w.Step("arg", (0,)),), row)
    sound = kernel_of(space_of(copy, target).fallback, target)
    faulting = kernel_of(Candidate(copy.digest, _Faulting.name, _Faulting.version), target)
    build(copy, sound, target, root)
    SKETCHES.append(_Faulting())
    build(copy, faulting, target, root)
    SKETCHES.pop()
    faulting.candidate = sound.candidate  # The host does not know its sketch.
    return (
        Case("sound", Precision.FLOAT32, copy.encode(), sound),
        Case("faulting", Precision.FLOAT32, copy.encode(), faulting),
    )
