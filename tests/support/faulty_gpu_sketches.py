"""A plug-in with a GPU sketch whose kernels fault, hang or compute nothing. It has no starts."""

from trimfleet.compiler.sketches import SKETCHES, GpuSketch
from trimfleet.compiler.sketches import builder as ir


class FaultyOnGpu(GpuSketch):
    name = "gpu_faulty"
    version = 1

    def fits(self, workload):
        return workload.kind == "matmul"

    def knobs(self, workload, target):
        return {"fault": (0, 1, 2)}

    def starts(self, workload, target):
        return []

    def emit(self, kernel, knobs):
        k, out = kernel, kernel.buffers[-1]
        with k.launch(1, 1):
            if knobs["fault"] == 0:
                with k.loop(2**10, "i") as i:
                    k.store(out, i * 2**20, ir.splat(1, 1))
            elif knobs["fault"] == 1:
                with k.loop(2**30, "i"), k.loop(2**30, "j"):
                    k.store(out, 0, ir.load(out, 0) * 0.5 + 1.0)
            else:
                k.store(out, 0, ir.splat(1, 1))


SKETCHES.append(FaultyOnGpu())
