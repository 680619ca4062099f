"""A GPU's executor. It keeps off a GPU that is in use or faulty, and repeats throttled timings."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from types import NoneType

import psutil
from msgspec.structs import replace

from trimfleet.agent.cache import Cache, Hold
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.executors.executor import Answer, Bill, Executor, StepFailedError
from trimfleet.agent.gpus import Card
from trimfleet.agent.meters.accountant import Accountant
from trimfleet.agent.meters.gpu_accountant import GpuAccountant
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.environment import process_name
from trimfleet.core.device import Device
from trimfleet.core.errors import TrimfleetError, UnsuitableHostError
from trimfleet.core.trial import Calibration, Limits

_LOOK_EVERY_S, _KEPT_LOOKS = 0.1, 3000
# NVML may still list a child of ours that has just ended.
_LOOKS_TO_LEAVE = 5
_REPEATS, _COOL_DOWN_S = 2, 1.0
_RECHECK_EVERY_S = 5.0
_THROTTLED, _SHARED = "throttled", "shared"
_OCCUPIED = "other processes hold the GPU; `share_gpus` would allow that"


def _own_contexts(uuid: str) -> int:
    """In a container NVML's process numbers are not ours, so ours are counted by their name."""
    count, name = 0, process_name(uuid)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            count += child.name() == name
    return count


class GpuExecutor(Executor):
    """An executor that also watches its GPU for faults, throttling and other processes.

    `tell` hears why the GPU takes no work whenever that changes, and "" when it does again.
    """

    accountant: GpuAccountant

    def __init__(
        self,
        config: AgentConfig,
        device: Device,
        workers: Workers,
        cache: Cache,
        host: Accountant,
        card: Card,
        tell: Callable[[str], None],
    ) -> None:
        super().__init__(config, device, workers, cache, GpuAccountant(config, host, card))
        self._card, self._tell = card, tell
        self._looks: deque[tuple[float, set[str]]] = deque(maxlen=_KEPT_LOOKS)
        self._fault = self._occupied = self._told = ""
        self._usable, self._checking = asyncio.Event(), asyncio.Lock()
        self._strangers_seen = _LOOKS_TO_LEAVE  # At the start, one look is enough.
        self._look()

    def _look(self) -> None:
        processes = self._card.processes() or []
        strangers = processes and len(processes) > _own_contexts(self._card.uuid)
        self._strangers_seen = self._strangers_seen + 1 if strangers else 0
        flags = {_THROTTLED: self._card.is_throttled(), _SHARED: self._strangers_seen > 1}
        self._looks.append((time.monotonic(), {flag for flag, holds in flags.items() if holds}))
        leave = self._strangers_seen >= _LOOKS_TO_LEAVE and not self.config.share_gpus
        self._occupied = _OCCUPIED if leave else ""
        self._update()

    def _update(self) -> None:
        reason = self._occupied or self._fault
        self._usable.clear() if reason else self._usable.set()
        if reason != self._told:
            self._told = reason
            self._tell(reason)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            self._look()

    async def _keep_rechecking(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_EVERY_S)
            if self._fault and not self._occupied:
                await self.check()

    async def keep_watch(self) -> None:
        await asyncio.gather(
            self._keep_looking(), self._keep_rechecking(), self.accountant.keep_sampling()
        )

    async def _time_standard(self, hold: Hold, bill: Bill) -> Calibration:
        cpu, gpu = self.device.cpu, self.device.gpu
        kernel = hold.entry("standard", cpu, gpu, self.device.compiler)
        build = steps.BuildStandard(cpu, 1, str(kernel), gpu=gpu)
        await hold.make(kernel, lambda: self.perform(build, Limits(), bill, NoneType))
        step = steps.Calibrate(cpu, 1, str(kernel), gpu=gpu)
        return await super().perform(step, Limits(), bill, Calibration)

    async def check(self, bill: Bill | None = None) -> str:
        """Runs a kernel that is known to work. Returns why the GPU is unusable, if it is."""
        steps_taken = [] if bill is None else bill
        async with self._checking:
            try:
                if not self._occupied:
                    await self.cache.use(lambda hold: self._time_standard(hold, steps_taken))
                    self._fault = ""
            except (StepFailedError, TrimfleetError) as error:
                self._fault = f"a known kernel fails on the GPU: {error}"
            self._update()
            return self._told

    async def calibrate(self) -> Calibration:
        await self._usable.wait()
        return await super().calibrate()

    async def perform(
        self, step: steps.AnyStep, limits: Limits, bill: Bill, answer: type[Answer]
    ) -> Answer:
        """A step that fails on a faulty GPU is not to blame, and waits for the GPU to recover."""
        while True:
            if step.timed:
                await self._usable.wait()
            try:
                return await super().perform(step, limits, bill, answer)
            except (StepFailedError, UnsuitableHostError):
                if not step.timed or not await self.check(bill):
                    raise

    async def time(self, run: steps.Run, limits: Limits, bill: Bill) -> steps.Timings:
        # An energy window is long enough to reach the power cap, and is meant to.
        repeats = 0 if run.for_energy else _REPEATS
        for repeats_left in reversed(range(1 + repeats)):
            timings = await super().time(run, limits, bill)
            self._look()
            reply = bill[-1][0]
            seen = [flags for at, flags in self._looks if at >= reply.ended_at - reply.wall_s]
            flags = set().union(*seen)
            if _THROTTLED not in flags or not repeats_left:
                break
            await asyncio.sleep(_COOL_DOWN_S)
        return replace(timings, flags=tuple(sorted(flags)))
