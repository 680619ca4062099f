"""Models in int8, bfloat16 and float32, tuned as a user would, against the fastest peer in each.

TUNING_TIME in the environment sets each case's `--time`.
"""

import functools
import json
import os
import platform
import shutil
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, peers, pretrained
from benchmarks.cost_meter import Cost, metered
from benchmarks.harness import THREADS, Figures
from benchmarks.paths import TRIMFLEET
from benchmarks.precision_models import LISTED, OUTSIDE, folder_of
from benchmarks.real_inputs import feeds_of
from trimfleet.runtime import load

TUNING_TIME, _ROUNDS = os.environ.get("TUNING_TIME", "120s"), 5
MODELS = {
    "int8": (*LISTED, *OUTSIDE),
    "bfloat16": tuple(name for name in (*LISTED, *OUTSIDE) if name != "vit_static"),
    "float32": tuple(pretrained.CASES),
    "auto": ("resnet18", "resnet50", "minilm"),
}
# Our latency over the peer's: the geometric mean, and the worst model.
TARGETS = {"int8": (0.92, 1.05), "bfloat16": (0.85, 1.0), "float32": (0.85, 0.95)}
SHARE_TARGET, ERROR_QUOTIENT_TARGET = 0.9, 1.15
AUTO_MAX_ERROR = 0.05
# So loose that every layer takes bfloat16, as the peer's do.
_ANY_ERROR = 0.5

_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
HAS_BFLOAT16 = "avx512_bf16" in _FLAGS
SATURATES = platform.machine() == "x86_64" and _FLAGS.isdisjoint({"avx512_vnni", "avx_vnni"})
_SATURATING = "_saturating"
INT8_ERROR_FACTOR = 1.5
"""Two right int8 answers differ by up to about √2 times their distance from float32's."""


def _source(folder: Path, precision: str) -> Path:
    return folder / ("int8.onnx" if precision == "int8" else "float32.onnx")


def tune(folder: Path, precision: str, tuned: Path, *flags: str) -> tuple[Figures, Cost]:
    """From an empty store, into `tuned`: the JSON line and the cost."""
    state = folder / f"state-{precision}"
    command = [TRIMFLEET, "tune", str(_source(folder, precision)), "--json", *flags]
    command += [f"--inputs={folder}/sample.npz"]
    if precision in ("bfloat16", "auto"):
        bound = AUTO_MAX_ERROR if precision == "auto" else _ANY_ERROR
        command += [f"--precision={precision}", f"--max-error={bound}"]
        command += [f"--calibration={folder}/calibration.npz"]
    shutil.rmtree(state, ignore_errors=True)
    cost = metered([*command, f"--out={tuned}", f"--state={state}"])
    shutil.rmtree(state)
    return json.loads(cost.stdout), cost


def peers_of(folder: Path, precision: str, feed: Mapping[str, Any]) -> dict[str, peers.Run]:
    """Each peer in each setting that may be its best. One that saturates is only shown."""
    path = _source(folder, precision)
    openvino = functools.partial(peers.openvino_on, path, feed, THREADS)
    if precision == "bfloat16":
        return {"openvino": openvino("bf16")}
    saturates, sizes = SATURATES and precision == "int8", peers.free_sizes(path, feed)
    onnx_runtime = functools.partial(peers.onnx_runtime_on, path, THREADS)
    runs = {"onnxruntime": onnx_runtime(exact=saturates)}
    if sizes:
        runs["onnxruntime_fixed"] = onnx_runtime(sizes=sizes, exact=saturates)
    if saturates:  # OpenVINO has no exact mode.
        runs[f"onnxruntime{_SATURATING}"] = onnx_runtime(sizes=sizes)
        runs[f"openvino{_SATURATING}"] = openvino()
    elif precision != "auto":
        runs["openvino"] = openvino()
    if precision == "int8" and HAS_BFLOAT16:  # Its default there, for what is not quantised.
        runs["openvino_bf16"] = openvino("bf16")
    return runs


