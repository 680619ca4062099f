"""The models that `make bench-serve` serves: tuned once with versions, and given their targets."""

import functools
import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, pretrained
from benchmarks.cost_meter import metered
from benchmarks.paths import RESULTS_DIR, TRIMFLEET, model_path
from trimfleet.core.system.host import class_prefix, cpu_model
from trimfleet.runtime import load

SETS: dict[str, tuple[str, ...]] = {
    "light": ("mobilenet_v1", "mobilenet_v2"),
    "medium": ("resnet18", "minilm"),
    "heavy": ("resnet50", "distilbert"),
}
SETS["mixed"] = (*SETS["light"], *SETS["medium"], *SETS["heavy"])
FOLDER = RESULTS_DIR / "serve-models" / class_prefix(cpu_model())
TARGET_LATENCIES = 5


@dataclass(frozen=True)
class Tenant:
    """A served model. Its target is a multiple of ONNX Runtime's latency for it alone."""

    name: str
    source: Path
    folder: Path
    feed: dict[str, Any]
    figures: harness.Figures

    @property
    def target_s(self) -> float:
        return TARGET_LATENCIES * float(self.figures["onnxruntime_ms"]) / 1e3


def _source(name: str) -> tuple[Path, dict[str, Any], list[str]]:
    """The ONNX file, inputs that tuning never saw, and the flags that tuning it takes."""
    if name != "distilbert":
        return model_path(name), harness.onnx_runtime(name)[0], []
    folder = RESULTS_DIR / "work" / f"pretrained-{name}"
    if not (folder / "expected.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1) as apart:  # So that torch stays out of this process.
            apart.submit(pretrained.prepare, name, folder).result()
    feed = dict(np.load(folder / "unseen.npz"))
    return folder / "model.onnx", feed, [f"--inputs={folder}/sample.npz"]


def _tuned(source: Path, feed: dict[str, Any], folder: Path, flags: list[str]) -> harness.Figures:
    state = folder.with_suffix(".state")
    shutil.rmtree(state, ignore_errors=True)
    command = [TRIMFLEET, "tune", str(source), "--versions=3", f"--out={folder}", *flags]
    cost = metered([*command, f"--state={state}", "--json"])
    shutil.rmtree(state)
    models = load(folder), load(folder, threads=1)
    runs = [functools.partial(harness.session_of(source).run, None, feed)]
    runs += [functools.partial(model.run, feed) for model in models]
    milliseconds = harness.in_turns(runs, 7, turn_s=0.15, pause=harness.until_idle)
    versions = models[0].manifest.versions.values()
    return dict(zip(("onnxruntime_ms", "ours_ms", "one_core_ms"), milliseconds, strict=True)) | {
        "kernels_timed": len(versions),
        "with_versions": sum(len(each.kept) > 1 for each in versions),
        "tuning_s": cost.wall_s,
    }


@functools.cache
def tenant(name: str) -> Tenant:
    """Tuned and timed once on each kind of CPU. Delete `FOLDER` to have that done again."""
    (source, feed, flags), saved = _source(name), FOLDER / f"{name}.json"
    if not saved.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps(_tuned(source, feed, FOLDER / name, flags)))
    return Tenant(name, source, FOLDER / name, feed, json.loads(saved.read_text()))


def shares(tenants: list[Tenant]) -> list[float]:
    """Each one's part of the requests, which is inverse to its target."""
    return [1 / each.target_s / sum(1 / other.target_s for other in tenants) for each in tenants]
