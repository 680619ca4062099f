"""A GPU's executor. It keeps off a GPU that is in use or faulty, and repeats disturbed timings."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from types import NoneType

from msgspec.structs import replace

from trimfleet.agent.cache import Cache, Hold
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.executors.executor import Answer, Bill, Executor, StepFailedError
from trimfleet.agent.meters.accountant import Accountant
from trimfleet.agent.meters.gpu_accountant import GpuAccountant
from trimfleet.agent.meters.gpu_watch import Look, WatchedGpu
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.protocol import Reply
from trimfleet.core.device import Device
from trimfleet.core.errors import TrimfleetError, UnsuitableHostError
from trimfleet.core.trial import SHARED, THROTTLED, Calibration, Limits

_KEPT_LOOKS = 3000
# NVML may still list a child of ours that has just ended.
_LOOKS_TO_LEAVE = 5
_REPEATS, _COOL_DOWN_S = 2, 1.0
_RECHECK_EVERY_S = 5.0
_OCCUPIED = "other processes hold the GPU; stop them, or set `share_gpus` in the agent's config"
_SILENT = "NVIDIA's driver has stopped answering; see `nvidia-smi` and the kernel's log"


def _has_energy_windows(step: steps.AnyStep) -> bool:
    if isinstance(step, steps.Run):
        return step.for_energy
    return isinstance(step, steps.MeterModel | steps.Deliver | steps.Exercise | steps.Serve)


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
        gpu: WatchedGpu,
        tell: Callable[[str], None],
    ) -> None:
        super().__init__(config, device, workers, cache, GpuAccountant(config, host, gpu))
        self._gpu, self._tell = gpu, tell
        self._looks: deque[tuple[float, set[str]]] = deque(maxlen=_KEPT_LOOKS)
        self._fault = self._occupied = self._told = ""
        self._usable, self._checking = asyncio.Event(), asyncio.Lock()
        self._strangers_seen = _LOOKS_TO_LEAVE  # At the start, one look is enough.
        self._children_before = 0
        self._see(gpu.latest)
        gpu.listeners.append(self._see)

    def _see(self, look: Look) -> None:
        # In a container NVML's process numbers are not ours, so only the counts can be compared.
        # A child may have ended while the look was on its way.
        children = self._workers.children_on(self.device.id)
        strangers = (look.processes or 0) > max(children, self._children_before)
        self._children_before = children
        self._strangers_seen = self._strangers_seen + 1 if strangers else 0
        flags = {THROTTLED: look.throttled, SHARED: self._strangers_seen > 1}
        self._looks.append((look.at, {flag for flag, holds in flags.items() if holds}))
        leave = self._strangers_seen >= _LOOKS_TO_LEAVE and not self.config.share_gpus
        self._occupied = _OCCUPIED if leave else ""
        self._update()

    def _update(self) -> None:
        reason = _SILENT if self._gpu.is_silent else self._occupied or self._fault
        if reason:
            self._usable.clear()
        else:
            self._usable.set()
        if reason != self._told:
            self._told = reason
            self._tell(reason)

    async def keep_rechecking(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_EVERY_S)
            self._update()
            if self._fault and not self._occupied:
                await self.check()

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
        reading = self._gpu.read_closely if _has_energy_windows(step) else contextlib.nullcontext
        while True:
            if step.timed:
                await self._usable.wait()
            try:
                with reading():
                    return await super().perform(step, limits, bill, answer)
            except (StepFailedError, UnsuitableHostError):
                if not step.timed or not await self.check(bill):
                    raise

    async def _flags_during(self, reply: Reply) -> tuple[str, ...]:
        """Those of the looks while a step ran, and of the first one after it."""
        await self._gpu.looked_after(reply.ended_at)
        found: set[str] = set()
        for at, flags in self._looks:
            if at >= reply.ended_at - reply.wall_s:
                found |= flags
            if at >= reply.ended_at:
                break
        return tuple(sorted(found))

    def _may_pass(self, flags: tuple[str, ...]) -> bool:
        """Whether waiting may help. With `share_gpus`, other processes are there to stay."""
        return THROTTLED in flags or (SHARED in flags and not self.config.share_gpus)

    async def time(self, run: steps.Run, limits: Limits, bill: Bill) -> steps.Timings:
        for repeats_left in reversed(range(1 + _REPEATS)):
            first = len(bill)
            try:
                timings = await super().time(run, limits, bill)
            except StepFailedError as failure:  # Another process may have taken its time or memory.
                failure.flags = await self._flags_during(bill[first][0])
                raise
            flags = await self._flags_during(bill[-1][0])
            if not (repeats_left and self._may_pass(flags)):
                break
            await asyncio.sleep(_COOL_DOWN_S)
        return replace(timings, flags=flags)
