"""Builds and runs kernels and models in this process, through the real compiler."""

import os
import tempfile
from pathlib import Path

import numpy as np
import tvm

from trimfleet.agent.devices import discover_cpu
from trimfleet.compiler.build import build_kernel, link, packings_of, symbol_of
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.lowering import Lowered, lower
from trimfleet.compiler.reference import POISON
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.runtime.tensors import aligned, shared
from trimfleet.runtime.threads import use_threads

CPU = discover_cpu().cpu
TARGET = Target.of(CPU, 2)
GUARD = 256


def guarded(workload, packings, inputs):
    """A kernel's tensors. NaNs follow the inputs and a guard the output, to expose overruns."""
    arrays = [packings[i].apply(x) if i in packings else x for i, x in enumerate(inputs)]
    arrays = [np.concatenate([x, np.full(GUARD, np.nan, np.float32)]) for x in arrays]
    return [*arrays, np.full(workload.out.span + GUARD, POISON)]


def unguarded(output):
    assert (output[-GUARD:] == POISON).all(), "wrote past the output"
    return output[:-GUARD]


def run_kernel(workload, candidate, inputs, target=TARGET, repeats=1):
    """The flat output, which must be the same each time."""
    with tempfile.TemporaryDirectory() as folder:
        build_kernel(workload, candidate, target, Path(folder, "k.o"))
        link([Path(folder, "k.o")], Path(folder, "k.so"))
        kernel = tvm.runtime.load_module(f"{folder}/k.so")[symbol_of(workload)]
    arrays = aligned(guarded(workload, packings_of(workload, candidate, target), inputs))
    if repeats > 1:
        use_threads(min(2, len(os.sched_getaffinity(0))))
    outputs = set()
    for _ in range(repeats):
        arrays[-1][:] = POISON
        kernel(*shared(arrays))
        outputs.add(arrays[-1].tobytes())
    assert len(outputs) == 1
    return unguarded(arrays[-1])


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
    linker = Linker(lowered, folder / "lowered", folder / "prepared", target, "test", "")
    linker.link(objects, folder / "out")
    return linker, chosen


def build_model(path, folder, target=TARGET, **options):
    linker, chosen = link_model(path, folder, target, **options)
    return linker.lowered, linker.load(chosen, folder / "out")
