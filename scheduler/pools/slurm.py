"""Slurm's commands."""

import asyncio
import contextlib
import math
import os
import re
import shlex
from asyncio.subprocess import PIPE
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from trimfleet.core.errors import TrimfleetError, UnavailableError, brief
from trimfleet.core.order import Order
from trimfleet.scheduler.config import Pool

PROGRAMS = ("sbatch", "squeue", "scancel")
_TIMEOUT_S, _WARNING_S = 30, 90
# A job inherits sbatch's environment, and the scheduler's may hold the store's password.
_PASSED = re.compile(r"PATH|HOME|USER|LANG|LD_LIBRARY_PATH|PYTHON\w+|SLURM_CONF\w*|SLURM_JWT")
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_RUNNING = ("RUNNING", "SUSPENDED", "STOPPED", "COMPLETING", "SIGNALING", "RESIZING", "STAGE_OUT")


@dataclass(frozen=True)
class SlurmJob:
    """`status` is as `wait` gives it. `comment` is the agent's, if it could not start."""

    id: str
    state: str
    reason: str = ""
    status: int = 0
    preempted: bool = False
    comment: str = ""

    @property
    def waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def ended(self) -> bool:
        return self.state not in (*_WAITING, *_RUNNING)

    def __str__(self) -> str:
        code, signal = divmod(self.status, 256)
        causes = (self.reason, code and f"exit status {code}", signal and f"signal {signal}")
        said = ", ".join(str(cause) for cause in causes if cause)
        text = f"job {self.id} is {self.state}{said and f' ({said})'}"
        return f"{text}: {self.comment}" if self.comment else text


async def _run(*command: str, given: bytes = b"") -> str:
    """Raises `UnavailableError` if it may or may not have been done."""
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


def flags_for(pool: Pool) -> list[str]:
    """What decides which machines it gets."""
    return [
        f"--cpus-per-task={pool.cores}" if pool.cores else "--exclusive",
        *[f"--partition={pool.partition}"] * bool(pool.partition),
        *[f"--gres={pool.gres}"] * bool(pool.gres),
        *pool.options,
    ]


async def submit(pool: Pool, name: str, order: Order) -> str:
    """Returns the job's id. The order is in the script, which only its owner can read back."""
    # `exec`, since Slurm's notices reach only the script's own process. JSON has no line break.
    script = f"#!/bin/sh\nexec {shlex.quote(pool.python)} -P -m trimfleet.agent.allocated <<'END'\n"
    flags = [
        *("--parsable", "--no-requeue", "--nodes=1", "--ntasks=1", "--chdir=/"),
        f"--time={math.ceil(pool.time / 60)}",
        f"--output={pool.logs}/%x.log" if pool.logs else "--output=/dev/null",
        *[f"--signal=B:TERM@{_WARNING_S}"] * (pool.time > 4 * _WARNING_S),
        *flags_for(pool),
        f"--job-name={name}",
    ]
    given = script.encode() + msgspec.json.encode(order) + b"\nEND\n"
    return (await _run("sbatch", *flags, given=given)).strip().rpartition("\n")[2].partition(";")[0]


def _given(text: str) -> str:
    return "" if text in ("None", "(null)", "N/A") else text


async def queue() -> dict[str, SlurmJob]:
    """This user's jobs by name, with those that have ended in the last few minutes."""
    fields = ("JobID", "Name", "State", "Reason", "exit_code", "PreemptTime", "Comment")
    shown = "--Format=" + ",".join(f"{field}:|" for field in fields)
    jobs = {}
    for line in (
        await _run("squeue", "--me", "--all", "--noheader", "--states=all", shown)
    ).splitlines():
        cells = [
            cell.strip() for cell in line.rstrip().removesuffix("|").split("|", len(fields) - 1)
        ]
        if len(cells) == len(fields) and cells[4].isdigit():
            job_id, name, state, reason, status, preempted, comment = map(_given, cells)
            jobs[name] = SlurmJob(job_id, state, reason, int(status), bool(preempted), comment)
    return jobs


async def accounted(job_ids: Sequence[str]) -> dict[str, SlurmJob]:
    """By name, jobs that have left the queue. Accounting may lag, or be switched off."""
    flags = ("--noheader", "--allocations", "--parsable2", "--format=JobID,State,JobName")
    with contextlib.suppress(TrimfleetError):
        lines = (await _run("sacct", *flags, f"--jobs={','.join(job_ids)}")).splitlines()
        rows = (line.split("|", 2) for line in lines if line.count("|") > 1)
        return {name: SlurmJob(job_id, state.partition(" ")[0]) for job_id, state, name in rows}
    return {}


async def cancel(job_ids: Sequence[str]) -> None:
    """A running agent gets SIGTERM, and Slurm's `KillWait` to leave in."""
    if job_ids:
        await _run("scancel", "--quiet", *job_ids)
