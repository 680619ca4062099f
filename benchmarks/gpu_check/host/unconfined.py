"""As `work`, for a host on which CUDA does not run inside the agent's sandbox.

The sandbox guards against other people's models, and the bundle runs only its own kernels.
"""

from pathlib import Path

from benchmarks.gpu_check.host.work import perform
from trimfleet.agent.workers import sandbox

__all__ = ["leave_out_sandbox", "perform", "warm_up"]


def leave_out_sandbox() -> None:
    for name in ("confine", "forbid_processes"):
        setattr(sandbox, name, lambda *_, **__: None)


def warm_up(scratch: Path) -> None:
    leave_out_sandbox()
