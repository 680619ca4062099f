"""Models tuned once for ranges of sizes, against the faster peer at sizes that tuning never saw.

A case NAME-fixed compares the model that the case NAME tuned with models tuned for one size each.
In the environment, KEEP=1 times the models of an earlier run without tuning them again, and
TUNING_TIME sets each job's `--time`.
"""

import functools
import json
import math
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, peers
from benchmarks.cost_meter import metered
from benchmarks.harness import Figures
from benchmarks.paths import TRIMFLEET
from benchmarks.precision import HAS_BFLOAT16, INT8_ERROR_FACTOR, SATURATES, rms_error
from benchmarks.shape_models import folder_of
from benchmarks.shape_requests import FAMILIES, Feed, Sizes, Stock, cache_of, decoder_feed
from trimfleet.core.manifest import read_manifest
from trimfleet.core.ranges import format_sizes
from trimfleet.runtime import load

THREADS = min(2, harness.THREADS)
KEEP, TUNING_TIME = os.environ.get("KEEP") == "1", os.environ.get("TUNING_TIME")
# Our latency over the faster peer's: the geometric mean, and the worst size.
TARGETS = {
    "minilm": (0.85, 1.05),
    "minilm_int8": (0.95, 1.05),
    "resnet18": (0.70, 1.0),
    "wav2vec2": (0.90, 1.05),
    "piper": (0.90, 1.05),
    "distilgpt2": (1.0, 1.10),
}
# A model for the ranges over one for a single size.
LATENCY_TARGET, DISK_TARGET, COST_TARGET = 1.1, 1.2, 3.0
FIXED, _FIXED_SUFFIX = ("minilm", "resnet18"), "-fixed"
_SIZES, _FIXED_PLACES = 12, (1, 5, 10)
_TURN_S, _ROUNDS, _SLOW_ROUNDS = 0.1, 5, 3
_PROMPT_TOKENS, _GENERATED_TOKENS = 21, 40
_FLOAT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Tuning:
    folder: Path
    job: Figures
    cpu_s: float
    wall_s: float

    @property
    def disk_mib(self) -> float:
        return sum(file.stat().st_size for file in self.folder.iterdir()) / 2**20


def _tune(name: str, label: str, flags: Sequence[str], *, keep: bool) -> Tuning:
    """From an empty store, unless `keep` allows the result of the same command from before."""
    folder = folder_of(name)
    tuned, state, record = folder / label, folder / f"{label}-state", folder / f"{label}.json"
    command = [TRIMFLEET, "tune", str(folder / "model.onnx"), *flags, "--json"]
    command += [f"--threads={THREADS}", f"--out={tuned}", f"--state={state}"]
    if TUNING_TIME:
        command.append(f"--time={TUNING_TIME}")
    saved = json.loads(record.read_text()) if keep and record.exists() and tuned.exists() else {}
    if saved.get("command") != command:
        record.unlink(missing_ok=True)
        for old in (tuned, state):
            shutil.rmtree(old, ignore_errors=True)
        cost = metered(command)
        shutil.rmtree(state)
        saved = {"command": command, "job": json.loads(cost.stdout)}
        saved |= {"cpu_s": cost.cpu_s, "wall_s": cost.wall_s}
        record.write_text(json.dumps(saved))
    return Tuning(tuned, saved["job"], saved["cpu_s"], saved["wall_s"])


def _tune_ranges(name: str, *, keep: bool) -> Tuning:
    flags = [*FAMILIES[name].flags, f"--inputs={folder_of(name)}/sample.npz"]
    return _tune(name, "ranged", flags, keep=keep)


def _tune_alone(name: str, sizes: Sizes, feed: Feed) -> Tuning:
    label = "fixed-" + "x".join(map(str, sizes.values()))
    np.savez(inputs := folder_of(name) / f"{label}.npz", **feed)
    return _tune(name, label, [f"--inputs={inputs}"], keep=KEEP)


def _unseen_sizes(name: str, tuning: Tuning) -> list[Sizes]:
    family = FAMILIES[name]
    seen = [usual.sizes for usual in read_manifest(tuning.folder).usual]
    seen += [each["sizes"] for each in tuning.job["by_size"]]
    return family.unseen(_SIZES, [{key: each[key] for key in family.ranges} for each in seen])


