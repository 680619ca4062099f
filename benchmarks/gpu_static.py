"""What the compiler's output shows of each task's first start, with no GPU. It measures no speed.

Spills are ptxas's, instructions are read from the binary, and bank conflicts are computed from the
kernel's addresses. Each kernel is also run on the tests' stand-in driver, and checked.
"""

import importlib.metadata
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Figures, report, run_cases
from benchmarks.paths import model_path
from support import gpu_kernels, gpus
from trimfleet.agent.devices import discover_cpu
from trimfleet.compiler.build import RESOURCES, build_kernel, member_of
from trimfleet.compiler.gpu import packaging
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload, operands_of
from trimfleet.core.device import absent_gpu
from trimfleet.core.precision import Precision

MODELS, ARCHS = ("resnet50", "minilm"), ("sm_80", "sm_90")
PRECISIONS = (Precision.TF32, Precision.FLOAT16, Precision.BFLOAT16, Precision.FLOAT32)
# Low enough for every convolution, matmul and attention of these models.
_LARGE_FLOPS = 10**6
_TENSOR_CORES, _ASYNCHRONOUS_COPY = "HMMA", "LDGSTS"
_LOCAL_MEMORY = {"LDL", "STL"}


@dataclass(frozen=True)
class Kernel:
    """What was found of one first start. `mismatch` is empty if its numbers are right."""

    is_large_product: bool
    resources: dict[str, int]
    instructions: set[str]
    mismatch: str


def _instructions(archive: Path) -> set[str]:
    (module,) = packaging.cuda_modules(packaging.decode(member_of(archive, packaging.TREE)))
    cubin = archive.with_suffix(".cubin")
    cubin.write_bytes(packaging.split_cuda(module.data)[1])
    wheel = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    command = [str(wheel.locate_file("nvidia/cu13/bin/nvdisasm")), "--print-code", str(cubin)]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return set(re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z]\w+)", listing))


def _examined(
    workload: Workload, target: Target, archive: Path, on_stand_in: Callable[..., str]
) -> Kernel:
    start = space_of(workload, target).first
    build_kernel(workload, start, target, archive)
    resources = json.loads(member_of(archive, RESOURCES))
    mismatch = on_stand_in(gpu_kernels.mismatch, workload, start, target)
    print(workload.kind, workload.out.shape, start.key, resources, mismatch, file=sys.stderr)
    is_large = operands_of(workload.core) > 0 and workload.flops >= _LARGE_FLOPS
    return Kernel(is_large, resources, _instructions(archive), mismatch)


def measure(case: str) -> Figures:
    model, arch, precision = case.split("-")
    target = Target.of(discover_cpu().cpu, 1, absent_gpu(arch))
    with tempfile.TemporaryDirectory() as name, gpus.stand_in_process(Path(name, "gpu")) as call:
        lower(model_path(model), (), target, Path(name), precision=Precision(precision))
        workloads = Lowered.read(Path(name)).workloads.values()
        kernels = [_examined(each, target, Path(name, "kernel"), call) for each in workloads]
    products = [kernel for kernel in kernels if kernel.is_large_product]
    return {
        "kernels": len(kernels),
        "right": sum(not kernel.mismatch for kernel in kernels),
        "spill_bytes": sum(kernel.resources["spill_store_bytes"] for kernel in kernels),
        "use_local_memory": sum(bool(kernel.instructions & _LOCAL_MEMORY) for kernel in kernels),
        "worst_conflict": max(kernel.resources["bank_conflict_ways"] for kernel in kernels),
        "most_registers": max(kernel.resources["registers"] for kernel in kernels),
        "large_products": len(products),
        "on_tensor_cores": sum(_TENSOR_CORES in kernel.instructions for kernel in products),
        "copy_asynchronously": sum(_ASYNCHRONOUS_COPY in each.instructions for each in products),
    }


if __name__ == "__main__":
    cases = map("-".join, itertools.product(MODELS, ARCHS, PRECISIONS))
    report(run_cases("gpu-static", cases, measure))
