"""What the benchmarks share: tuning as a user would, timing in turns, and reporting."""

import functools
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnxruntime
from rich.console import Console
from rich.table import Table

from benchmarks.cost_meter import Cost, metered
from benchmarks.paths import RESULTS_DIR, TRIMFLEET, model_path
from trimfleet.core.system.host import class_prefix, cpu_model
from trimfleet.core.trial import Trial
from trimfleet.runtime import load

THREADS = len(os.sched_getaffinity(0))
Figures = dict[str, Any]
_SPINNING_S, _GLANCE_S = 0.3, 0.03


def tune(
    name: str, *flags: str, state: Path | None = None, label: str = "", watch_memory: bool = False
) -> tuple[Path, Figures, Cost]:
    """Runs `trimfleet tune`, by default from an empty store: the folder, the JSON line, the cost.

    The folder lasts until the same model is tuned under the same `label`.
    """
    work = RESULTS_DIR / "work" / f"{name}{label}"
    shutil.rmtree(work, ignore_errors=True)
    command = [TRIMFLEET, "tune", str(model_path(name)), "--json", *flags]
    command += ["--out", str(work / "model"), "--state", str(state or work / "state")]
    cost = metered(command, watch_memory=watch_memory)
    shutil.rmtree(work / "state", ignore_errors=True)
    return work / "model", json.loads(cost.stdout), cost


def trials_in(folder: Path) -> list[Trial]:
    lines = (folder / "trials.jsonl").read_bytes().splitlines()
    return [msgspec.json.decode(line, type=Trial) for line in lines]


def relative_error(got: Any, want: Any) -> float:
    """The largest difference, relative to the largest output."""
    return float(abs(got - want).max() / abs(want).max())


def session_of(path: Path, threads: int = THREADS) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(str(path), options)


def drop_in_session(folder: Path, threads: int = THREADS) -> onnxruntime.InferenceSession:
    """A tuned model inside ONNX Runtime, as the docs have it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(str(folder / "model.so"))
    return onnxruntime.InferenceSession(str(folder / "model.onnx"), options)


def onnx_runtime(name: str, threads: int = THREADS) -> tuple[dict[str, Any], Callable[[], Any]]:
    """Inputs that tuning never saw, and ONNX Runtime with its defaults running on them."""
    session = session_of(model_path(name), threads)
    random = np.random.default_rng(2026)
    makers: dict[str, Callable[[Any], Any]] = {
        "x": lambda shape: random.standard_normal(shape, np.float32),
        "ids": lambda shape: random.integers(1000, 30_000, shape),
        "mask": lambda shape: np.int64(np.indices(shape)[-1] < 100),
    }
    feed = {each.name: makers[each.name](each.shape) for each in session.get_inputs()}
    return feed, lambda: session.run(None, feed)


def _pause() -> None:
    time.sleep(_SPINNING_S)


def until_idle(glance_s: float = _GLANCE_S) -> None:
    """A shorter pause between turns, which ends once this process's threads use no CPU."""
    for _ in range(round(_SPINNING_S / glance_s)):
        before = time.process_time()
        time.sleep(glance_s)
        if time.process_time() - before < glance_s / 10:
            return


def in_turns(
    calls: Sequence[Callable[[], Any]],
    rounds: int = 11,
    *,
    turn_s: float = 0.5,
    pause: Callable[[], None] = _pause,
) -> list[float]:
    """Milliseconds for each call: the median over rounds of a turn's median."""
    turns: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, medians in zip(calls, turns, strict=True):
            pause()  # Until the other runtime's threads have stopped spinning.
            call()
            times: list[float] = []
            while sum(times) < turn_s:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            medians.append(statistics.median(times))
    return [1e3 * statistics.median(medians) for medians in turns]


def tuned_in_turns(name: str, folders: Sequence[Path]) -> list[float]:
    """Milliseconds for each of several tunings of one model."""
    feed = onnx_runtime(name)[0]
    return in_turns([functools.partial(load(folder).run, feed) for folder in folders])


def _saves(bench: str) -> Path:
    return RESULTS_DIR / bench / class_prefix(cpu_model())


def saved_case(
    bench: str, case: str, measure: Callable[[str], Figures], *, again: bool = False
) -> Figures:
    """A case's figures. It is measured unless they were saved before."""
    saved = _saves(bench) / f"{case}.json"
    if again or not saved.exists():
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps(measure(case)))
    return dict(json.loads(saved.read_text()))


def run_cases(
    bench: str, cases: Iterable[str], measure: Callable[[str], Figures]
) -> dict[str, Figures]:
    """Saves each case, so that a run that was cut short resumes. A whole run clears the saves."""
    known, only = list(cases), sys.argv[1:]
    if unknown := set(only) - set(known):
        sys.exit(f"no case {', '.join(unknown)}; the cases are {', '.join(known)}")
    results = {case: saved_case(bench, case, measure, again=bool(only)) for case in only or known}
    if not only:
        shutil.rmtree(_saves(bench), ignore_errors=True)
    return results


def report(*tables: Mapping[str, Figures]) -> None:
    """Tables with a row for each case, then all their figures as one JSON line."""
    for results in filter(None, tables):
        names = dict.fromkeys(key for figures in results.values() for key in figures)
        table = Table("", *names)
        for case, figures in results.items():
            values = (figures.get(name, "") for name in names)
            table.add_row(case, *(f"{v:.4g}" if isinstance(v, float) else str(v) for v in values))
        Console(width=240).print(table)
    print(json.dumps({case: figures for results in tables for case, figures in results.items()}))
