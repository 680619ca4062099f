"""One device, as a place where the workers perform steps and where those are paid for."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.devices import gpu_compiler
from trimfleet.agent.meters.accountant import BaseAccountant
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.steps import Ending, Reply, Timings, Window
from trimfleet.core.cost import Cost, EnergySource, Objective, Phase
from trimfleet.core.device import Device, Gpu
from trimfleet.core.errors import BadInputError, TrimfleetError, error_for
from trimfleet.core.model import Roofline
from trimfleet.core.trial import Calibration, Limits, Outcome

Answer = TypeVar("Answer")
_OUTCOMES = {
    Ending.INVALID: Outcome.INVALID,
    Ending.WRONG: Outcome.WRONG_RESULT,
    Ending.TIMEOUT: Outcome.TIMEOUT,
    Ending.OUT_OF_MEMORY: Outcome.OUT_OF_MEMORY,
}

Bill = list[tuple[Reply, bool]]
"""The steps taken for one request, each with whether it was a timed one."""


class StepFailedError(Exception):
    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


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


class Bench:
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
        self._rooflines: dict[tuple[int, int], Roofline] = {}

    def threads(self, wanted: int) -> int:
        if not 0 <= wanted <= self.device.threads:
            raise BadInputError(
                f"{wanted} threads were asked for, but the device has {self.device.threads}"
            )
        return wanted or self.device.threads

    def capped(self, limits: Limits) -> Limits:
        return Limits(limits.timeout_s, min(limits.memory_bytes, int(self.config.memory or 2**62)))

    async def perform(
        self, step: steps.Step, limits: Limits, bill: Bill, answer: type[Answer]
    ) -> Answer:
        uuid = self.device.id if self.device.gpu and step.timed else ""
        reply = await self._workers.perform(step, self.device.cores, self.capped(limits), uuid)
        bill.append((reply, step.timed))
        failed = Outcome.COMPILE_ERROR if isinstance(step, steps.Build) else Outcome.RUNTIME_ERROR
        if reply.ending is Ending.REFUSED:
            raise error_for(reply.reason, reply.message)
        if reply.ending is not Ending.DONE:
            raise StepFailedError(_OUTCOMES.get(reply.ending, failed), reply.message)
        try:
            return msgspec.json.decode(reply.value, type=answer)
        except msgspec.DecodeError as error:
            raise StepFailedError(failed, f"its answer is garbled: {error}") from None

    async def settle(self, bill: Bill) -> Cost:
        """Once, after the last step: the meters' next sample is then waited for only once."""
        await self.accountant.caught_up()
        shared = (Phase.BUILD, 1 / len(self.device.cores))
        costs = (
            self.accountant.cost_of(reply, *((Phase.RUN, 1) if timed else shared))
            for reply, timed in bill
        )
        return sum(costs, Cost(build_s=shared[1] * sum(r.wall_s for r, timed in bill if not timed)))

    async def per_run(
        self, windows: Sequence[Sequence[Window]]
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

    def meters(self, objective: Objective) -> bool:
        """Whether the objective needs energy, and a real meter can give it."""
        return (
            objective is not Objective.LATENCY and self.accountant.source is EnergySource.MEASURED
        )

    def compiler(self, gpu: Gpu | None) -> str:
        return gpu_compiler() if gpu else self.device.compiler

    async def time(self, run: steps.Run, limits: Limits, bill: Bill) -> Timings:
        return await self.perform(run, limits, bill, Timings)

    async def roofline(self, threads: int, weight_bytes: int, bill: Bill) -> Roofline | None:
        """Kept for models of about that size. None for a GPU, or if it cannot be measured."""
        key = (self.threads(threads), 4 ** (weight_bytes.bit_length() // 2))
        if key not in self._rooflines and not self.device.gpu:
            step = steps.MeasureRoofline(self.device.cpu, *key)
            with contextlib.suppress(StepFailedError):
                self._rooflines[key] = await self.perform(step, Limits(), bill, Roofline)
        return self._rooflines.get(key)

    async def _time_standard(self, bill: Bill) -> Calibration:
        step = steps.Calibrate(self.device.cpu, self.device.threads)
        return await self.perform(step, Limits(), bill, Calibration)

    async def calibrate(self) -> Calibration:
        with failing_as("the calibration kernel failed"):
            return await self._time_standard([])
