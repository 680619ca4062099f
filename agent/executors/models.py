"""One device's work on whole models: analyze, evaluate and exercise."""

import asyncio
import functools
import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trimfleet.agent.cache import DamageError, Hold
from trimfleet.agent.executors.candidates import build
from trimfleet.agent.executors.executor import Bill, Executor, StepFailedError, failing_as, lenient
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.steps import Built
from trimfleet.core.cost import EnergySource, Objective
from trimfleet.core.device import Gpu, absent_gpu, gpu_class
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import require_runnable
from trimfleet.core.model import (
    Analysis,
    Evaluation,
    LeftOut,
    Options,
    Performance,
    Selection,
    Source,
)
from trimfleet.core.precision import Narrowing
from trimfleet.core.system import seals
from trimfleet.core.system.files import digest_of
from trimfleet.core.text.units import parse_target
from trimfleet.core.trial import Limits, Outcome

# A whole model may take this many times a candidate's time, and this many copies of its weights.
_MODEL_TIMEOUTS, _MODEL_COPIES = 20, 12
_MAX_SELECTIONS, _CLEARLY_LESS = 8, 0.98


class AnalyzeCall(msgspec.Struct, frozen=True, kw_only=True):
    """Mirrors `AnalyzeRequest`."""

    source: Source
    threads: int
    options: Options = msgspec.field(default_factory=Options)
    limits: Limits = msgspec.field(default_factory=Limits)
    left_out: LeftOut = LeftOut()
    narrowing: Narrowing = Narrowing()
    offers: bool = False


class EvaluateCall(AnalyzeCall, frozen=True):
    """Mirrors `EvaluateRequest`."""

    selections: tuple[Selection, ...]
    deliver: bool
    objective: Objective = Objective.LATENCY
    assess: bool = False


def _gpu(executor: Executor, call: AnalyzeCall) -> Gpu | None:
    """The device's own, or an absent one of the architecture that was asked for."""
    if executor.device.gpu or parse_target(call.options.target) == "cpu":
        return executor.device.gpu
    if not call.options.arch:
        raise BadInputError(
            f"{executor.device.id} is no GPU. Name an architecture, as in cuda:sm_90."
        )
    return absent_gpu(call.options.arch)


def _lowering_key(executor: Executor, call: AnalyzeCall) -> tuple[object, ...]:
    """What the lowered model depends on."""
    gpu, reduced = _gpu(executor, call), call.options.reduced_precision
    made_for = (executor.device.cpu.isa, gpu and gpu.arch, executor.compiler(gpu))
    return call.source, reduced, call.options.space, call.left_out, call.narrowing, made_for


def _weights(hold: Hold, source: Source) -> tuple[str, ...]:
    return tuple(str(hold.blob(digest)) for digest in source.weights)


def located(hold: Hold, files: Mapping[str, str]) -> dict[str, str]:
    """A tuned model's files: from their digests to their paths, by name."""
    require_runnable(files)
    return {name: str(hold.blob(digest)) for name, digest in files.items()}


def limits_for(files: Iterable[str | Path], trial: Limits) -> Limits:
    trial = lenient(trial)
    memory_bytes = trial.memory_bytes + _MODEL_COPIES * sum(map(os.path.getsize, files))
    return Limits(_MODEL_TIMEOUTS * trial.timeout_s, memory_bytes)


async def analyze(executor: Executor, call: AnalyzeCall, bill: Bill) -> Analysis:
    return await executor.cache.use(lambda hold: _analyze(executor, hold, call, bill))


