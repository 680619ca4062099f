"""The machine that kernels are written for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tvm

from trimfleet.core.device import Cpu, Gpu
from trimfleet.core.system.host import EXTENSIONS, INSTRUCTION_SETS, baseline_of


@dataclass(frozen=True)
class Target:
    """The machine that kernels are written for.

    `extensions` are the flags for narrow types that its CPU has.
    """

    cpu: Cpu
    threads: int
    lanes: int
    registers: int
    gpu: Gpu | None = None
    extensions: frozenset[str] = frozenset()

    @staticmethod
    def of(
        cpu: Cpu, threads: int, gpu: Gpu | None = None, extensions: Iterable[str] = ()
    ) -> "Target":
        isa = INSTRUCTION_SETS[cpu.isa]
        return Target(cpu, threads, isa.lanes, isa.registers, gpu, frozenset(extensions))

    @property
    def isa(self) -> str:
        """Beside a GPU the CPU only launches kernels, so any CPU of its kind should do."""
        return baseline_of(self.cpu.isa) if self.gpu else self.cpu.isa

    def for_tvm(self, opt_level: int = 3, flags: Iterable[str] = ()) -> Any:
        """Code gets only the extensions that `flags` names, so that it needs no others."""
        if self.gpu is None:
            return llvm_target(self.isa, self.threads, opt_level, flags)
        cuda = {
            "kind": "cuda",
            "arch": self.gpu.arch,
            "max_threads_per_block": self.gpu.max_threads,
            "max_shared_memory_per_block": self.gpu.shared_bytes,
            "registers_per_block": self.gpu.registers,
            "thread_warp_size": self.gpu.warp,
        }
        return tvm.target.Target(cuda).with_host(llvm_target(self.isa))


def llvm_target(isa: str, threads: int = 1, opt_level: int = 3, flags: Iterable[str] = ()) -> Any:
    machine, features = INSTRUCTION_SETS[isa].machine, [f"+{EXTENSIONS[flag]}" for flag in flags]
    chip: dict[str, Any] = {"mcpu": isa, "mattr": features}
    if machine != "x86_64":
        chip = {"mcpu": "generic", "mattr": ["+neon", *features]}
    options = {"mtriple": f"{machine}-linux-gnu", "num-cores": threads, "opt-level": opt_level}
    target = tvm.target.Target({"kind": "llvm", **options, **chip})
    return target.with_host(target)
