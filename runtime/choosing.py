"""Whether a tuned model fits this host, and which of a fan-out's fits it best."""

import importlib
import platform
from pathlib import Path
from typing import Any

from trimfleet.core.errors import BadInputError, TrimfleetError, UnsuitableHostError
from trimfleet.core.manifest import MANIFEST, Manifest, read_manifest
from trimfleet.core.system import host


def _tvm_version() -> str:
    """Imports TVM only when asked: few models need it, and it takes seconds."""
    try:
        return str(importlib.import_module("tvm").__version__)
    except ImportError:
        return "none"


def _cuda() -> Any:
    return importlib.import_module("trimfleet.runtime.cuda")


def require_whole(manifest: Manifest, folder: Path) -> None:
    """Raises unless this host can run the model without ONNX Runtime."""
    if not manifest.whole:
        raise UnsuitableHostError(
            f"{folder} needs ONNX Runtime, since parts of the model stay ONNX. Install it with "
            "`pip install onnxruntime`."
        )
    if manifest.runs_on_tvm and manifest.tvm_version != _tvm_version():
        other_way = "install onnxruntime" if manifest.partitioned else "tune the model again"
        raise UnsuitableHostError(
            f"{folder} runs on TVM {manifest.tvm_version}, and this host has {_tvm_version()}. "
            f"Install apache-tvm=={manifest.tvm_version}, or {other_way}."
        )


def require_host(manifest: Manifest, folder: Path, gpu: int) -> None:
    missing = sorted(set(manifest.cpu_flags) - host.cpu_flags())
    problem = ""
    if platform.machine() != manifest.machine:
        problem = f"is for {manifest.machine}, and this machine is {platform.machine()}"
    elif missing:
        problem = f"needs CPU instructions that this machine lacks ({', '.join(missing)})"
    if problem:
        raise UnsuitableHostError(f"{folder} {problem}. Tune the model on this kind of machine.")
    if not manifest.partitioned:
        require_whole(manifest, folder)
    if manifest.gpu:
        try:
            _cuda().require_arch(_cuda().gpu_device(gpu), manifest.gpu)
        except UnsuitableHostError as error:
            raise UnsuitableHostError(f"{folder} is for a GPU: {error}") from None


def _preference(manifest: Manifest, threads: int, gpu: int) -> tuple[int, ...]:
    if manifest.gpu:
        model, levels = _cuda().gpu_device(gpu).device_name, [manifest.gpu]
        level = int(manifest.gpu.removeprefix("sm_"))
    else:
        model, levels = host.cpu_model(), list(host.INSTRUCTION_SETS)
        level = len(manifest.cpu_flags)  # Each level has all the flags of those below it.
    exact = manifest.device_class.startswith(
        tuple(f"{host.class_prefix(model)}-{n}-" for n in levels)
    )
    fits, nearness = manifest.threads <= threads, -abs(manifest.threads - threads)
    return manifest.checked, bool(manifest.gpu), exact, level, fits, nearness


def _fan_out(folder: Path) -> list[Path]:
    """The tuned models directly within a folder that is not one itself."""
    try:
        if (folder / MANIFEST).exists():
            return []
        found = sorted(path.parent for path in folder.glob(f"*/{MANIFEST}"))
    except OSError:
        return []
    return [each for each in found if not each.name.startswith(".")]  # Those are being written.


def choose(folder: Path, threads: int, gpu: int) -> tuple[Path, Manifest]:
    if not (members := _fan_out(folder)):
        manifest = read_manifest(folder)
        require_host(manifest, folder, gpu)
        return folder, manifest
    fitting, models, reasons = [], set(), []
    for member in members:
        try:
            manifest = read_manifest(member)
            models.add((manifest.source_sha256, manifest.inputs))
            require_host(manifest, member, gpu)
            fitting.append((member, manifest))
        except TrimfleetError as error:
            reasons.append(f"\n  {error}")
    if len(models) > 1:
        raise BadInputError(
            f"{folder} holds different models, or one with different shapes: "
            f"{', '.join(member.name for member in members)}. Give the folder of one of them."
        )
    if not fitting:
        raise UnsuitableHostError(f"no model in {folder} fits this host:{''.join(reasons)}")
    return max(fitting, key=lambda each: _preference(each[1], threads, gpu))
