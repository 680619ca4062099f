"""Checks kernels against their workload's reference implementation, then times them."""

import itertools
import json
import math
import statistics
import time
from pathlib import Path

import numpy as np

from trimfleet.agent.workers import timing
from trimfleet.agent.workers.gpu_call import GpuCall
from trimfleet.agent.workers.harness import CpuHarness, GpuHarness, harness_for
from trimfleet.agent.workers.steps import (
    RESULT,
    Run,
    RunTogether,
    Timings,
    Turn,
)
from trimfleet.compiler.build import RESOURCES, member_of
from trimfleet.compiler.check.reference import MismatchError, ReferenceData, reference
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.trial import Measurement, Purpose
from trimfleet.runtime.tensors import Array

_WINDOW_S = 0.0005
_CLEARLY_SLOW = 1.6
_SCREEN_ROUNDS, _SCREEN_PASS = 6, 0.99
_CONFIRM_ROUNDS, _CONFIRM_S = 30, 0.05
_ENERGY_FINALIST = 2.5


def _measurement(purpose: Purpose, seconds: list[list[float]], runs: int) -> Measurement:
    ours = seconds[0]
    ratio = timing.median_ratio(*seconds) if len(seconds) == 2 else None
    return Measurement(purpose, 1e6 * statistics.median(ours), runs * len(ours), ratio)


def require_repeat(harness: GpuHarness, call: timing.Call, first: Array, which: str) -> None:
    """Runs the kernel again. It may keep state between runs, such as split-K's counters."""
    harness.poison()
    call()
    bits = f"u{first.itemsize}"  # As numbers, NaNs would differ from themselves.
    if changed := np.count_nonzero(harness.output().view(bits) != first.view(bits)):
        raise MismatchError(
            f"the kernel is not deterministic: {which} differs from its first in {changed} of "
            f"{first.size} outputs"
        )


def run(step: Run, target: Target) -> Timings:
    workload = Workload.decode(step.definition)
    expected = _cached_reference(workload.timed, Path(step.reference))
    harness = harness_for(workload, expected.inputs, target, step.footprint_bytes)
    calls = harness.calls([step.kernel, step.rival] if step.rival else [step.kernel])
    calls[0]()
    if mismatch := expected.mismatch(first := harness.output()):
        raise MismatchError(mismatch)
    if isinstance(harness, GpuHarness):
        require_repeat(harness, calls[0], first, "its second run")
    calls[-1]()
    measurements = _time(calls)
    if isinstance(harness, GpuHarness):
        require_repeat(harness, calls[0], first, "a run after its timing")
    # A slower kernel, on fewer threads for one, may still take less energy.
    finalist = step.for_energy and (measurements[-1].ratio or 1) <= _ENERGY_FINALIST
    windows = timing.windows_in_turns(calls, step.window_s) if finalist else []
    resources = json.loads(member_of(Path(step.kernel.path), RESOURCES)) if step.gpu else {}
    return Timings(measurements, windows, resources)


def run_together(step: RunTogether, target: Target) -> list[Turn]:
    last_start = time.monotonic() + step.start_within_s
    workload = Workload.decode(step.definition)
    expected = _cached_reference(workload.timed, Path(step.reference))
    harness = CpuHarness(workload, expected.inputs, target, step.footprint_bytes, read_only=True)
    turns = []
    for index, calls in harness.calls_of_each(step.kernels, step.rival):
        began, timings = time.monotonic(), None
        calls[0]()
        if not expected.mismatch(harness.output()):
            calls[-1]()
            timings = Timings(_time(calls))
        turns.append(Turn(index, timings, time.monotonic() - began))
        if time.monotonic() > last_start:
            break
    return turns


def _cached_reference(workload: Workload, path: Path) -> ReferenceData:
    try:
        saved = np.asarray(np.load(path, mmap_mode="r"))
    except (FileNotFoundError, PermissionError):  # It is not there, or came after this child began.
        made = reference(workload)
        with open(RESULT, "wb") as file:
            arrays = (*made.inputs, made.expected, made.allowed)
            np.save(file, np.concatenate([array.view(np.uint8) for array in arrays]))
        return made
    ends = itertools.accumulate(tensor.span * tensor.itemsize for tensor in workload.tensors)
    dtypes = (*(tensor.storage for tensor in workload.tensors), "float32")
    parts = zip(np.split(saved.view(np.uint8), list(ends)), dtypes, strict=True)
    *inputs, expected, allowed = (part.view(dtype) for part, dtype in parts)
    return ReferenceData(inputs, expected, allowed, workload.out.dtype)


def _time(calls: list[timing.Call]) -> list[Measurement]:
    seconds = timing.in_turns(calls, 1, 1)
    first, quickest = seconds[0][0], min(each[0] for each in seconds)
    if first > max(_CLEARLY_SLOW * quickest, 4 * _WINDOW_S):
        return [_measurement(Purpose.SCREEN, seconds, 1)]
    runs = timing.runs_in(_WINDOW_S, quickest)
    if graphs := [call.launches for call in calls if isinstance(call, GpuCall)]:
        runs = min(graphs)  # Each kernel then replays its graph once in a round.
    screen = _measurement(Purpose.SCREEN, timing.in_turns(calls, runs, _SCREEN_ROUNDS), runs)
    if screen.ratio is None or screen.ratio > _SCREEN_PASS:
        return [screen]
    affordable = math.ceil(_CONFIRM_S / (2 * runs * quickest))
    rounds = max(_SCREEN_ROUNDS, min(_CONFIRM_ROUNDS, affordable))
    return [screen, _measurement(Purpose.CONFIRM, timing.in_turns(calls, runs, rounds), runs)]
