"""The two purposes of `Analyze`: to import a model and find its tasks, or to offer narrowings."""

import asyncio
import functools
from pathlib import Path
from typing import Any

import msgspec

from trimfleet.agent.cache import Hold
from trimfleet.agent.executors.executor import Bill, Executor, failing_as
from trimfleet.agent.executors.model_files import limits_for, weights_of
from trimfleet.agent.workers import steps
from trimfleet.core.device import Gpu, absent_gpu
from trimfleet.core.errors import BadInputError
from trimfleet.core.model import Analysis, LeftOut, Options, Source
from trimfleet.core.precision import Narrowing
from trimfleet.core.precision_rules import require_for_gpu
from trimfleet.core.system import seals
from trimfleet.core.text.units import parse_target
from trimfleet.core.trial import Limits


class ModelCall(msgspec.Struct, frozen=True, kw_only=True):
    """A model and how to compile it: the fields of both `AnalyzeRequest` and `EvaluateRequest`."""

    source: Source
    threads: int
    options: Options = msgspec.field(default_factory=Options)
    limits: Limits = msgspec.field(default_factory=Limits)
    left_out: LeftOut = LeftOut()
    narrowing: Narrowing = Narrowing()


def gpu_of(executor: Executor, call: ModelCall) -> Gpu | None:
    """The device's own, or an absent one of the architecture that was asked for."""
    if executor.device.gpu or parse_target(call.options.target) == "cpu":
        return executor.device.gpu
    if not call.options.arch:
        raise BadInputError(
            f"{executor.device.id} is no GPU. To compile for one that is absent, name its "
            "architecture, as in --target cuda:sm_90."
        )
    return absent_gpu(call.options.arch)


def _lowering_key(executor: Executor, call: ModelCall) -> tuple[object, ...]:
    """What the lowered model depends on."""
    gpu = gpu_of(executor, call)
    precision = gpu and call.options.asked_precision.value  # A CPU has its `narrowing` instead.
    made_for = (executor.device.cpu.isa, gpu and gpu.arch, executor.compiler(gpu))
    return call.source, precision, call.options.space, call.left_out, call.narrowing, made_for


def _import_fields(executor: Executor, hold: Hold, call: ModelCall) -> dict[str, Any]:
    """Those that `steps.Lower` and `steps.Narrow` share."""
    source = call.source
    return {
        "cpu": executor.device.cpu,
        "extensions": executor.device.extensions,
        "gpu": gpu_of(executor, call),
        "model": str(hold.blob(source.blob)),
        "threads": executor.threads(call.threads),
        "shapes": source.shapes,
        "options": call.options,
        "max_nodes": executor.config.max_nodes,
        "weights": weights_of(hold, source),
        "sample": source.sample and str(hold.blob(source.sample)),
        "calibration": source.calibration and str(hold.blob(source.calibration)),
        "ranges": source.ranges,
    }


async def _perform(
    executor: Executor, step: steps.Lower | steps.Narrow, call: ModelCall, bill: Bill
) -> Analysis:
    limits = limits_for(filter(None, [step.model, *step.weights, step.calibration]), call.limits)
    return await executor.perform(step, limits, bill, Analysis)


async def offer_narrowings(executor: Executor, call: ModelCall, bill: Bill) -> Analysis:
    """The answer has only `offers`: lists of layers that can be narrow within the error bound."""

    async def offer(hold: Hold) -> Analysis:
        step = steps.Narrow(**_import_fields(executor, hold, call))
        with failing_as("choosing the narrow layers failed"):
            return await _perform(executor, step, call, bill)

    return await executor.cache.use(offer)


async def find_tasks(executor: Executor, call: ModelCall, bill: Bill) -> Analysis:
    return await executor.cache.use(lambda hold: _lower(executor, hold, call, bill))


async def _lower(executor: Executor, hold: Hold, call: ModelCall, bill: Bill) -> Analysis:
    if gpu_of(executor, call):
        require_for_gpu(call.options.canonical())
    key = _lowering_key(executor, call)
    lowered = hold.entry("lowered", *key)
    step = steps.Lower(
        **_import_fields(executor, hold, call),
        lowered=str(lowered),
        exposed=call.source.exposed,
        left_out=call.left_out,
        narrowing=call.narrowing,
        usual=call.source.usual,
    )
    perform = functools.partial(_perform, executor, step, call, bill)
    with failing_as("importing the model failed"):
        # With the folder there already, the step only reads it.
        analysis = await hold.make(lowered, perform) or await perform()
    definitions = {task.workload: task.definition for task in analysis.tasks}
    seals.write_sealed(hold.entry("definitions", *key), msgspec.json.encode(definitions))
    return analysis


async def imported(
    executor: Executor, hold: Hold, call: ModelCall, bill: Bill
) -> tuple[Path, dict[str, bytes]]:
    """The lowered model's folder, and its definitions by workload. Imports it again if need be."""
    key = _lowering_key(executor, call)
    lowered = hold.entry("lowered", *key)
    cached = seals.read_sealed(hold.entry("definitions", *key))
    is_sound = await asyncio.to_thread(seals.is_sound, lowered)
    if cached and is_sound:
        return lowered, msgspec.json.decode(cached, type=dict[str, bytes])
    analysis = await _lower(executor, hold, call, bill)
    return lowered, {task.workload: task.definition for task in analysis.tasks}