def _stock_of(name: str) -> Stock:
    return dict(np.load(folder_of(name) / "unseen.npz"))


def peers_of(name: str) -> dict[str, peers.Run]:
    """Each peer in each setting that may be its best. The first is the reference."""
    path, is_int8 = folder_of(name) / "model.onnx", name.endswith("int8")
    saturates = is_int8 and SATURATES
    runs = {"onnxruntime": peers.onnx_runtime_on(path, THREADS, exact=saturates)}
    runs["openvino"] = peers.openvino_on(path, {}, THREADS)
    if saturates:  # Its default is faster, and is exact too for weights of seven bits.
        runs["onnxruntime_default"] = peers.onnx_runtime_on(path, THREADS)
    if is_int8 and HAS_BFLOAT16:  # Its default there, for what is not quantised.
        runs["openvino_bf16"] = peers.openvino_on(path, {}, THREADS, "bf16")
    return runs


def _error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    if [each.shape for each in found] != [each.shape for each in expected]:
        return math.inf
    return float(np.nan_to_num(rms_error(found, expected), nan=math.inf, posinf=math.inf))


def tolerance(name: str, reference: peers.Run, feed: Feed) -> float:
    """The relative RMS error that outputs may have against `reference`, on the same file.

    In int8, one rounding that falls the other way changes all later ones.
    """
    if not name.endswith("_int8"):
        return _FLOAT_TOLERANCE
    floats = peers.onnx_runtime_on(folder_of(name.removesuffix("_int8")) / "model.onnx", THREADS)
    return INT8_ERROR_FACTOR * _error(reference(feed), floats(feed))


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _in_turns(runs: Mapping[str, peers.Run], feed: Feed) -> dict[str, float]:
    """Milliseconds for each run, and for ours again as the `control`, which shows the noise."""
    runs = {**runs, "control": runs["our"]}
    calls = [functools.partial(run, feed) for run in runs.values()]
    rounds = _ROUNDS if _seconds(calls[0]) < _TURN_S else _SLOW_ROUNDS
    times = harness.in_turns(calls, rounds, turn_s=_TURN_S, pause=harness.until_idle)
    return dict(zip(runs, times, strict=True))


def first_call(run: peers.Run, known: Feed, new: Feed) -> Figures:
    """The first call at a size, against the median of the next. `known` wakes the threads."""
    harness.until_idle()
    run(known)
    first_s, *later_s = (_seconds(functools.partial(run, new)) for _ in range(4))
    return {"first_ms": 1e3 * first_s, "first_ratio": first_s / statistics.median(later_s)}


def at_size(ours: peers.Run, theirs: Mapping[str, peers.Run], feed: Feed) -> Figures:
    expected = theirs["onnxruntime"](feed)
    error = _error(ours(feed), expected)
    times = _in_turns({"our": ours, **theirs}, feed)
    peer = min(theirs, key=times.__getitem__)  # Even if it is wrong, which its error then shows.
    return {
        **{f"{key}_ms": times[key] for key in ("our", *theirs)},
        "peer": peer,
        "ratio": times["our"] / times[peer],
        "control": times["control"] / times["our"],
        "error": error,
        "peer_error": _error(theirs[peer](feed), expected),
    }


def greedy_tokens(run: peers.Run, stock: Stock) -> list[int]:
    """What a decoder generates from the start of the stock's text, with its own cache."""
    ids, cache, tokens = stock["ids"][:_PROMPT_TOKENS], cache_of(stock, 0), []
    for _ in range(_GENERATED_TOKENS):
        logits, *present = run(decoder_feed(ids, cache))
        ids, cache = [int(logits[0, -1].argmax())], dict(zip(cache, present, strict=True))
        tokens += ids
    return tokens


def resident_mib(name: str, model: Path) -> float:
    """Of a fresh process after its requests. `model` is a tuned folder or an ONNX file."""
    arguments = [name, str(folder_of(name) / "unseen.npz"), str(THREADS), str(model)]
    return float(metered([sys.executable, "-m", "benchmarks.shape_memory", *arguments]).stdout)


