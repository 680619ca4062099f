"""Has the workers perform steps on one device, and works out what the steps cost."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from trimfleet.agent.cache import Cache, DamageError, Hold
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.devices import gpu_compiler
from trimfleet.agent.executors.gathering import Gathering
from trimfleet.agent.meters.accountant import BaseAccountant
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.protocol import Ending, Reply
from trimfleet.agent.workers.steps import RunWindow, Timings
from trimfleet.core.cost import Cost, EnergySource, Objective, Payer, Phase
from trimfleet.core.device import Device, Gpu
from trimfleet.core.errors import BadInputError, TrimfleetError, UnsuitableHostError, error_for
from trimfleet.core.model import Roofline
from trimfleet.core.trial import Calibration, Limits, Outcome

Answer = TypeVar("Answer")
_OUTCOMES = {
    Ending.INVALID: Outcome.INVALID,
    Ending.WRONG: Outcome.WRONG_RESULT,
    Ending.TIMEOUT: Outcome.TIMEOUT,
    Ending.OUT_OF_MEMORY: Outcome.OUT_OF_MEMORY,
    Ending.KILLED: Outcome.OUT_OF_MEMORY,
}
# The linker and LLVM report these in text alone. No candidate causes one.
_HOST_ERRORS = tuple(
    map(
        os.strerror,
        (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ESTALE, errno.ENFILE),
    )
)
# The system may kill any process once. A step that it kills this often needs too much memory.
_MOST_KILLS = 3
_FLAGS = {Ending.TIMEOUT: "--trial-timeout", Ending.OUT_OF_MEMORY: "--trial-memory"}

Bill = list[tuple[Reply, bool]]
"""The steps taken for one request, each with whether it was a timed one."""


class StepFailedError(Exception):
    """A step that did not end well, with the outcome and flags that a trial would get for that."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.flags: tuple[str, ...] = ()


@contextlib.contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """For steps that are no trial, so that their failure is the call's."""
    try:
        yield
    except StepFailedError as failure:
        raise TrimfleetError(f"{problem}: {failure}") from None


def lenient(limits: Limits) -> Limits:
    """For work that is not on trial, which a tight limit on candidates should not stop."""
    usual = Limits()
    return Limits(
        max(limits.timeout_s, usual.timeout_s), max(limits.memory_bytes, usual.memory_bytes)
    )


