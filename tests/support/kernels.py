"""Builds and runs kernels and models in this process, through the real compiler."""

import ctypes
import mmap
import tempfile
from pathlib import Path

import numpy as np

from trimfleet.agent.devices import discover_cpu
from trimfleet.agent.workers.harness import addresses_of, kernel_in
from trimfleet.compiler.build import build_kernel, packings_of, symbol_of
from trimfleet.compiler.check.reference import POISON, poisoned
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import link_native

CPU = discover_cpu().cpu
TARGET = Target.of(CPU, 2, extensions=discover_cpu().extensions)
GUARD = 256


def packed(packings, inputs):
    return [packings[i].apply(x) if i in packings else x for i, x in enumerate(inputs)]


def guarded(workload, packings, inputs):
    """A kernel's tensors. NaNs follow the inputs and a guard the output, to expose overruns."""
    nans = np.full(GUARD, np.nan, np.float32)
    arrays = [np.concatenate([x, nans.view(x.dtype)]) for x in packed(packings, inputs)]
    out = poisoned(workload.out)
    return [*arrays, np.concatenate([out, np.full(GUARD, POISON).view(out.dtype)])]


def unguarded(output):
    count = GUARD * POISON.itemsize // output.itemsize
    assert (output[-count:].view(np.float32) == POISON).all(), "wrote past the output"
    return output[:-count]


def fenced(array):
    """A copy that ends where a forbidden page begins, and so is seldom aligned."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_kernel(workload, candidate, inputs, target=TARGET, repeats=1):
    """The flat output, which must be the same each time, on any number of threads."""
    arrays = [*packed(packings_of(workload, candidate, target), inputs), poisoned(workload.out)]
    arrays, outputs = list(map(fenced, arrays)), set()
    with tempfile.TemporaryDirectory() as folder:
        build_kernel(workload, candidate, target, Path(folder, "k.o"))
        link_native([Path(folder, "k.o")], Path(folder, "k.so"))
        for threads in (*[target.threads] * repeats, 1, 5):
            arrays[-1][:] = poisoned(workload.out)
            kernel_in(Path(folder, "k.so"), symbol_of(workload), threads)(addresses_of(arrays))
            # A NaN's sign may differ between a vector loop and its remainder.
            is_nan = np.isnan(arrays[-1])
            outputs.add((arrays[-1][~is_nan].tobytes(), is_nan.tobytes()))
    assert len(outputs) == 1
    return arrays[-1].copy()


def link_model(path, folder, target=TARGET, shapes=(), **options):
    """Links each task's first start into folder/out: the linker, and the choices."""
    for name in ("lowered", "prepared", "out"):
        (folder / name).mkdir()
    lower(path, shapes, target, folder / "lowered", **options)
    lowered, chosen, objects = Lowered.read(folder / "lowered"), {}, []
    for digest, workload in lowered.workloads.items():
        chosen[digest] = space_of(workload, target).starts[0]
        objects.append(folder / f"{digest}.o")
        build_kernel(workload, chosen[digest], target, objects[-1])
    linker = Linker(lowered, folder / "lowered", folder / "prepared", target, "test", Path(path))
    linker.link(chosen, objects, folder / "out")
    return linker, chosen


def build_model(path, folder, target=TARGET, **options):
    linker, chosen = link_model(path, folder, target, **options)
    return linker.lowered, linker.load(chosen, folder / "out")
