"""The README's figures: published models after a default job, beside ONNX Runtime and OpenVINO.

Every case is tuned first. Three passes then time them all, each timing in a fresh process, so the
spread of a ratio includes changes in the host's load. A whole run rewrites the recording and the
README's chart.
"""

import functools
import importlib.metadata
import json
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import harness, headline_chart, peers, precision
from benchmarks.harness import THREADS, Figures
from benchmarks.headline_chart import PEERS, RECORDING, with_spread
from benchmarks.precision_models import LISTED, folder_of
from benchmarks.real_inputs import feeds_of
from trimfleet.core.system.host import class_prefix, cpu_model
from trimfleet.runtime import load

_TIMINGS, _ROUNDS, _TURN_S = 3, 5, 0.25
_FLOAT32_ERROR = 1e-4
_PRECISIONS = ("float32", "int8", *(["bfloat16"] if precision.HAS_BFLOAT16 else []))


def _places(case: str) -> tuple[Path, str, Path]:
    """The model's files, the precision, and the tuned folder."""
    name, kind = case.split("-")
    return folder_of(name), kind, folder_of(name) / f"headline-{kind}"


def _tune(case: str) -> Figures:
    job, cost = precision.tune(*_places(case))
    return {"trials": job["trials"], "wall_s": cost.wall_s, "cpu_s": cost.cpu_s}


def _time(case: str, with_errors: bool) -> Figures:
    """Each runtime's milliseconds, in each of its settings, and its error against float32."""
    folder, kind, tuned = _places(case)
    feeds = feeds_of(dict(np.load(folder / "unseen.npz")))
    runs: dict[str, peers.Run] = {
        "trimfleet": load(tuned).run,
        "inside": functools.partial(harness.drop_in_session(tuned).run, None),
        **precision.peers_of(folder, kind, feeds[0]),
    }
    calls = [functools.partial(run, feeds[0]) for run in runs.values()]
    times = harness.in_turns(calls, _ROUNDS, turn_s=_TURN_S, pause=harness.until_idle)
    figures: Figures = {"ms": dict(zip(runs, times, strict=True))}
    if with_errors:
        source = peers.onnx_runtime_on(folder / "float32.onnx", THREADS)
        expected = precision.outputs_of(source, feeds)
        figures["errors"] = {
            setting: precision.rms_error(precision.outputs_of(run, feeds), expected)
            for setting, run in runs.items()
        }
    return figures


def _against(peer: str, timings: list[dict[str, float]], errors: dict[str, float]) -> Figures:
    """Against the peer's fastest setting. One that loses accuracy counts only if all do."""
    settings = [setting for setting in errors if setting.startswith(peer)]
    if not settings:
        return {}
    accurate = [setting for setting in settings if precision.is_accurate(setting, errors)]
    best = min(accurate or settings, key=lambda s: statistics.median(ms[s] for ms in timings))
    ratios = [ms["trimfleet"] / ms[best] for ms in timings]
    return {peer: {"setting": best, "ratios": ratios, "accurate": bool(accurate)}}


def _require_accurate(case: str, errors: dict[str, float]) -> None:
    """A ratio counts only if our answers are about as good as the peer's."""
    peer = "onnxruntime" if "onnxruntime" in errors else "openvino"
    bound = max(_FLOAT32_ERROR, precision.INT8_ERROR_FACTOR * errors[peer])
    if not (errors["trimfleet"] <= bound and errors["inside"] <= bound):
        sys.exit(f"{case}: our error is over {bound:.3g}: {errors}")


def measure(cases: list[str]) -> dict[str, Figures]:
    results: dict[str, Figures] = {case: _tune(case) | {"timings": []} for case in cases}
    for number in range(_TIMINGS):
        for case, figures in results.items():
            with ProcessPoolExecutor(1) as fresh:
                found = fresh.submit(_time, case, with_errors=number == 0).result()
            print(case, found, file=sys.stderr)
            figures["timings"].append(found.pop("ms"))
            figures |= found
    for case, figures in results.items():
        _require_accurate(case, figures["errors"])
        for peer in PEERS:
            figures |= _against(peer, figures["timings"], figures["errors"])
    return results


def _ratios(figures: Figures) -> Figures:
    return {peer: with_spread(figures[peer]["ratios"]) for peer in PEERS if peer in figures}


def _row(figures: Figures) -> Figures:
    timings = figures["timings"]
    row = {"ms": statistics.median(ms["trimfleet"] for ms in timings), **_ratios(figures)}
    row["inside"] = with_spread([ms["inside"] / ms["trimfleet"] for ms in timings])
    row["error"] = figures["errors"]["trimfleet"]
    return row | {key: figures[key] for key in ("trials", "wall_s", "cpu_s")}


def main(only: list[str]) -> None:
    known = [f"{name}-{kind}" for kind in _PRECISIONS for name in LISTED]
    if unknown := set(only) - set(known):
        sys.exit(f"no case {', '.join(unknown)}; the cases are {', '.join(known)}")
    results = measure(only or known)
    means = {} if only else headline_chart.means_of(results)
    if not only:
        recording = {
            "cpu": class_prefix(cpu_model()),
            "threads": THREADS,
            "versions": {name: importlib.metadata.version(name) for name in ("trimfleet", *PEERS)},
            "cases": results,
        }
        RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
        headline_chart.CHART.write_text(headline_chart.draw(recording), "utf-8")
    harness.report(
        {case: _row(figures) for case, figures in results.items()},
        {case: _ratios(figures) for case, figures in means.items()},
    )


if __name__ == "__main__":
    main(sys.argv[1:])