class Executor:
    """Performs steps on one device, and accounts for their time and energy.

    `host_faults` counts the steps that found something missing on the host. Steps that are not
    timed keep to `build_cores`. `on_cost` hears of every cost, and `on_unanswered` of those that
    no answer will carry.
    """

    def __init__(
        self,
        config: AgentConfig,
        device: Device,
        workers: Workers,
        cache: Cache,
        accountant: BaseAccountant,
    ) -> None:
        self.config, self.device, self.cache = config, device, cache
        self.accountant, self._workers = accountant, workers
        self.host_faults, self.gathering = 0, Gathering()
        self.build_cores = device.cores
        self.on_cost: Callable[[Cost], None] = lambda _: None
        self.on_unanswered: Callable[[Payer, Cost], None] = lambda *_: None
        self._charging: set[asyncio.Task[None]] = set()
        self._rooflines: dict[tuple[int, int], Roofline] = {}

    def threads(self, wanted: int) -> int:
        if not 0 <= wanted <= self.device.threads:
            raise BadInputError(
                f"{wanted} threads were asked for, but the device has {self.device.threads}"
            )
        return wanted or self.device.threads

    def capped(self, limits: Limits) -> Limits:
        return Limits(limits.timeout_s, min(limits.memory_bytes, int(self.config.memory or 2**62)))

    async def _checked_reply(self, step: steps.AnyStep, limits: Limits, bill: Bill) -> Reply:
        """Raises if the cache or the host was at fault, so that the step is never blamed."""
        uuid = self.device.id if self.device.gpu and step.timed else ""
        cores = self.device.cores if step.timed else self.build_cores
        reads, result = list(map(Path, dict.fromkeys(step.reads()))), step.result()

        def add_to_bill(reply: Reply) -> None:
            bill.append((reply, step.timed))

        with self.cache.checking(reads, Path(result) if result else None) as check:
            reply = await self._workers.perform(step, cores, self.capped(limits), uuid, add_to_bill)
            add_to_bill(reply)
            await check(reply.made if reply.ending is Ending.DONE else "")
        if reply.ending is Ending.LOST_FOLDER:
            raise DamageError
        if reply.ending is Ending.FAILED and any(text in reply.message for text in _HOST_ERRORS):
            raise UnsuitableHostError(f"{reply.message}. Check the disk of {self.cache.scratch}.")
        return reply

    def _with_advice(self, reply: Reply, step: steps.AnyStep, limits: Limits) -> str:
        """The message of a step that failed, and what raises a limit that it passed."""
        if reply.ending is Ending.OUT_OF_MEMORY and self.capped(limits) != limits:
            return f"{reply.message}; `memory` in the agent's config raises the limit"
        if reply.ending in _FLAGS and step.takes_trial_limits:
            said = f"{reply.message}; {_FLAGS[reply.ending]} raises the limit"
            if isinstance(step, steps.Lower | steps.Narrow) and step.ranges:
                said += ". Or narrow the ranges, since the model is checked at their ends"
            return said
        return reply.message

    async def perform(
        self, step: steps.AnyStep, limits: Limits, bill: Bill, answer: type[Answer]
    ) -> Answer:
        for _ in range(_MOST_KILLS):
            reply = await self._checked_reply(step, limits, bill)
            if reply.ending is not Ending.KILLED:
                break
        failed = Outcome.COMPILE_ERROR if isinstance(step, steps.Build) else Outcome.RUNTIME_ERROR
        if reply.ending is Ending.REFUSED:
            self.host_faults += reply.reason == UnsuitableHostError.reason
            raise error_for(reply.reason, reply.message)
        if reply.ending is not Ending.DONE:
            outcome = _OUTCOMES.get(reply.ending, failed)
            raise StepFailedError(outcome, self._with_advice(reply, step, limits))
        try:
            return msgspec.json.decode(reply.value, type=answer)
        except msgspec.DecodeError as error:
            raise StepFailedError(
                failed, f"the child process's answer is garbled: {error}"
            ) from None

    async def settle(self, bill: Bill) -> Cost:
        """Once, after the last step: the meters' next sample is then waited for only once."""
        await self.accountant.caught_up()
        shared = (Phase.BUILD, 1 / len(self.device.cores))
        costs = (
            self.accountant.cost_of(reply, *((Phase.RUN, 1) if timed else shared))
            for reply, timed in bill
        )
        build_s = shared[1] * sum(reply.wall_s for reply, timed in bill if not timed)
        self.on_cost(total := sum(costs, Cost(build_s=build_s)))
        return total

    @contextlib.contextmanager
    def billing(self, payer: Payer | None) -> Iterator[Bill]:
        """Around a request's work, whose last wait must be for `settle`.

        If the work is cancelled or fails before that, the `payer` is charged for the steps so far.
        """
        bill: Bill = []
        try:
            yield bill
        except BaseException:
            if bill:
                # Not awaited, since the meters' next sample must not hold up a cancel.
                task = asyncio.create_task(self._charge(payer, bill))
                self._charging.add(task)
                task.add_done_callback(self._charging.discard)
            raise

    async def _charge(self, payer: Payer | None, bill: Bill) -> None:
        cost = await self.settle(bill)
        if payer:
            self.on_unanswered(payer, cost)

    async def per_run(
        self, windows: Sequence[Sequence[RunWindow]]
    ) -> list[tuple[float, float | None]]:
        """Seconds and joules for one run, from each list of windows."""
        await self.accountant.caught_up()
        return [
            (
                sum(w.ended - w.began for w in each) / sum(w.runs for w in each),
                self.accountant.joules_per_run(each, len(self.device.cores)),
            )
            for each in windows
        ]

    async def energy_mj(self, windows: Sequence[RunWindow]) -> tuple[float | None, EnergySource]:
        """Of one run, and where that figure comes from."""
        joules = (await self.per_run([windows]))[0][1] if windows else None
        return (1e3 * joules, self.accountant.source) if joules else (None, EnergySource.ABSENT)

    def meters(self, objective: Objective) -> bool:
        """Whether the objective needs energy, and a real meter can give it."""
        return (
            objective is not Objective.LATENCY and self.accountant.source is EnergySource.MEASURED
        )

    def compiler(self, gpu: Gpu | None) -> str:
        return gpu_compiler() if gpu else self.device.compiler

    async def time(self, run: steps.Run, limits: Limits, bill: Bill) -> Timings:
        if run.for_energy:  # The windows take the same time whatever the kernel.
            limits = replace(limits, timeout_s=limits.timeout_s + 4 * run.window_s)
        return await self.perform(run, limits, bill, Timings)

    async def roofline(self, threads: int, weight_bytes: int, bill: Bill) -> Roofline | None:
        """Kept for models of about that size. None for a GPU, or if it cannot be measured."""
        key = (self.threads(threads), 4 ** (weight_bytes.bit_length() // 2))
        if key not in self._rooflines and not self.device.gpu:
            step = steps.MeasureRoofline(self.device.cpu, *key, extensions=self.device.extensions)
            with contextlib.suppress(StepFailedError):
                self._rooflines[key] = await self.cache.use(
                    lambda _: self.perform(step, Limits(), bill, Roofline)
                )
        return self._rooflines.get(key)

    async def _time_standard(self, hold: Hold, bill: Bill) -> Calibration:
        step = steps.Calibrate(self.device.cpu, self.device.threads)
        return await self.perform(step, Limits(), bill, Calibration)

    async def calibrate(self) -> Calibration:
        with failing_as("the calibration kernel failed"):
            return await self.cache.use(lambda hold: self._time_standard(hold, []))
