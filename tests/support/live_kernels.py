"""Runs one live kernel at many sizes, in memory that is exactly as large as each size needs."""

import ctypes
import functools
import itertools
import mmap
import random
import tempfile
from pathlib import Path

import numpy as np

from support import programs
from support.kernels import TARGET, fenced, packed
from trimfleet.agent.workers.harness import addresses_of, kernel_of
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import build_kernel, packings_of, symbol_of
from trimfleet.compiler.check.reference import poisoned, reference
from trimfleet.compiler.toolchain import link_native
from trimfleet.runtime.native import open_library

_SCRATCH = ("AllocWorkspace", "FreeWorkspace")


def fenced_before(array):
    """A copy that begins where a forbidden page ends."""
    memory = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE + array.nbytes + 1), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[mmap.PAGESIZE : -1].view(array.dtype)
    copy[...] = array
    return copy


@functools.cache
def _fenced_scratch():
    with tempfile.TemporaryDirectory() as folder:
        source, made = Path(__file__).with_name("fenced_scratch.c"), Path(folder, "scratch.o")
        programs.run("cc", "-c", "-fPIC", "-fno-stack-protector", source, "-o", made)
        return made.read_bytes()


def _library(workload, candidate, target):
    with tempfile.TemporaryDirectory() as folder:
        kernel, scratch, library = (Path(folder, name) for name in ("k.o", "s.o", "k.so"))
        build_kernel(workload, candidate, target, kernel)
        renames = (f"--redefine-sym=__TVMBackend{name}=fenced_{name}" for name in _SCRATCH)
        programs.run("objcopy", *renames, kernel)
        scratch.write_bytes(_fenced_scratch())
        link_native([kernel, scratch], library)
        return open_library(library.read_bytes(), library)


def is_called(workload):
    """A plan skips a kernel with an empty output. Only a concatenation's parts are empty here."""
    tensors = [workload.out] if isinstance(workload.core, w.Concat) else workload.tensors
    return all(n > 0 for tensor in tensors for n in tensor.shape)


def sizes_to_try(workload, most):
    """Every size in the ranges, if there are at most so many. Else their corners and a sample."""
    values = [[n] for n in workload.sizes]
    for symbol in workload.symbols:
        values[symbol.number] = range(symbol.low, symbol.high + 1)
    every = list(itertools.product(*values))
    if len(every) > most:
        corners = itertools.product(*((each[0], each[-1]) for each in values))
        every = sorted({*corners, *random.Random(0).sample(every, most)})
    return [sizes for sizes in every if is_called(workload.at(sizes))]


def first_mismatch(workload, candidate, target=TARGET, most=40):
    """Empty if the kernel is right at each size. One that leaves its memory crashes the process."""
    library = _library(workload, candidate, target)
    packings = packings_of(workload, candidate, target)
    for number, sizes in enumerate(sizes_to_try(workload, most)):
        fixed = workload.at(sizes)
        expected = reference(fixed)
        pairs = zip(fixed.args, packed(packings, expected.inputs), strict=True)
        inputs = [x if arg.size else x[:0] for arg, x in pairs]
        for fence, threads in ((fenced, target.threads), (fenced_before, 1 + 2 * (number % 2))):
            *given, out = map(fence, (*inputs, poisoned(fixed.out)))
            values = fence(np.array(sizes, np.int64))
            kernel_of(library, symbol_of(workload), threads)(addresses_of([*given, out, values]))
            if problem := expected.mismatch(out):
                return f"at {sizes} on {threads} threads, {problem}"
            if any(a.tobytes() != b.tobytes() for a, b in zip(given, inputs, strict=True)):
                return f"at {sizes}, an input was changed"
    return ""
