"""A user's script that knows only release 0.1.0's commands and Python API.

`begin` tunes a model and leaves a paused job. `go_on` uses what `begin` left. Both work in the
current folder, on its model.onnx and other.onnx.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from trimfleet.client import Budget, Client, JobState, Search, StopRule, embedded_fleet
from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.runtime import load

_PAUSED_TRIALS = 60


def trimfleet(*arguments: str) -> str:
    command = [str(Path(sys.executable).with_name("trimfleet")), *arguments, "--state=state"]
    return subprocess.check_output(command, text=True)


def as_json(*arguments: str) -> list[Any]:
    return [json.loads(line) for line in trimfleet(*arguments, "--json").splitlines()]


def check(folder: str, source: str) -> None:
    model = load(folder, threads=1)
    (port,) = model.manifest.inputs
    feed = {port.name: np.random.default_rng(0).random(port.shape).astype(port.dtype)}
    (want,) = onnxruntime.InferenceSession(source).run(None, feed)
    np.testing.assert_allclose(model.run(feed)[0], want, atol=1e-4 * abs(want).max())
    try:
        model.run({})
    except BadInputError:
        return
    raise AssertionError("a missing input was not refused")


def begin() -> None:
    (line,) = as_json("tune", "model.onnx", "--out=tuned", "--trials=12", "--stop=budget")
    assert line["checked"] and line["trials"] == 12 and line["latency_ms"] > 0, line
    check("tuned", "model.onnx")
    with embedded_fleet("state") as fleet, Client(fleet.address) as client:
        search = Search(tuner="random", stop=StopRule.BUDGET)
        (job,) = client.submit("other.onnx", budget=Budget(trials=_PAUSED_TRIALS), search=search)
        next(now for now, _ in client.watch(job.id) if now.progress.trials)
        client.pause(job.id)
        assert client.wait(job.id).state is JobState.PAUSED


def resume_and_download() -> None:
    with embedded_fleet("state") as fleet, Client(fleet.address) as client:
        (paused,) = client.jobs(state=JobState.PAUSED)
        before = client.trials(paused.id)
        client.resume(paused.id)
        job = client.wait(paused.id)
        after = client.trials(job.id)
        assert job.result and 0 < len(before) < len(after) == _PAUSED_TRIALS, job
        assert after[: len(before)] == before
        client.download(job.id, "other")
        (first,) = (each for each in client.jobs() if each.name == "model")
        client.download(first.id, "again")
        assert client.measure("tuned").latency_ms > 0
        try:
            client.get("no-such-job")
        except NotFoundError:
            return
    raise AssertionError("an unknown job was found")


def go_on() -> None:
    check("tuned", "model.onnx")
    resume_and_download()
    check("other", "other.onnx")
    check("again", "model.onnx")
    rows = list(csv.DictReader(trimfleet("trials", "model", "--csv").splitlines()))
    assert len(rows) == 12, rows
    assert rows[0]["task"] in trimfleet("explain", "model", rows[0]["task"])
    assert sum(total["trials"] for total in as_json("usage", "--by=model")) == 12 + _PAUSED_TRIALS
    assert as_json("profile", "tuned")[0]["kernels"]
    trimfleet("report", "model", "--out=report.html")
    trimfleet("records", "export", "records.jsonl")
    assert len(Path("records.jsonl").read_text().splitlines()) >= 12 + _PAUSED_TRIALS
    assert as_json("tune", "model.onnx", "--out=tuned", "--time=30s")[0]["checked"]
    check("tuned", "model.onnx")


if __name__ == "__main__":
    {"begin": begin, "go_on": go_on}[sys.argv[1]]()
