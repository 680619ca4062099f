"""Slurm's commands."""

import asyncio
import contextlib
import math
import os
import re
import shlex
from asyncio.subprocess import PIPE
from collections.abc import Sequence

import msgspec
import structlog

from trimfleet.core.errors import TrimfleetError, UnavailableError, brief
from trimfleet.daemons.slurm_order import Order
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.pools import listing
from trimfleet.scheduler.pools.listing import SlurmJob

PROGRAMS = ("sbatch", "squeue", "scancel")
_TIMEOUT_S, _WARNING_S = 30, 90
# A job inherits sbatch's environment, and the scheduler's may hold the store's password.
_PASSED = re.compile(r"PATH|HOME|USER|LANG|LD_LIBRARY_PATH|PYTHON\w+|SLURM_CONF\w*|SLURM_JWT")
# Enough for one candidate at the default limit, the agent itself, and a build on each core.
_BASE_MEMORY_BYTES, _MEMORY_BYTES_A_CORE = 4 * 2**30, 2**29

log = structlog.get_logger()


async def _run(*command: str, given: bytes = b"") -> str:
    """Runs a command, and returns its output.

    It raises `UnavailableError` if the command may or may not have taken effect.
    """
    environment = {name: value for name, value in os.environ.items() if _PASSED.fullmatch(name)}
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
        )
    except OSError as error:
        raise TrimfleetError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            output, errors = await process.communicate(given)
    except TimeoutError:
        raise UnavailableError(f"{command[0]} has not answered for {_TIMEOUT_S} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        said = errors.decode(errors="replace") or f"{command[0]} failed"
        raise TrimfleetError(brief(Exception(said)))
    return output.decode(errors="replace")


def _mem_flag(size_bytes: int) -> str:
    return f"--mem={math.ceil(size_bytes / 2**20)}M"


def flags_for(pool: Pool) -> list[str]:
    """What the pool's settings say about which machines it gets."""
    flags = [f"--cpus-per-task={pool.cores}" if pool.cores else "--exclusive"]
    if pool.partition:
        flags.append(f"--partition={pool.partition}")
    if pool.gres:
        flags.append(f"--gres={pool.gres}")
    if pool.memory:
        flags.append(_mem_flag(pool.memory))
    return [*flags, *pool.options]


def _default_memory(pool: Pool) -> str:
    """The memory flag for a pool that sets none.

    Slurm grants a whole node's memory only for `--mem=0`, even with `--exclusive`.
    """
    if not pool.cores:
        return "--mem=0"
    return _mem_flag(_BASE_MEMORY_BYTES + _MEMORY_BYTES_A_CORE * pool.cores)


async def _sbatch(*flags: str, script: bytes) -> str:
    output = await _run("sbatch", "--parsable", *flags, given=script)
    # A site's wrapper may print lines of its own.
    if ids := re.findall(r"^([0-9]+)(?:;.*)?\s*$", output, re.MULTILINE):
        return str(ids[-1])
    raise UnavailableError(f"sbatch printed no job id, but {brief(Exception(output))!r}")


async def submit(pool: Pool, name: str, order: Order) -> str:
    """Returns the job's id. The order is in the script, which only its owner can read back."""
    # `exec`, since Slurm's notices reach only the script's own process. JSON has no line break.
    start = f"#!/bin/sh\nexec {shlex.quote(pool.python)} -P -m trimfleet.agent.allocated <<'END'\n"
    script = start.encode() + msgspec.json.encode(order) + b"\nEND\n"
    flags = [
        *("--no-requeue", "--nodes=1", "--ntasks=1", "--chdir=/"),
        f"--time={math.ceil(pool.time / 60)}",
        f"--output={pool.logs}/%x.log" if pool.logs else "--output=/dev/null",
    ]
    if pool.time > 4 * _WARNING_S:
        flags.append(f"--signal=B:TERM@{_WARNING_S}")
    flags += [*flags_for(pool), f"--job-name={name}"]
    if not (pool.memory or pool.has_memory_option):
        try:
            return await _sbatch(_default_memory(pool), *flags, script=script)
        except UnavailableError:
            raise  # Slurm may have the job.
        except TrimfleetError as error:
            # Some clusters do not know their nodes' memory, and some forbid asking for it.
            if not re.search(r"memory|\bmem\b", str(error), re.IGNORECASE):
                raise
            log.warning("submitting without a memory request", pool=pool.name, reason=str(error))
    return await _sbatch(*flags, script=script)


async def queue() -> dict[str, SlurmJob]:
    """This user's jobs by name, with those that have ended in the last few minutes."""
    shown = "--Format=" + ",".join(f"{field}:|" for field in listing.SQUEUE_FIELDS)
    output = await _run("squeue", "--me", "--all", "--noheader", "--states=all", shown)
    return listing.read_squeue(output)


async def accounted(job_ids: Sequence[str]) -> dict[str, SlurmJob]:
    """The jobs that have left the queue, by name. Accounting may lag, or be switched off."""
    shown = "--format=" + ",".join(listing.SACCT_FIELDS)
    flags = ("--noheader", "--allocations", "--parsable2", shown, f"--jobs={','.join(job_ids)}")
    with contextlib.suppress(TrimfleetError):
        return listing.read_sacct(await _run("sacct", *flags))
    return {}


async def cancel(job_ids: Sequence[str]) -> None:
    """Cancels the jobs. A running agent gets SIGTERM, and Slurm's `KillWait` to leave in."""
    if job_ids:
        await _run("scancel", "--quiet", *job_ids)
