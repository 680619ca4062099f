"""The GPU sketches, a kernel family to a module, and the way from them to a CUDA binary."""

from trimfleet.compiler.gpu.attention import GpuAttention
from trimfleet.compiler.gpu.folding import GpuFolding
from trimfleet.compiler.gpu.products import GpuTensor, GpuTiled
from trimfleet.compiler.gpu.sliding import GpuSliding
from trimfleet.compiler.gpu.streaming import GpuStreaming

# Where tensor cores may be used their starts should lead, but the fallback should not need them.
GPU_BUILT_IN = (GpuTiled(), GpuSliding(), GpuFolding(), GpuStreaming(), GpuAttention())
GPU_SKETCHES = (GpuTensor(), *GPU_BUILT_IN)
