"""The hardware that candidates run on."""

import functools
import hashlib

from msgspec import Struct

from trimfleet.core.system.host import class_prefix


class Cpu(Struct, frozen=True):
    """A processor, as far as it matters to timings.

    `isa` names an entry of `host.INSTRUCTION_SETS`. Cache sizes are one core's view.
    """

    model: str
    isa: str
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    smt: bool = False


class Gpu(Struct, frozen=True):
    """An NVIDIA GPU, as far as it matters to timings.

    `arch` is its architecture, such as "sm_90". The last four fields limit one thread block, and
    are the same on every supported architecture.
    """

    model: str
    arch: str
    multiprocessors: int
    power_limit_w: int = 0
    warp: int = 32
    max_threads: int = 1024
    shared_bytes: int = 48 * 1024
    registers: int = 64 * 1024


# The multiprocessors of each architecture's usual server GPU. Only starts depend on the number.
_MULTIPROCESSORS = {"sm_75": 40, "sm_80": 108, "sm_86": 72, "sm_89": 58, "sm_90": 132}


def absent_gpu(arch: str) -> Gpu:
    """A stand-in for a GPU that the host lacks, so that a model can be built for it."""
    return Gpu("absent", arch, _MULTIPROCESSORS.get(arch, 148))


@functools.lru_cache(1024)
def _short_digest(part: object) -> str:
    return hashlib.sha256(repr(part).encode()).hexdigest()[:4]


def gpu_class(gpu: Gpu, compiler: str) -> str:
    return f"{class_prefix(gpu.model)}-{gpu.arch}-{_short_digest(gpu)}.{_short_digest(compiler)}"


class Device(Struct, frozen=True):
    """What an agent measures on: a set of CPU cores, or one GPU.

    `threads` is below the number of cores where a CPU quota allows no more. A GPU's id is its UUID.
    It has one thread, and its `cpu` and `cores` are what builds for it. `extensions` are the CPU's
    flags for narrow types. They are no part of its class.
    """

    id: str
    cpu: Cpu
    cores: tuple[int, ...]
    threads: int
    compiler: str
    gpu: Gpu | None = None
    extensions: tuple[str, ...] = ()

    @property
    def targets(self) -> tuple[str, ...]:
        """The values of `Options.target` that mean this device."""
        return ("cuda", f"cuda:{self.gpu.arch}") if self.gpu else ("cpu",)

    def device_class(self, threads: int = 0) -> str:
        """Names everything that must be equal for two timings to be comparable."""
        if self.gpu:
            return gpu_class(self.gpu, self.compiler)
        name = f"{class_prefix(self.cpu.model)}-{self.cpu.isa}-t{threads or self.threads}"
        return f"{name}-{_short_digest(self.cpu)}.{_short_digest(self.compiler)}"


def hardware_of(device_class: str) -> str:
    """The device class without its compiler part, which an upgrade would change."""
    return device_class.rpartition(".")[0]
