"""The three purposes of `Evaluate`: to time a whole model, to assess it, or to deliver it."""

import asyncio
import math
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trimfleet.agent.cache import DamageError, Hold
from trimfleet.agent.executors.analysis import ModelCall, gpu_of, imported
from trimfleet.agent.executors.builds import all_built, build
from trimfleet.agent.executors.executor import Answer, Bill, Executor, StepFailedError, lenient
from trimfleet.agent.executors.model_files import limits_for, weights_of
from trimfleet.agent.executors.versions import VersionFinder
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.steps import Built, BuiltModel
from trimfleet.core.cost import Objective
from trimfleet.core.device import Gpu, gpu_class
from trimfleet.core.errors import BadInputError
from trimfleet.core.model import Evaluation, Selection
from trimfleet.core.system import seals
from trimfleet.core.system.files import digest_of
from trimfleet.core.trial import Outcome
from trimfleet.core.versions import VersionOffer

_MAX_SELECTIONS, _CLEARLY_LESS = 8, 0.98


class EvaluateCall(ModelCall, frozen=True):
    """An `EvaluateRequest`, without the flags that choose its purpose.

    With `versions`, the purpose is served for the model with those of them that win.
    """

    selections: tuple[Selection, ...]
    objective: Objective = Objective.LATENCY
    versions: VersionOffer | None = None


@dataclass(frozen=True)
class Evaluator:
    """One call's model, with its kernels built. Each public method is one purpose of the call.

    A model for an absent GPU cannot run here, so its first selection is only linked.
    """

    executor: Executor
    call: EvaluateCall
    model: BuiltModel
    bill: Bill

    async def time(self) -> Evaluation:
        """Checks each selection, and times the best."""
        return await self._measure(steps.TimeModel)

    async def assess(self) -> Evaluation:
        """As `time`, on every sample. It also finds what is wrong or slow, and what could gain."""
        return await self._measure(steps.AssessModel)

    async def deliver(self) -> Evaluation:
        """Writes the best selection's files as blobs, checked and timed beside ONNX Runtime."""
        scratch = self.executor.cache.scratch
        # The folder goes with the call, so that a child that outlasts it delivers nothing.
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            out = Path(folder, "model")
            if _absent_gpu(self.executor, self.call):
                return await self._deliver_unchecked(out)
            return await self._deliver(out)

    async def _perform(
        self,
        kind: Callable[..., steps.AnyStep],
        model: BuiltModel,
        answer: type[Answer],
        **fields: Any,
    ) -> Answer:
        executor, call = self.executor, self.call
        threads, gpu = executor.threads(call.threads), gpu_of(executor, call)
        step = kind(executor.device.cpu, threads, model, gpu=gpu, **fields)
        limits = limits_for([model.source, *model.weights], call.limits)
        return await executor.perform(step, limits, self.bill, answer)

    async def _least_energy(self) -> int:
        """The child runs each selection. It cannot see the meters, so the choice is made here."""
        window_s = self.executor.accountant.window_s
        windows = await self._perform(
            steps.MeterModel, self.model, list[list[steps.RunWindow]], window_s=window_s
        )
        scores = [
            (joules or math.inf) * (seconds if self.call.objective is Objective.EDP else 1)
            for seconds, joules in await self.executor.per_run(windows)
        ]
        return scores.index(min(scores)) if min(scores) < _CLEARLY_LESS * scores[0] else 0

    async def _finalists(self) -> tuple[int, BuiltModel]:
        """The selections of which the fastest wins, and the index of the first of them.

        Those are all, unless the objective needs energy. Then only the meters' choice is left.
        """
        if len(self.model.selections) > 1 and self.executor.meters(self.call.objective):
            first = await self._least_energy()
            return first, self.model.only(first)
        return 0, self.model

    async def _measure(self, kind: type[steps.TimeModel | steps.AssessModel]) -> Evaluation:
        if _absent_gpu(self.executor, self.call):
            return await self._perform(steps.LinkUnchecked, self.model, Evaluation)
        first, finalists = await self._finalists()
        found = await self._perform(kind, finalists, Evaluation)
        return replace(found, chosen=first + found.chosen)

    async def _deliver_unchecked(self, out: Path) -> Evaluation:
        found = await self._perform(steps.DeliverUnchecked, self.model, Evaluation, out=str(out))
        return replace(found, files=await _adopt(self.executor, out))

    async def _deliver(self, out: Path) -> Evaluation:
        chosen, finalists = await self._finalists()
        fields, placement = {"out": str(out), "window_s": self.executor.accountant.window_s}, None
        fields["precision"] = self.call.options.on_tensor_cores
        while True:
            done = await self._perform(
                steps.Deliver, finalists, steps.Delivered, **fields, placement=placement
            )
            chosen += done.evaluation.chosen
            if done.placement is None:
                break
            finalists, placement = self.model.only(chosen), done.placement
        files = await _adopt(self.executor, out)
        energy_mj, source = await self.executor.energy_mj(done.windows)
        return replace(
            done.evaluation, chosen=chosen, files=files, energy_mj=energy_mj, energy_source=source
        )


