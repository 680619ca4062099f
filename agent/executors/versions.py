"""Builds, times and checks the candidates that are offered as versions of a model's kernels."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from trimfleet.agent.cache import Hold
from trimfleet.agent.executors.analysis import ModelCall
from trimfleet.agent.executors.builds import all_built, build
from trimfleet.agent.executors.executor import Bill, Executor, StepFailedError, lenient
from trimfleet.agent.executors.model_files import limits_for
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.steps import Built, BuiltModel, TimedVersions
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Versions
from trimfleet.core.space import Candidate
from trimfleet.core.versions import MOST_OFFERED, MOST_VERSIONS, VersionOffer, VersionsKept


def _greatest_gain(profiles: Iterable[Versions]) -> float:
    gains = (
        1 - took / own
        for each in profiles
        for version in each.kept
        for rows in zip(version.seconds, each.kept[0].seconds, strict=True)
        for took, own in zip(*rows, strict=True)
    )
    return max(gains, default=0.0)


@dataclass(frozen=True)
class VersionFinder:
    """Finds which of an offer's candidates a model keeps. `definitions` are by workload."""

    executor: Executor
    hold: Hold
    call: ModelCall
    definitions: Mapping[str, bytes]
    bill: Bill

    @property
    def _threads(self) -> int:
        return self.executor.threads(self.call.threads)

    async def _built(self, candidate: Candidate) -> Built | None:
        """None if its sketch declines it, or if it does not compile."""
        what = self.definitions[candidate.workload], candidate, self._threads
        try:
            return await build(self.executor, self.hold, *what, self.call.limits, self.bill)
        except StepFailedError:
            return None

    async def _build_all(self, offer: VersionOffer) -> list[Built]:
        distinct = {(each.workload, each.key): each for each in offer.candidates}
        return await all_built(map(self._built, distinct.values()))

    async def _is_sound(self, kernel: Built) -> bool:
        """By the check that every trial has, in a child of its own."""
        definition = self.definitions[kernel.candidate.workload]
        reference = str(self.hold.entry("npy", definition))
        run = steps.Run(
            self.executor.device.cpu, self._threads, definition, kernel, None, 0, reference
        )
        try:
            await self.executor.time(run, lenient(self.call.limits), self.bill)
        except StepFailedError:
            return False
        return True

    async def _time(self, model: BuiltModel, kernels: list[Built], most: int) -> TimedVersions:
        device, model = self.executor.device, replace(model, versions=tuple(kernels))
        step = steps.TimeVersions(device.cpu, self._threads, model, most, device.threads)
        limits = limits_for([model.source, *model.weights], self.call.limits)
        return await self.executor.perform(step, limits, self.bill, TimedVersions)

    async def _timed(self, model: BuiltModel, kernels: list[Built], most: int) -> TimedVersions:
        """One kernel's crash ends the timing of all. The sound ones are then timed again."""
        try:
            return await self._time(model, kernels, most)
        except StepFailedError:
            sound = [each for each in kernels if await self._is_sound(each)]
            if sound == kernels:
                raise
        found, wrong = await self._time(model, sound, most), len(kernels) - len(sound)
        return replace(found, timed=found.timed + wrong, wrong=found.wrong + wrong)

    def _validate(self, offer: VersionOffer) -> None:
        workloads = [each.workload for each in offer.candidates]
        if not 1 <= offer.most <= MOST_VERSIONS:
            raise BadInputError(f"a workload keeps from 1 to {MOST_VERSIONS} versions")
        if not self.definitions.keys() >= set(workloads):
            raise BadInputError("a version is offered for a workload that the model lacks")
        if any(workloads.count(each) > MOST_OFFERED for each in self.definitions):
            raise BadInputError(f"offer at most {MOST_OFFERED} versions for a workload")

    async def find(self, model: BuiltModel, offer: VersionOffer) -> tuple[BuiltModel, VersionsKept]:
        """The model with the versions that won and are right, and what came of the offer."""
        self._validate(offer)
        found = await self._timed(model, await self._build_all(offer), offer.most)
        kept, profiles = list[Built](), {}
        for symbol, profile in found.profiles.items():
            own, *others = profile.kept
            pairs = zip(found.kept[symbol], others, strict=True)
            sound = [(built, version) for built, version in pairs if await self._is_sound(built)]
            kept += (built for built, _ in sound)
            profiles[symbol] = dataclasses.replace(profile, kept=(own, *(v for _, v in sound)))
        return replace(model, versions=tuple(kept), profiles=profiles), VersionsKept(
            kernels=len(profiles),
            with_versions=sum(len(each.kept) > 1 for each in profiles.values()),
            timed=found.timed,
            kept=len(kept),
            wrong=found.wrong + sum(map(len, found.kept.values())) - len(kept),
            greatest_gain=_greatest_gain(profiles.values()),
        )
