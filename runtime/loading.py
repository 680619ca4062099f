"""Opens a tuned model's folder, once it is known to be whole and to fit this host."""

import hashlib
import importlib.util
import mmap
import os
import warnings
from pathlib import Path

import numpy as np

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import LIBRARY, WEIGHTS, WEIGHTS_OFFSET, Manifest, drop_in_of
from trimfleet.core.system import host
from trimfleet.runtime.choosing import choose, require_whole
from trimfleet.runtime.model import Model
from trimfleet.runtime.native import NativeModel, open_library


def _mapped(manifest: Manifest, path: Path, *, verify: bool = True) -> mmap.mmap:
    """The file's contents, in memory that every process that maps it shares."""
    damaged = BadInputError(f"{path} is missing or damaged. Copy or tune the model again.")
    if not path.is_file() or not path.stat().st_size:
        raise damaged
    try:
        with path.open("rb") as file:
            contents = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    if verify and hashlib.sha256(contents).hexdigest() != manifest.sha256.get(path.name):
        raise damaged
    return contents


def load(
    folder: str | os.PathLike[str],
    *,
    threads: int | None = None,
    gpu: int = 0,
    verify: bool = True,
    onnx_runtime: bool = True,
) -> Model:
    """Loads what `trimfleet tune --out` wrote. This runs native code: load only what you trust.

    By default the model uses the thread count that it was tuned for, within this process's
    affinity and CPU quota. `threads` overrides that, up to the cores in the affinity. A CUDA model
    runs on the GPU that CUDA numbers `gpu`. Of a fan-out's folder, the model that fits this host
    best is loaded, and its manifest's `device_class` says which. With `verify` false, the weights
    are not compared with their digest, which takes a pass over them all.

    A partitioned model runs inside ONNX Runtime. If that is missing, or `onnx_runtime` is false,
    it runs without, provided that all of it could be compiled.
    """
    cores = len(os.sched_getaffinity(0))
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= cores):
        raise BadInputError(
            f"threads must be from 1 to {cores} (the cores in this process's affinity), "
            f"not {threads!r}"
        )
    folder, manifest = choose(Path(folder), threads or host.usable_threads(), gpu)
    threads = threads or max(1, min(manifest.threads, host.usable_threads()))
    library = _mapped(manifest, folder / LIBRARY)
    weights = _mapped(manifest, folder / WEIGHTS, verify=verify)
    if not manifest.checked:
        warnings.warn(
            f"{folder} was built without a GPU, so it was never checked. Tune it on one.",
            stacklevel=2,
        )
    if manifest.partitioned and onnx_runtime and importlib.util.find_spec("onnxruntime"):
        from trimfleet.runtime.partitioned import PartitionedModel

        opened = open_library(library[:], folder / LIBRARY)
        return PartitionedModel(manifest, opened, drop_in_of(folder, manifest), threads)
    require_whole(manifest, folder)
    if manifest.runs_on_tvm:
        from trimfleet.runtime import vm

        return vm.open_model(folder, manifest, threads, gpu)
    block = np.frombuffer(weights, np.uint8)[WEIGHTS_OFFSET:]
    return NativeModel(manifest, open_library(library[:], folder / LIBRARY), block, threads)