Purpose = Callable[[Evaluator], Awaitable[Evaluation]]
"""`Evaluator.time`, `Evaluator.assess` or `Evaluator.deliver`."""


def _absent_gpu(executor: Executor, call: EvaluateCall) -> Gpu | None:
    gpu = gpu_of(executor, call)
    return None if gpu == executor.device.gpu else gpu


async def _adopt(executor: Executor, folder: Path) -> dict[str, str]:
    """Makes blobs of a delivered model's files, and returns their digests by name."""
    files = await asyncio.to_thread(
        lambda: {f.name: digest_of(f) for f in sorted(folder.iterdir())}
    )
    if not seals.is_sealed_as(folder, seals.digest_of_listing(files)):
        raise DamageError
    for name, digest in files.items():
        executor.cache.await_call(digest)
        executor.cache.blobs.adopt(folder / name, digest)
    return files


async def _build_all(
    executor: Executor,
    hold: Hold,
    call: EvaluateCall,
    definitions: Mapping[str, bytes],
    selection: Selection,
    bill: Bill,
) -> tuple[Built, ...]:
    if sorted(c.workload for c in selection.candidates) != sorted(definitions):
        raise BadInputError("a selection needs exactly one candidate for each of the tasks")
    threads, limits = executor.threads(call.threads), lenient(call.limits)
    gpu = gpu_of(executor, call)
    builds = (
        build(executor, hold, definitions[c.workload], c, threads, limits, bill, gpu=gpu)
        for c in selection.candidates
    )
    return tuple(await all_built(builds))


async def _built_model(
    executor: Executor, hold: Hold, call: EvaluateCall, bill: Bill
) -> BuiltModel:
    device_class = executor.device.device_class(executor.threads(call.threads))
    source, weights = str(hold.blob(call.source.blob)), weights_of(hold, call.source)
    lowered, definitions = await imported(executor, hold, call, bill)
    built = [
        await _build_all(executor, hold, call, definitions, each, bill) for each in call.selections
    ]
    # The child seals and verifies the files in this one, since it adds to them.
    prepared = hold.entry("prepared", call.source)
    prepared.mkdir(exist_ok=True)
    if absent := _absent_gpu(executor, call):
        device_class = gpu_class(absent, executor.compiler(absent))
    return BuiltModel(source, weights, str(lowered), str(prepared), device_class, tuple(built))


async def _with_versions(
    evaluator: Evaluator, hold: Hold, purpose: Purpose, offer: VersionOffer
) -> Evaluation:
    executor, call, bill = evaluator.executor, evaluator.call, evaluator.bill
    _, definitions = await imported(executor, hold, call, bill)
    finder = VersionFinder(executor, hold, call, definitions, bill)
    model, versions = await finder.find(evaluator.model, offer)
    found = await purpose(Evaluator(executor, call, model, bill)) if versions.kept else Evaluation()
    return replace(found, versions=versions)


async def evaluate(
    executor: Executor, call: EvaluateCall, purpose: Purpose, bill: Bill
) -> Evaluation:
    """Builds the selections' kernels for the purpose. A step that fails becomes the `problem`."""
    if not 1 <= len(call.selections) <= _MAX_SELECTIONS:
        raise BadInputError(f"give from 1 to {_MAX_SELECTIONS} selections")
    if call.versions and (len(call.selections) > 1 or gpu_of(executor, call)):
        raise BadInputError("kernel versions need exactly one selection, and a CPU")

    async def attempt(hold: Hold) -> Evaluation:
        try:
            model = await _built_model(executor, hold, call, bill)
            evaluator = Evaluator(executor, call, model, bill)
            if call.versions:
                return await _with_versions(evaluator, hold, purpose, call.versions)
            return await purpose(evaluator)
        except StepFailedError as failure:
            problem = f"{failure.outcome.replace('_', ' ')}: {failure}"
            return Evaluation(problem, wrong=failure.outcome is Outcome.WRONG_RESULT)

    return await executor.cache.use(attempt)