def outputs_of(run: peers.Run, feeds: Sequence[Mapping[str, Any]]) -> list[Any]:
    """An array for each output, with the samples along its first axis."""
    results = [[np.array(output, float) for output in run(feed)] for feed in feeds]
    return [np.stack(each) for each in zip(*results, strict=True)]


def rms_error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """The relative RMS error of the worst output."""
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]))


def is_accurate(setting: str, errors: Mapping[str, float]) -> bool:
    """False for a peer's setting whose sums saturate, if that has cost it accuracy."""
    if not setting.endswith(_SATURATING):
        return True
    return errors[setting] <= INT8_ERROR_FACTOR * errors["onnxruntime"]


def measure(case: str) -> Figures:
    name, precision = case.split("-")
    folder = folder_of(name)
    tuned = folder / f"tuned-{precision}"
    job, cost = tune(folder, precision, tuned, f"--time={TUNING_TIME}")
    feeds = feeds_of(dict(np.load(folder / "unseen.npz")))
    expected = outputs_of(peers.onnx_runtime_on(folder / "float32.onnx", THREADS), feeds)
    theirs = peers_of(folder, precision, feeds[0])
    runs: dict[str, peers.Run] = {"our": load(tuned).run, **theirs}
    errors = {key: rms_error(outputs_of(run, feeds), expected) for key, run in runs.items()}
    runs["control"] = runs["our"]  # The same model again, which shows the noise.
    calls = [functools.partial(run, feeds[0]) for run in runs.values()]
    times = dict(zip(runs, harness.in_turns(calls, _ROUNDS), strict=True))
    peer = min((key for key in theirs if is_accurate(key, errors)), key=times.__getitem__)
    figures: Figures = {
        **{f"{key}_ms": times[key] for key in ("our", *theirs)},
        "peer": peer,
        "ratio": times["our"] / times[peer],
        "control": times["control"] / times["our"],
        "our_share": sum(part["share"] for part in job["parts"] if part["tuned"]),
        "error": errors["our"],
        **{f"{key}_error": errors[key] for key in theirs if key.endswith(_SATURATING)},
    }
    if precision in ("int8", "bfloat16"):
        figures |= {"peer_error": errors[peer], "error_quotient": errors["our"] / errors[peer]}
    if precision == "auto":
        figures |= {key: job[key] for key in ("precision", "relative_error")}
        figures["bound_holds"] = errors["our"] <= AUTO_MAX_ERROR
    return figures | {"trials": job["trials"], "wall_s": cost.wall_s}


def summaries(results: Mapping[str, Figures]) -> dict[str, Figures]:
    """For each precision, over the listed models and over the outside ones, once all have run."""
    rows = {}
    for precision, (mean_target, worst_target) in TARGETS.items():
        for group, is_outside in (("listed", False), ("outside", True)):
            cases = [f"{n}-{precision}" for n in MODELS[precision] if (n in OUTSIDE) == is_outside]
            if not cases or not results.keys() >= set(cases):
                continue
            each = [results[case] for case in cases]
            rows[f"{group}-{precision}"] = row = {
                "geometric_mean": statistics.geometric_mean(x["ratio"] for x in each),
                "mean_target": mean_target,
                "worst": max(x["ratio"] for x in each),
                "worst_target": worst_target,
                "least_share": min(x["our_share"] for x in each),
                "share_target": SHARE_TARGET,
                "control_spread": max(abs(x["control"] - 1) for x in each),
            }
            if precision != "float32":
                row["worst_quotient"] = max(x["error_quotient"] for x in each)
                row["quotient_target"] = ERROR_QUOTIENT_TARGET
    return rows


if __name__ == "__main__":
    if not HAS_BFLOAT16:
        print("The bfloat16 cases are left out, since this CPU lacks avx512_bf16.")
    kinds = [precision for precision in MODELS if precision != "bfloat16" or HAS_BFLOAT16]
    known = [f"{name}-{precision}" for precision in kinds for name in MODELS[precision]]
    results = harness.run_cases("precision", known, measure)
    harness.report(results, summaries(results))
