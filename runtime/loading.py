"""Opens a tuned model's folder, once it is known to be whole and to fit this host."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from trimfleet.core import host
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.files import digest_of
from trimfleet.core.manifest import LIBRARY, WEIGHTS, Manifest
from trimfleet.runtime import cuda
from trimfleet.runtime.choosing import choose
from trimfleet.runtime.model import CpuModel, GpuModel, Model


def _require_intact(manifest: Manifest, folder: Path) -> None:
    for name in (LIBRARY, WEIGHTS):
        path = folder / name
        if not path.is_file() or digest_of(path) != manifest.sha256.get(name):
            raise BadInputError(f"{path} is missing or damaged. Copy or tune the model again.")


_opened: dict[Path, str] = {}


def _open_library(path: Path, digest: str) -> Any:
    try:
        real = path.resolve()
        if real.suffix == ".so" and _opened.setdefault(real, digest) == digest:
            return tvm.runtime.load_module(str(real))
        # TVM goes by the suffix of what a link points to. And the dynamic loader knows libraries
        # by path, so it would hand back the one that it has.
        with tempfile.TemporaryDirectory() as folder:
            return tvm.runtime.load_module(str(shutil.copy(path, folder)))
    except RuntimeError as error:
        raise UnsuitableHostError(
            f"TVM {tvm.__version__} cannot load {path}: {error}. "
            "Install the TVM version that its manifest names."
        ) from None


def load(folder: str | os.PathLike[str], *, threads: int | None = None, gpu: int = 0) -> Model:
    """Loads what `trimfleet tune --out` wrote. This runs native code: load only what you trust.

    By default the model uses the thread count that it was tuned for, within this process's
    affinity and CPU quota. `threads` overrides that, up to the cores in the affinity. A CUDA model
    runs on the GPU that CUDA numbers `gpu`. Of a fan-out's folder, the model that fits this host
    best is loaded, and its manifest's `device_class` says which.
    """
    cores = len(os.sched_getaffinity(0))
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= cores):
        raise BadInputError(f"threads must be from 1 to this process's {cores}, not {threads!r}")
    folder, manifest = choose(Path(folder), threads or host.usable_threads(), gpu)
    threads = threads or min(manifest.threads, host.usable_threads())
    _require_intact(manifest, folder)
    device = cuda.gpu_device(gpu) if manifest.gpu else None
    if not manifest.checked:
        warnings.warn(
            f"{folder} was built without a GPU, so it was never checked. Tune it on one.",
            stacklevel=2,
        )
    library = _open_library(folder / LIBRARY, manifest.sha256[LIBRARY])
    with np.load(folder / WEIGHTS) as archive:
        weights = list(archive.values())
    if device is not None:
        return GpuModel(manifest, library, weights, device)
    return CpuModel(manifest, library, weights, threads)
