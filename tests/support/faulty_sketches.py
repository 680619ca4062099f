"""A plug-in for the fork server: a sketch whose candidates fail in every way that they can."""

import os
import time

import numpy as np
from tvm import tirx

from support.faults import FAULTS
from trimfleet.compiler.cpu.tiled import Tiled
from trimfleet.compiler.sketches import SKETCHES, CpuSketch, InvalidCandidateError
from trimfleet.compiler.sketches import builder as ir


class Faulty(CpuSketch):
    name = "faulty"
    version = 1
    only = None

    def fits(self, workload):
        return workload.kind == "matmul"

    def knobs(self, workload, target):
        faults = (FAULTS.index(self.only),) if self.only else tuple(range(len(FAULTS)))
        return {"fault": faults, "copy": tuple(range(20))}

    def starts(self, workload, target):
        return [{"fault": FAULTS.index(self.only), "copy": 0}] if self.only else []

    def emit(self, kernel, knobs):
        fault, out, size = FAULTS[knobs["fault"]], kernel.buffers[-1], kernel.workload.out.size

        def call(name, *args):
            kernel.emit(tirx.Evaluate(tirx.call_extern("int32", name, *args)))

        if fault == "declines":
            raise InvalidCandidateError("declined on purpose")
        if fault == "build_raises":
            raise RuntimeError("raised on purpose")
        if fault == "build_crashes":
            os.abort()
        if fault == "build_hangs":
            time.sleep(600)
        if fault == "build_eats_memory":
            _held = np.ones(2**27)
            time.sleep(600)
        if fault == "run_crashes":
            kernel.store(out, 2**30, ir.splat(1, 1))
            kernel.store(out, -(2**30), ir.splat(1, 1))
            call("raise", 11)
        if fault == "run_exits":
            call("_exit", 0)
        if fault == "run_hangs":
            call("sleep", 600)
        if fault == "run_eats_memory":
            hoard = kernel.scratch("hoard", 2**28)
            with kernel.loop(2**18, "page") as page:
                kernel.store(hoard, page * 1024, ir.splat(1, 1))
            call("sleep", 600)
        if fault == "wrong_values":
            with kernel.loop(size, "i") as i:
                kernel.store(out, i, ir.splat(0, 1))
        if fault == "run_forks":
            with kernel.when(tirx.call_extern("int32", "fork") < 0):
                call("_exit", 77)
        if fault == "writes_nothing":
            call("getpid")
        if fault == "spoils_inputs":
            for buffer in kernel.buffers[:-1]:
                kernel.store(buffer, 0, ir.splat(1000, 1))


class TiledWithoutMatmul(Tiled):
    def fits(self, workload):
        return super().fits(workload) and workload.kind != "matmul"


def replace_matmuls(fault):
    """Leaves matmuls nothing but candidates with this fault."""
    Faulty.only = fault
    SKETCHES[:] = [TiledWithoutMatmul() if isinstance(s, Tiled) else s for s in SKETCHES]


SKETCHES.append(Faulty())
