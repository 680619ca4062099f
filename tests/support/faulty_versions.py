"""A plug-in for the fork server: sketches that pack as `tiled` does, and then go wrong."""

from tvm import tirx

from trimfleet.compiler.cpu.tiled import Tiled
from trimfleet.compiler.sketches import SKETCHES
from trimfleet.compiler.sketches import builder as ir


class Spoilt(Tiled):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def starts(self, workload, target):
        return []

    def emit(self, kernel, knobs):
        super().emit(kernel, knobs)
        if self.name == "crashing":
            kernel.emit(tirx.Evaluate(tirx.call_extern("int32", "raise", 11)))
        else:
            kernel.store(kernel.buffers[-1], 0, ir.splat(1000, 1))


SKETCHES.extend([Spoilt("crashing"), Spoilt("wrong")])