def against_peers(name: str) -> Figures:
    tuning, family, stock = _tune_ranges(name, keep=KEEP), FAMILIES[name], _stock_of(name)
    models = tuning.folder, folder_of(name) / "model.onnx"
    our_mib, their_mib = (resident_mib(name, model) for model in models)
    ours, theirs = load(tuning.folder).run, peers_of(name)
    sample, rows = dict(np.load(folder_of(name) / "sample.npz")), {}
    for sizes in _unseen_sizes(name, tuning):
        feed = family.cut(stock, **sizes)
        first = first_call(ours, sample, feed)
        allowed = {"tolerance": tolerance(name, theirs["onnxruntime"], feed)}
        rows[format_sizes(sizes)] = at_size(ours, theirs, feed) | allowed | first
    ratios, errors, firsts = (
        [row[key] for row in rows.values()] for key in ("ratio", "error", "first_ratio")
    )
    speed = {
        "geometric_mean": statistics.geometric_mean(ratios),
        "mean_target": TARGETS[name][0],
        "worst": max(ratios),
        "worst_target": TARGETS[name][1],
        "control_spread": max(abs(row["control"] - 1) for row in rows.values()),
        "error": max(errors),
        "right": all(row["error"] <= row["tolerance"] for row in rows.values()),
        "our_share": sum(part["share"] for part in tuning.job["parts"] if part["tuned"]),
    }
    if name == "distilgpt2":
        expected = greedy_tokens(theirs["onnxruntime"], stock)
        speed["same_tokens"] = greedy_tokens(ours, stock) == expected
    costs = {
        "our_mib": our_mib,
        "onnxruntime_mib": their_mib,
        "memory_ratio": our_mib / their_mib,
        "memory_target": 1.0,
        "median_first_ratio": statistics.median(firsts),
        "worst_first_ratio": max(firsts),
        "trials": tuning.job["trials"],
        "cpu_s": tuning.cpu_s,
        "wall_s": tuning.wall_s,
    }
    return {"sizes": rows, "speed": speed, "costs": costs}


def against_fixed(name: str) -> Figures:
    ranged, stock = _tune_ranges(name, keep=True), _stock_of(name)
    unseen, rows = _unseen_sizes(name, ranged), {}
    for sizes in (unseen[place] for place in _FIXED_PLACES):
        feed = FAMILIES[name].cut(stock, **sizes)
        alone = _tune_alone(name, sizes, feed)
        times = _in_turns({"our": load(ranged.folder).run, "fixed": load(alone.folder).run}, feed)
        rows[format_sizes(sizes)] = {
            "our_ms": times["our"],
            "fixed_ms": times["fixed"],
            "ratio": times["our"] / times["fixed"],
            "control": times["control"] / times["our"],
            "fixed_disk_mib": alone.disk_mib,
            "fixed_cpu_s": alone.cpu_s,
        }
    each = rows.values()
    fixed = {
        "worst": max(row["ratio"] for row in each),
        "worst_target": LATENCY_TARGET,
        "control_spread": max(abs(row["control"] - 1) for row in each),
        "disk_mib": ranged.disk_mib,
        "disk_ratio": ranged.disk_mib / statistics.mean(row["fixed_disk_mib"] for row in each),
        "disk_target": DISK_TARGET,
        "cpu_s": ranged.cpu_s,
        "cost_ratio": ranged.cpu_s / statistics.mean(row["fixed_cpu_s"] for row in each),
        "cost_target": COST_TARGET,
    }
    return {"sizes": rows, "fixed": fixed}


def measure(case: str) -> Figures:
    name = case.removesuffix(_FIXED_SUFFIX)
    return against_peers(name) if name == case else against_fixed(name)


def tables(results: Mapping[str, Figures]) -> list[dict[str, Figures]]:
    """Each case's sizes, and then the summaries. No two rows have the same name."""
    by_size = [
        {f"{case} {sizes}": row for sizes, row in figures["sizes"].items()}
        for case, figures in results.items()
    ]
    summaries = [
        {f"{case}{suffix}": figures[kind] for case, figures in results.items() if kind in figures}
        for kind, suffix in (("speed", ""), ("costs", " costs"), ("fixed", ""))
    ]
    return by_size + summaries


if __name__ == "__main__":
    known = [*TARGETS, *(name + _FIXED_SUFFIX for name in FIXED)]
    harness.report(*tables(harness.run_cases("shapes", known, measure)))
