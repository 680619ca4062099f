"""One device's work on kernels, as steps for the workers: build, measure, calibrate."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.devices import gpu_compiler
from trimfleet.agent.meters.accountant import BaseAccountant
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.steps import Built, Ending, Reply, Timings, Window
from trimfleet.core.cost import Cost, EnergySource, Objective, Phase
from trimfleet.core.device import Cpu, Device, Gpu
from trimfleet.core.errors import BadInputError, TrimfleetError, error_for
from trimfleet.core.history import Code
from trimfleet.core.host import INSTRUCTION_SETS
from trimfleet.core.model import Roofline
from trimfleet.core.space import Candidate
from trimfleet.core.trial import Attempt, Calibration, Limits, Measurement, Outcome, Purpose, Trial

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

    def _capped(self, limits: Limits) -> Limits:
        return Limits(limits.timeout_s, min(limits.memory_bytes, int(self.config.memory or 2**62)))

    async def perform(self, step: steps.Step, limits: Limits, bill: Bill, answer: Any) -> Any:
        uuid = self.device.id if self.device.gpu and step.timed else ""
        reply = await self._workers.perform(step, self.device.cores, self._capped(limits), uuid)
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

    async def build(
        self,
        definition: bytes,
        candidate: Candidate,
        threads: int,
        limits: Limits,
        bill: Bill,
        cpu: Cpu | None = None,
        gpu: Gpu | None = None,
    ) -> Built:
        """By default for this device."""
        cpu, gpu = cpu or self.device.cpu, gpu or self.device.gpu
        path = self.cache.entry("o", definition, candidate, cpu, gpu, threads, self.compiler(gpu))
        built = Built(candidate, str(path))
        if not path.exists():
            step = steps.Build(cpu, threads, definition, built, gpu=gpu)
            await self.perform(step, limits, bill, None)
        return built

    def compiler(self, gpu: Gpu | None) -> str:
        return gpu_compiler() if gpu else self.device.compiler

    async def build_blob(self, attempt: Attempt, cpu: Cpu, gpu: Gpu | None) -> str:
        if cpu.isa not in INSTRUCTION_SETS:
            raise BadInputError(f"{cpu.isa!r} is none of {', '.join(INSTRUCTION_SETS)}")
        threads = max(0, attempt.conditions.threads) or self.device.threads
        built = await self.build(
            attempt.definition, attempt.candidate, threads, attempt.limits, [], cpu, gpu
        )
        return self.cache.blobs.add(Path(built.path).read_bytes())

    async def code(self, attempt: Attempt, gpu: Gpu | None) -> Code:
        threads = self.threads(attempt.conditions.threads)
        what = (attempt.definition, attempt.candidate)
        step = steps.ShowCode(self.device.cpu, threads, *what, gpu=gpu or self.device.gpu)
        try:
            code: Code = await self.perform(step, Limits(), [], Code)
        except StepFailedError as failure:
            raise TrimfleetError(f"the candidate does not build: {failure}") from None
        return code

    async def _run(self, attempt: Attempt, prebuilt: Path | None, bill: Bill) -> Timings:
        definition, limits, rival = attempt.definition, attempt.limits, None
        threads = self.threads(attempt.conditions.threads)
        if prebuilt:
            kernel = Built(attempt.candidate, str(prebuilt))
        else:
            kernel = await self.build(definition, attempt.candidate, threads, limits, bill)
        if attempt.rival:
            rival = await self.build(definition, attempt.rival, threads, lenient(limits), bill)
        reference = str(self.cache.entry("npy", definition))
        footprint = attempt.conditions.footprint_bytes
        for_energy = self.meters(attempt.conditions.objective)
        run = steps.Run(
            self.device.cpu,
            threads,
            definition,
            kernel,
            rival,
            footprint,
            reference,
            for_energy,
            gpu=self.device.gpu,
        )
        timings = await self.time(run, limits, bill)
        timings.measurements.extend(await self._energy_measurement(timings.windows))
        return timings

    async def time(self, run: steps.Run, limits: Limits, bill: Bill) -> Timings:
        timings: Timings = await self.perform(run, limits, bill, Timings)
        return timings

    async def _energy_measurement(self, windows: list[list[Window]]) -> list[Measurement]:
        figures = await self.per_run(windows) if windows else []
        known = [(seconds, joules) for seconds, joules in figures if joules]
        if not known or len(known) < len(figures):
            return []
        (seconds, joules), (rival_s, rival_j) = known[0], known[-1]
        runs, alone = sum(window.runs for window in windows[0]), len(known) == 1
        ratio, energy_ratio = (None, None) if alone else (seconds / rival_s, joules / rival_j)
        return [Measurement(Purpose.ENERGY, 1e6 * seconds, runs, ratio, 1e6 * joules, energy_ratio)]

    async def measure(self, attempt: Attempt, prebuilt: Path | None = None) -> Trial:
        """Raises for the host's or the caller's faults; the candidate's make a failed trial."""
        bill: Bill = []
        outcome, error = Outcome.OK, ""
        try:
            timings = await self._run(attempt, prebuilt, bill)
        except StepFailedError as failure:
            timings, outcome, error = Timings([]), failure.outcome, str(failure)
        return Trial(
            candidate=attempt.candidate,
            outcome=outcome,
            conditions=attempt.conditions,
            limits=self._capped(attempt.limits),
            agent=self.config.own_name(),
            error=error,
            measurements=tuple(timings.measurements),
            rival=attempt.rival,
            cost=await self.settle(bill),
            resources=timings.resources,
            flags=timings.flags,
        )

    async def roofline(self, threads: int, weight_bytes: int, bill: Bill) -> Roofline | None:
        """Kept for models of about that size. None for a GPU, or if it cannot be measured."""
        key = (self.threads(threads), 4 ** (weight_bytes.bit_length() // 2))
        if key not in self._rooflines and not self.device.gpu:
            step = steps.MeasureRoofline(self.device.cpu, *key)
            with contextlib.suppress(StepFailedError):
                self._rooflines[key] = await self.perform(step, Limits(), bill, Roofline)
        return self._rooflines.get(key)

    async def calibrate(self) -> Calibration:
        step = steps.Calibrate(self.device.cpu, self.device.threads)
        try:
            calibration: Calibration = await self.perform(step, Limits(), [], Calibration)
        except StepFailedError as failure:
            raise TrimfleetError(f"the calibration kernel failed: {failure}") from None
        return calibration
