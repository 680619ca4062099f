"""An agent inside a Slurm job: `python -m trimfleet.agent.allocated`, with its order as input."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trimfleet.agent.config import AgentConfig
from trimfleet.agent.daemon import serve
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.system.files import try_lock
from trimfleet.core.text.config import Bytes, Seconds, Tls, read_toml
from trimfleet.daemons import systemd, web
from trimfleet.daemons.slurm_order import Order
from trimfleet.transport import channels

_PREFIX, _LOCK = "trimfleet-allocation-", "held"
_TELL_SLURM_S, _LONGEST_COMMENT = 10, 500
_DAEMON_BYTES, _LEAST_GRANT_BYTES = 2**28, 2**30


def _remove_leftovers() -> None:
    """Of allocations on this node that were killed without notice."""
    for held in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError):
            if (
                held.stat().st_uid == os.getuid()
                and held.stat().st_size
                and (lock := try_lock(held))
            ):
                with lock:
                    shutil.rmtree(held.parent)


def _listen(order: Order) -> str:
    """Any free port; and only loopback, if that is where its schedulers are."""
    host = "127.0.0.1" if all(map(channels.is_local, order.schedulers)) else "0.0.0.0"
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def _memory(config: AgentConfig) -> Bytes | None:
    """The children's share of what Slurm granted, so that they make room before it kills one."""
    granted = int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20
    if granted < _LEAST_GRANT_BYTES:  # A cluster that does not count memory says 0 or 1.
        return config.memory
    return Bytes(min(granted - _DAEMON_BYTES, config.memory or granted))


def _config(order: Order, folder: Path) -> AgentConfig:
    config = read_toml(AgentConfig, Path(order.config)) if order.config else AgentConfig()
    for name, pem in order.pems.items():
        (folder / name).write_text(pem)
    price = {"price_per_gpu_hour" if order.gpus else "price_per_hour": order.price_per_hour}
    return replace(
        config,
        name=order.name,
        listen=_listen(order),
        advertise="",
        state=folder,
        schedulers=order.schedulers,
        labels=config.labels | order.labels,
        tls=Tls.in_folder(folder) if order.pems else None,
        insecure=not order.pems,
        gpus=None if order.gpus else (),
        memory=_memory(config),
        revocable=order.revocable,
        leave_when_idle=Seconds(order.idle_s),
        metrics=web.OFF,
        allow_clocks=False,  # Nothing would restore them if Slurm killed every process.
        **(price if order.price_per_hour else {}),
    )


def _tell_slurm(problem: str) -> None:
    """The scheduler cannot read this node's log, but it reads the job's comment."""
    comment = f"Comment={' '.join(problem.split())[:_LONGEST_COMMENT]}"
    with contextlib.suppress(OSError, KeyError, subprocess.TimeoutExpired):
        command = ["scontrol", "update", f"JobId={os.environ['SLURM_JOB_ID']}", comment]
        subprocess.run(command, timeout=_TELL_SLURM_S)


def main() -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        order = msgspec.json.decode(sys.stdin.buffer.read(), type=Order)
        _remove_leftovers()
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX) as name,
            try_lock(Path(name, _LOCK)) or contextlib.nullcontext(),
        ):
            Path(name, _LOCK).write_text(order.allocation)  # An empty one may not be locked yet.
            config = _config(order, Path(name))
            systemd.configure_logs(config.log_level)
            asyncio.run(serve(config, allocation=order.allocation))
    except (TrimfleetError, OSError, msgspec.DecodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        _tell_slurm(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