async def _analyze(executor: Executor, hold: Hold, call: AnalyzeCall, bill: Bill) -> Analysis:
    key = _lowering_key(executor, call)
    model, lowered = hold.blob(call.source.blob), hold.entry("lowered", *key)
    step = (steps.Narrow if call.offers else steps.Lower)(
        cpu=executor.device.cpu,
        extensions=executor.device.extensions,
        gpu=_gpu(executor, call),
        threads=executor.threads(call.threads),
        model=str(model),
        shapes=call.source.shapes,
        options=call.options,
        max_nodes=executor.config.max_nodes,
        lowered="" if call.offers else str(lowered),
        weights=_weights(hold, call.source),
        sample=call.source.sample and str(hold.blob(call.source.sample)),
        exposed=call.source.exposed,
        left_out=call.left_out,
        calibration=call.source.calibration and str(hold.blob(call.source.calibration)),
        narrowing=call.narrowing,
        ranges=call.source.ranges,
        usual=call.source.usual,
    )
    limits = limits_for([model, *step.weights, *filter(None, [step.calibration])], call.limits)
    perform = functools.partial(executor.perform, step, limits, bill, Analysis)
    if call.offers:
        with failing_as("choosing the narrow layers failed"):
            return await perform()
    with failing_as("importing the model failed"):
        # With the folder there already, the step only reads it.
        analysis = await hold.make(lowered, perform) or await perform()
    definitions = {task.workload: task.definition for task in analysis.tasks}
    seals.write_sealed(hold.entry("definitions", *key), msgspec.json.encode(definitions))
    return analysis


