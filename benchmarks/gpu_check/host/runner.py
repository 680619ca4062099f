"""Checks and times the bundle's kernels through the agent's fork server and its children."""

import contextlib
import hashlib
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from benchmarks.gpu_check.host.results import RunnerWorks
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.plan import ROOT, Case, Kernel, Plan
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.protocol import Ending, Reply
from trimfleet.core.trial import Limits

LIMITS = Limits()


def built(kernel: Kernel) -> steps.Built:
    return steps.Built(kernel.candidate, str(ROOT / kernel.file))


def timings_of(reply: Reply) -> steps.Timings:
    if reply.ending is not Ending.DONE:
        return steps.Timings([])
    return msgspec.json.decode(reply.value, type=steps.Timings)


class Runner:
    """A fork server, and what its steps have in common."""

    def __init__(self, stage: Stage, plan: Plan, workers: Workers) -> None:
        self._stage, self._plan, self._workers = stage, plan, workers
        self._references = Path(stage.scratch, "references")
        self._references.mkdir(exist_ok=True)

    async def _perform(
        self, definition: bytes, kernel: Kernel, rival: Kernel | None, footprint_bytes: int
    ) -> Reply:
        packed, here = self._plan.device, self._stage.device
        step = steps.Run(
            cpu=packed.cpu,
            gpu=packed.gpu,
            threads=packed.threads,
            definition=definition,
            kernel=built(kernel),
            rival=built(rival) if rival else None,
            footprint_bytes=footprint_bytes,
            reference=str(self._references / hashlib.sha256(definition).hexdigest()),
        )
        return await self._workers.perform(step, here.cores, LIMITS, here.id if here.gpu else "")

    async def attempt(self, case: Case) -> Reply:
        return await self._perform(case.definition, case.kernel, None, 0)

    async def run(
        self, definition: bytes, kernel: Kernel, rival: Kernel | None = None, footprint: int = 0
    ) -> Reply:
        """As in an agent, a kernel is not blamed for a failure that a sound one has too."""
        reply = await self._perform(definition, kernel, rival, footprint)
        if reply.ending is not Ending.DONE:
            sound = await self.attempt(self._plan.sound)
            if sound.ending is not Ending.DONE:
                sys.exit(f"after {kernel.candidate.key}, a sound kernel fails: {sound.message}")
        return reply


@contextlib.asynccontextmanager
async def runner_for(stage: Stage, plan: Plan, *, sandboxed: bool) -> AsyncIterator[Runner]:
    work = f"{__package__}.{'work' if sandboxed else 'unconfined'}"
    async with Workers(Path(tempfile.mkdtemp(dir=stage.scratch)), work=work) as workers:
        yield Runner(stage, plan, workers)


def working_runner(stage: Stage, plan: Plan) -> contextlib.AbstractAsyncContextManager[Runner]:
    """The kind that the first stage found to work."""
    for finding in stage.results.findings():
        if isinstance(finding, RunnerWorks):
            return runner_for(stage, plan, sandboxed=finding.sandboxed)
    sys.exit("the agent's runner does not work on this host")
