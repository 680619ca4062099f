"""A small job of every kind for `make bench-chaos`, and the test of each one's result."""

import functools
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from benchmarks.daemons import layers
from trimfleet.client import Budget, Client, Entry, Job, Sampling, Search, StopRule, Traffic
from trimfleet.core.model import Evaluation
from trimfleet.runtime import load

TRIALS = 30
TUNING = ("float32", "ranges", "int8", "quantised file", "partitioned", "versions", "group", "race")
ADVICE = ("throttle", "colocate")
_ROWS, _WIDTH, _SAMPLES = (1, 64), 48, 16
_FLOAT_ERROR, _INT8_ERROR = 1e-4, 0.05
# So loose that even a frozen agent's measurements meet it.
_SLO_MS = 60_000
_SAMPLING = Sampling(percentile=50, seconds=0.2)


def _free_rows(path: Path) -> None:
    model = onnx.load(path)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(model, path)


def _add_a_node_that_stays_onnx(path: Path) -> None:
    model = onnx.load(path)
    rows = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(rows, 3), "lengths"))
    reverse = onnx.helper.make_node(
        "ReverseSequence", ["x1", "lengths"], ["reversed"], batch_axis=0, time_axis=1
    )
    model.graph.node[1].input[0] = "reversed"
    model.graph.node.insert(1, reverse)
    onnx.save(model, path)


def _inputs(rows: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, _WIDTH), np.float32)


class JobStream:
    """Submits the kinds in turn. No two models have a workload in common."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder
        self._numbers, self._kinds = itertools.count(), itertools.cycle(TUNING + ADVICE)
        self._entries: dict[str, Entry] = {}
        self.kinds: dict[str, str] = {}
        """By job id."""

    def _entry(self, kind: str) -> Entry:
        number = next(self._numbers)
        path = layers(self._folder / f"{number}.onnx", number)
        entry = Entry(path)
        if kind == "ranges":
            _free_rows(path)
            return replace(entry, dims={"rows": _ROWS}, usual=[{"rows": 20 + number % 40}])
        if kind == "int8":
            rows = onnxruntime.InferenceSession(path).get_inputs()[0].shape[0]
            samples = [{"x0": _inputs(rows, seed)} for seed in range(1, _SAMPLES + 1)]
            return replace(entry, precision="int8", calibration=samples, max_error=_INT8_ERROR)
        if kind == "quantised file":
            quantization.quantize_dynamic(onnx.load(path), path, reduce_range=True)
        elif kind == "partitioned":
            _add_a_node_that_stays_onnx(path)
        elif kind == "versions":
            return replace(entry, versions=2)
        return entry

    def _tune(self, kind: str) -> list[Job]:
        entries = [self._entry(kind) for _ in range(2 if kind == "group" else 1)]
        search = Search(tuner="random,genetic" if kind == "race" else "auto", stop=StopRule.BUDGET)
        jobs = self._client.submit_group(entries, budget=Budget(trials=TRIALS), search=search)
        by_name = {entry.title: entry for entry in entries}
        self._entries |= {job.id: by_name[job.name] for job in jobs}
        return jobs

    @functools.cached_property
    def _served(self) -> list[Path]:
        """Two tuned models to ask advice on."""
        entries = [self._entry("float32") for _ in range(2)]
        folders = []
        for job in self._client.submit_group(entries, budget=Budget(trials=0)):
            self._client.wait(job.id)
            folders.append(self._folder / f"served-{job.name}")
            self._client.download(job.id, folders[-1])
        return folders

    def _advise(self, kind: str) -> Job:
        if kind == "throttle":
            return self._client.throttle(self._served[0], slo_ms=_SLO_MS, sampling=_SAMPLING)
        traffic = [Traffic(folder, slo_ms=_SLO_MS, rate=100) for folder in self._served]
        return self._client.colocate(traffic, sampling=_SAMPLING)

    def submit_next(self) -> None:
        kind = next(self._kinds)
        jobs = self._tune(kind) if kind in TUNING else [self._advise(kind)]
        self.kinds |= {job.id: kind for job in jobs}

    def submit_again(self, job: Job) -> Job:
        """The same work, without trials, once it has ended."""
        if job.tune:
            entry = self._entries[job.id]
            (again,) = self._client.submit_group([entry], budget=Budget(trials=0))
        else:
            again = self._advise(self.kinds[job.id])
        return self._client.wait(again.id)

    def model_is_right(self, job: Job, evaluation: Evaluation, folder: Path) -> bool:
        """Whether it is what was asked for, and agrees with its source on inputs it never saw."""
        kind, model = self.kinds[job.id], load(folder)
        source = onnxruntime.InferenceSession(self._entries[job.id].model)
        in_int8 = kind in ("int8", "quantised file")
        if model.manifest.precision != ("int8" if in_int8 else "float32"):
            return False
        if kind == "partitioned" and not model.manifest.partitioned:
            return False
        if kind == "versions" and evaluation.versions is None:
            return False
        sizes = (*_ROWS, 37) if kind == "ranges" else (source.get_inputs()[0].shape[0],)
        for rows in sizes:
            feed = {"x0": _inputs(rows, seed=0)}
            (got,), (want,) = model.run(feed), source.run(None, feed)
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error < (_INT8_ERROR if in_int8 else _FLOAT_ERROR):
                return False
        return True

    def advice_is_right(self, job: Job) -> bool:
        """A setting that meets the SLO, none sampled twice; or a place for each model, once."""
        if job.throttled:
            points = job.throttled.points
            distinct = {(str(each.setting), each.confirmed) for each in points}
            return job.throttled.meets_slo and len(distinct) == len(points)
        placement = job.colocated.placement if job.colocated else ()
        placed = sorted(name for each in placement for name in each.arrangement.models)
        return placed == sorted(folder.name for folder in self._served)