async def _imported(
    executor: Executor, hold: Hold, call: AnalyzeCall, bill: Bill
) -> tuple[Path, dict[str, bytes]]:
    """The lowered model's folder, and its definitions by workload. Imports it again if need be."""
    key = _lowering_key(executor, call)
    lowered = hold.entry("lowered", *key)
    cached = seals.read_sealed(hold.entry("definitions", *key))
    is_sound = await asyncio.to_thread(seals.is_sound, lowered)
    if cached and is_sound:
        return lowered, msgspec.json.decode(cached, type=dict[str, bytes])
    analysis = await _analyze(executor, hold, call, bill)
    return lowered, {task.workload: task.definition for task in analysis.tasks}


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
    threads, limits, gpu = (
        executor.threads(call.threads),
        lenient(call.limits),
        _gpu(executor, call),
    )
    builds = (
        build(executor, hold, definitions[c.workload], c, threads, limits, bill, gpu=gpu)
        for c in selection.candidates
    )
    results = await asyncio.gather(*builds, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return tuple(result for result in results if isinstance(result, Built))


async def _least_energy(
    executor: Executor, step: steps.Evaluate, call: EvaluateCall, limits: Limits, bill: Bill
) -> int:
    """The child cannot see the meters, so it runs each selection and the choice is made here."""
    race = replace(step, deliver_to="", window_s=executor.accountant.window_s)
    raced = await executor.perform(race, limits, bill, steps.Evaluated)
    figures = await executor.per_run(raced.windows)
    scores = [
        (joules or math.inf) * (seconds if call.objective is Objective.EDP else 1)
        for seconds, joules in figures
    ]
    return scores.index(min(scores)) if min(scores) < _CLEARLY_LESS * scores[0] else 0


async def energy_mj_of(
    executor: Executor, windows: list[list[steps.RunWindow]]
) -> tuple[float | None, EnergySource]:
    joules = (await executor.per_run(windows))[0][1] if windows else None
    return (1e3 * joules, executor.accountant.source) if joules else (None, EnergySource.ABSENT)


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


async def evaluate(executor: Executor, call: EvaluateCall, bill: Bill) -> Evaluation:
    if not 1 <= len(call.selections) <= _MAX_SELECTIONS:
        raise BadInputError(f"give from 1 to {_MAX_SELECTIONS} selections")
    return await executor.cache.use(lambda hold: _evaluate(executor, hold, call, bill))


async def _evaluate(executor: Executor, hold: Hold, call: EvaluateCall, bill: Bill) -> Evaluation:
    threads, model = executor.threads(call.threads), hold.blob(call.source.blob)
    weights = _weights(hold, call.source)
    # Inside a folder that goes with the call, so that a child that outlasts it delivers nothing.
    scratch = tempfile.TemporaryDirectory(dir=executor.cache.scratch, ignore_cleanup_errors=True)
    out = Path(scratch.name, "model")
    try:
        lowered, definitions = await _imported(executor, hold, call, bill)
        built = [
            await _build_all(executor, hold, call, definitions, each, bill)
            for each in call.selections
        ]
        # The child seals and verifies the files in this one, since it adds to them.
        prepared = hold.entry("prepared", call.source)
        prepared.mkdir(exist_ok=True)
        gpu, device_class = _gpu(executor, call), executor.device.device_class(threads)
        if absent := gpu != executor.device.gpu and gpu:
            device_class = gpu_class(absent, executor.compiler(absent))
        step = (steps.Assemble if absent else steps.Evaluate)(
            cpu=executor.device.cpu,
            gpu=gpu,
            threads=threads,
            model=str(model),
            lowered=str(lowered),
            prepared=str(prepared),
            device_class=device_class,
            selections=tuple(built),
            deliver_to=str(out) if call.deliver else "",
            window_s=executor.accountant.window_s if call.deliver else 0.0,
            weights=weights,
            assess=call.assess and not call.deliver,
        )
        limits, first = limits_for([model, *step.weights], call.limits), 0
        if len(built) > 1 and executor.meters(call.objective):
            first = await _least_energy(executor, step, call, limits, bill)
            step = replace(step, selections=(built[first],))
        done = await executor.perform(step, limits, bill, steps.Evaluated)
        while done.placement:
            first += done.evaluation.chosen
            step = replace(step, selections=(built[first],), placement=done.placement)
            done = await executor.perform(step, limits, bill, steps.Evaluated)
        files = await _adopt(executor, out) if call.deliver else {}
        energy_mj, source = await energy_mj_of(executor, done.windows)
        chosen = first + done.evaluation.chosen
        return replace(
            done.evaluation, chosen=chosen, files=files, energy_mj=energy_mj, energy_source=source
        )
    except StepFailedError as failure:
        problem = f"{failure.outcome.replace('_', ' ')}: {failure}"
        return Evaluation(problem, wrong=failure.outcome is Outcome.WRONG_RESULT)
    finally:
        scratch.cleanup()


async def exercise(
    executor: Executor,
    files: Mapping[str, str],
    threads: int,
    sizes: dict[str, int],
    *,
    profile: bool,
) -> Performance:
    return await executor.cache.use(
        lambda hold: _exercise(executor, located(hold, files), threads, sizes, profile=profile)
    )


async def _exercise(
    executor: Executor, paths: dict[str, str], threads: int, sizes: dict[str, int], *, profile: bool
) -> Performance:
    threads, device = executor.threads(threads), executor.device
    bill: Bill = []
    limits, profiled = (
        limits_for(paths.values(), Limits()),
        steps.Profiled(()),
    )
    with failing_as("the model does not run"):
        step = steps.Exercise(device.cpu, threads, paths, sizes, gpu=device.gpu)
        done = await executor.perform(step, limits, bill, steps.Exercised)
        if profile:
            step = steps.Profile(
                device.cpu, threads, paths, sizes, gpu=device.gpu, extensions=device.extensions
            )
            profiled = await executor.perform(step, limits, bill, steps.Profiled)
    await executor.settle(bill)
    energy_mj, source = await energy_mj_of(executor, [[done.window]])
    estimated = source is EnergySource.ESTIMATED and not device.gpu
    return Performance(
        agent=executor.config.own_name(),
        device_class=device.device_class(threads),
        latency_ms=done.latency_ms,
        p99_ms=done.p99_ms,
        per_second=done.window.runs / (done.window.ended - done.window.began),
        energy_mj=energy_mj,
        energy_source=source,
        energy_note="from watts_per_core" if estimated else executor.accountant.note,
        kernels=profiled.kernels,
        roofline=profiled.roofline,
        sizes=done.sizes,
    )
