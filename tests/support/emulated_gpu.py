"""A plug-in that compiles CUDA for the stand-in driver. ptxas's report is the real compiler's."""

import os

from support.fake_cuda import emulated
from trimfleet.compiler.gpu import nvrtc

_real = nvrtc.compile_cubin


def _compile(source, arch):
    # tests/compiler has NVRTC compile every sketch, so its tests of numbers can do without.
    resources = {} if os.environ.get("SKIP_NVRTC") else _real(source, arch).resources
    return nvrtc.Cubin(emulated(source, arch), resources)


nvrtc.compile_cubin = _compile
