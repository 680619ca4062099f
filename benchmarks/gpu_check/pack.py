"""Packs the bundle: `python -m benchmarks.gpu_check.pack TARGET ARCHIVE [PYTHON...]`."""

import importlib.metadata
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx.parser

import trimfleet
from benchmarks.gpu_check.cases import CASES, MODEL_INPUT, MODEL_LAYERS
from benchmarks.gpu_check.plan import MODEL, PLAN, Case, Kernel, Plan
from trimfleet.agent.devices import discover_cpu
from trimfleet.compiler.build import build_kernel
from trimfleet.compiler.gpu.kernel import GpuKernel
from trimfleet.compiler.kernel.base import BaseKernel, BaseSketch, Knobs
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.sketches import SKETCHES
from trimfleet.compiler.sketches import builder as ir
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import link_native
from trimfleet.compiler.workload import Ints, Workload
from trimfleet.core.device import absent_gpu
from trimfleet.core.space import Candidate
from trimfleet.core.text.units import format_bytes, parse_target

_STARTS = 3
_PYTHONS = ("3.11", "3.12")
_COMPILED = ("apache-tvm-ffi", "ml-dtypes", "msgspec", "numpy", "psutil")
_COPIED = ("apache-tvm", "nvidia-ml-py", "typing-extensions")
_UNUSED = (
    "tests",
    "__pycache__",
    "libtvm_compiler.so",
    "include",
    "src",
    "3rdparty",
    "relax",
    "bin",
)
_HERE = Path(__file__).parent


class _Faulting(BaseSketch):
    name, version = "faulting", 1

    def serves(self, workload: Workload, target: Target) -> bool:
        return True

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        return {}

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        return []

    def function(self, workload: Workload, target: Target, knobs: Knobs) -> object:
        k = (GpuKernel if target.gpu else BaseKernel)(workload, target, {})
        with k.launch(1, 1) if isinstance(k, GpuKernel) else k.when(True), k.loop(2**11, "i") as i:
            k.store(k.buffers[-1], i * 2**20, ir.splat(1, 1))
        return k.function()


def _case(
    name: str, workload: Workload, candidates: list[Candidate], target: Target, root: Path
) -> Case:
    kernels = []
    for candidate in candidates:
        path = root / "kernels" / str(len(list((root / "kernels").iterdir())))
        build_kernel(workload, candidate, target, path)
        if target.gpu is None:  # The host need not have a linker.
            link_native([path], path.with_suffix(".so"))
            path.unlink()
            path = path.with_suffix(".so")
        kernels.append(Kernel(candidate, str(path.relative_to(root))))
    return Case(name, workload.encode(), kernels)


def _onnx_model() -> onnx.ModelProto:
    layers = "".join(
        f"c{i} = Conv <pads=[1,1,1,1], strides=[{stride},{stride}]> (x{i}, w{i}) "
        f"x{i + 1} = Relu(c{i}) "
        for i, (*_, stride) in enumerate(MODEL_LAYERS)
    )
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]> '
        f"g (float{list(MODEL_INPUT)} x0) => (float[1,?] y) "
        f"{{ {layers} p = GlobalAveragePool(x{len(MODEL_LAYERS)}) f = Flatten(p) y = Softmax(f) }}"
    )
    random = np.random.default_rng(0)
    for i, (outputs, inputs, _) in enumerate(MODEL_LAYERS):
        weights = random.normal(0, (4.5 * inputs) ** -0.5, (outputs, inputs, 3, 3))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype("f4"), f"w{i}"))
    return model


def _add_model(target: Target, out: Path, work: Path) -> None:
    """With the sample that ONNX Runtime's outputs are known for."""
    onnx.save(_onnx_model(), work / "model.onnx")
    lower(work / "model.onnx", (), target, work)
    lowered, chosen, kernels = Lowered.read(work), {}, []
    for digest, workload in lowered.workloads.items():
        chosen[digest] = space_of(workload, target).starts[0]
        kernels.append(work / digest)
        build_kernel(workload, chosen[digest], target, kernels[-1])
    linker = Linker(lowered, work, work, target, "gpu-check", work / "model.onnx")
    linker.link(chosen, kernels, out)
    linker.complete(chosen, out)
    for name in ("inputs.npz", "outputs.npz"):
        shutil.copy(work / name, out)


def _copy(source: Path, destination: Path) -> None:
    unused = shutil.ignore_patterns(*_UNUSED, "*.pyi", "*.a")
    shutil.copytree(source, destination, ignore=unused, dirs_exist_ok=True)


def _add_packages(root: Path, work: Path, pythons: Sequence[str]) -> None:
    """The Pythons' builds share one folder: their compiled modules differ by name.

    Those of the Python that runs this are copied, so that only another's need the network.
    """
    packages, version = root / "packages", importlib.metadata.version
    own = f"{sys.version_info.major}.{sys.version_info.minor}"
    for python in sorted(set(pythons) - {own}):
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        command += [
            "--only-binary=:all:",
            f"--python-version={python}",
            f"--target={work / python}",
        ]
        subprocess.run([*command, *(f"{name}=={version(name)}" for name in _COMPILED)], check=True)
        _copy(work / python, packages)
    for name in _COPIED + _COMPILED * (own in pythons):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            source = Path(str(distribution.locate_file(top)))
            (_copy if source.is_dir() else shutil.copy)(source, packages / top)
    for name in ("agent", "compiler", "core", "runtime", "server"):
        _copy(Path(trimfleet.__path__[0], name), packages / "trimfleet" / name)
    _copy(_HERE, packages / "benchmarks/gpu_check")
    (packages / "benchmarks/__init__.py").touch()
    cuda = importlib.metadata.distribution("nvidia-cuda-runtime")
    shutil.copy(str(cuda.locate_file("nvidia/cu13/lib/libcudart.so.13")), root / "libraries")


def pack(wanted: str, archive: Path, pythons: Sequence[str] = _PYTHONS) -> None:
    arch, device = parse_target(wanted).partition(":")[2], discover_cpu()
    if parse_target(wanted) == "cuda":
        sys.exit("name the GPU's architecture, as in TARGET=cuda:sm_90")
    gpu = absent_gpu(arch) if arch else None
    target = Target.of(device.cpu, 1 if gpu else device.threads, gpu)
    with tempfile.TemporaryDirectory() as name:
        root, work = Path(name, "gpu-check"), Path(name, "work")
        for folder in (root / "kernels", root / "libraries", root / MODEL, work):
            folder.mkdir(parents=True)
        cases = [
            _case(name, each, list(space_of(each, target).starts[:_STARTS]), target, root)
            for name, (each, _) in CASES.items()
            if gpu or not each.reduced
        ]
        SKETCHES.append(_Faulting())
        victim = Workload.decode(cases[-1].definition)
        faulting = _case("fault", victim, [Candidate(victim.digest, "faulting", 1)], target, root)
        # The check does not know this sketch, so the kernel poses as one that packs nothing.
        faulting.kernels[0].candidate = space_of(victim, target).fallback
        plan = Plan(device.cpu, gpu, target.threads, cases, faulting)
        (root / PLAN).write_bytes(msgspec.json.encode(plan))
        _add_model(target, root / MODEL, work)
        _add_packages(root, work, pythons)
        shutil.copy(_HERE / "launch.py", root / "__main__.py")
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            tar.add(root, root.name)


if __name__ == "__main__":
    pack(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or _PYTHONS)
    print(f"{sys.argv[2]}: {format_bytes(Path(sys.argv[2]).stat().st_size)}. On the host, run:")
    print(f"    python3 -m tarfile -e {Path(sys.argv[2]).name} . && python3 gpu-check")
