"""Lets MLPerf LoadGen's Server scenario judge a rate.

LoadGen has one bound on latency. So it sends the requests of the model with the tightest target,
and judges those, while our own generator sends the other models' at their rates.
"""

import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlperf_loadgen as loadgen
import numpy as np

from benchmarks.harness import Figures
from benchmarks.serve_load import IN_TIME, Traffic, latencies
from benchmarks.serve_ways import Way
from trimfleet.server import OverloadedError

_SECONDS = 20


def _settings(rate: float, target_s: float) -> Any:
    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps = rate
    settings.server_target_latency_ns = round(target_s * 1e9)
    settings.server_target_latency_percentile = IN_TIME
    settings.min_duration_ms, settings.min_query_count = 1000 * _SECONDS, 100
    return settings


def _summary_of(submit: Any, rate: float, target_s: float) -> str:
    def complete(query: int) -> None:
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])

    def complete_late(query: int) -> None:
        time.sleep(target_s)
        complete(query)

    def issue(queries: list[Any]) -> None:
        for query in (each.id for each in queries):
            try:
                submit(time.monotonic()).add_done_callback(lambda _, query=query: complete(query))
            except OverloadedError:  # LoadGen knows no refusal, so it sees a miss.
                refusals.submit(complete_late, query)

    system = loadgen.ConstructSUT(issue, lambda: None)
    samples = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(64) as refusals:
        logs = loadgen.LogSettings()
        logs.log_output.outdir, logs.log_output.copy_summary_to_stdout = folder, False
        logs.enable_trace = False
        loadgen.StartTestWithLogSettings(system, samples, _settings(rate, target_s), logs)
        loadgen.DestroyQSL(samples)
        loadgen.DestroySUT(system)
        return Path(folder, "mlperf_log_summary.txt").read_text()


def judged(way: Way, traffic: Traffic, rate: float) -> Figures:
    own = int(np.argmin(traffic.targets_s))

    def others(items: Any) -> list[Any]:
        return [item for number, item in enumerate(items) if number != own]

    rest = Traffic(others(traffic.targets_s), others(traffic.shares), _SECONDS + 1)
    with ThreadPoolExecutor(1) as beside:
        found = beside.submit(latencies, others(way), rest, rate, 99)
        summary = _summary_of(way[own], rate * traffic.shares[own], traffic.targets_s[own])
    said = dict(re.findall(r"^(.+?) *: (\S+)$", summary, re.MULTILINE))
    pairs = zip(found.result(), rest.targets_s, strict=True)
    return {
        "rate": rate,
        "verdict": said["Result is"],
        "its_own_rate": float(said["Scheduled samples per second"]),
        "p95_ms": int(said["95.00 percentile latency (ns)"]) / 1e6,
        "target_ms": 1e3 * traffic.targets_s[own],
        "others_in_time": min(float(np.mean(np.less_equal(*pair))) for pair in pairs),
    }
