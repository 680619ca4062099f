"""Keeps what this release writes, for later ones to open. `make fixtures` runs it, on x86-64."""

import getpass
import importlib.metadata
import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from support import models
from trimfleet.client import Budget, Client, Sampling, Search, StopRule, embedded_fleet
from trimfleet.core.manifest import read_manifest
from trimfleet.runtime import load

HERE = Path(__file__).parent
# The baseline instruction set, so that the model loads on any x86-64 host.
AGENT, ISA = "fixture", "x86-64"
_CONFIG = f'name = "{AGENT}"\nisa = "{ISA}"\ngpus = []\nwatts_per_core = 5\nprice_per_hour = 0.36'
# A throttling job keeps its model's path, which must be the same on every machine.
_SCRATCH = Path("/tmp/trimfleet-fixtures")


def seen_by(client):
    """What a release must find in the state. Add only what the first release can say too."""
    jobs = {}
    for job in client.jobs():
        found = jobs[job.name] = {"id": job.id, "state": job.state, "cpu_s": job.usage.cpu_s}
        found["events"] = [[e.kind, e.message] for _, some in client.watch(job.id) for e in some]
        if job.result:
            found["latency_ms"] = job.result.evaluation.latency_ms
            found["stop_reason"] = job.result.stop_reason
            found["trials"] = [
                [each.task, each.trial.candidate.key, each.trial.outcome, each.trial.latency_us]
                for each in client.trials(job.id)
            ]
        if job.throttled:
            found["points"] = [[each.setting, each.energy_mj] for each in job.throttled.points]
    return {"jobs": jobs, "filters": [[each.number, each.origin] for each in client.filters()]}


def _tune_for_a_range_in_int8(client, scratch, out):
    """Many small nodes, so that even the baseline instruction set beats ONNX Runtime's own."""
    text = """ranged (float[rows,16] x) => (float[rows,8] y) {
        a = MatMul(x, w) b = Add(a, bias) c = Relu(b) d = Mul(c, bias) e = Abs(d) f = Sub(e, bias)
        g = MatMul(f, v) h = Neg(g) i = Abs(h) j = Add(i, g) y = Sub(j, h)
    }"""
    model = models.save(scratch / "ranged.onnx", text, w=(16, 16), bias=(16,), v=(16, 8))
    random = np.random.default_rng(0)
    samples = [{"x": random.standard_normal((rows, 16), np.float32)} for rows in range(9, 25)]
    (job,) = client.submit(
        model,
        budget=Budget(trials=4),
        threads=1,
        dims={"rows": (1, 32)},
        usual=[{"rows": 2}],
        precision="int8",
        calibration=samples,
        max_error=0.1,
        tags={"project": "search"},
    )
    assert client.wait(job.id).result
    client.download(job.id, scratch / "ranged")
    manifest = read_manifest(shutil.copytree(scratch / "ranged", out / "ranged"))
    assert manifest.precision == "int8"
    assert any(node.domain for node in onnx.load(out / "ranged/model.onnx").graph.node)
    x = random.standard_normal((19, 16), np.float32)
    np.savez(out / "ranged.npz", x=x, y=load(out / "ranged").run({"x": x})[0])


def _work(client, scratch, out):
    model = models.tiny_cnn(scratch / "tiny.onnx")
    x = np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)
    (y,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    np.savez(out / "sample.npz", x=x, y=y)

    search = Search(stop=StopRule.BUDGET)
    (tuning,) = client.submit(model, budget=Budget(trials=12), search=search, threads=1)
    assert client.wait(tuning.id).result
    client.download(tuning.id, scratch / "tuned")
    shutil.copytree(scratch / "tuned", out / "tuned")

    sampling = Sampling(percentile=50, seconds=0.2)
    throttling = client.throttle(scratch / "tuned", slo_ms=1000, sampling=sampling)
    assert client.wait(throttling.id).throttled

    _tune_for_a_range_in_int8(client, scratch, out)

    model = models.one_matmul(scratch / "unfinished.onnx")
    (paused,) = client.submit(model, budget=Budget(trials=1000), search=search, threads=1)
    next(job for job, _ in client.watch(paused.id) if job.progress.trials)
    client.pause(paused.id)
    assert client.wait(paused.id).state == "paused"

    client.export_records(out / "records.jsonl")
    client.export_filter(out / "filter.safetensors")
    client.import_filter(out / "filter.safetensors")
    (out / "expected.json").write_text(json.dumps(seen_by(client), indent=1) + "\n")


def _require_anonymous(folder):
    paths = (HERE.parents[1], sys.prefix, Path.home(), _SCRATCH.parent)
    names = "|".join(map(re.escape, (socket.gethostname(), getpass.getuser())))
    # As a string, in a path or in an address: a short name also occurs by chance.
    private = [rf'["/@:]({names})["/@:]', *(re.escape(f"{path}/") for path in paths)]
    for path in filter(Path.is_file, folder.rglob("*")):
        data = path.read_bytes().replace(bytes(_SCRATCH), b"")
        if found := re.search(os.fsencode("|".join(private)), data):
            sys.exit(f"{path.name} holds {os.fsdecode(found[0])}")


def main():
    kept = HERE / "releases" / importlib.metadata.version("trimfleet")
    if kept.exists():
        sys.exit(f"{kept} exists, and a release's fixtures are never made again")
    scratch, out = _SCRATCH, _SCRATCH / "fixtures"
    scratch.mkdir(0o700)
    try:
        shutil.copytree(HERE / "inputs", out)
        (scratch / "agent.toml").write_text(_CONFIG)
        with (
            embedded_fleet(scratch / "state", agent_config=scratch / "agent.toml") as fleet,
            Client(fleet.address) as client,
        ):
            _work(client, scratch, out)
        shutil.copytree(
            scratch / "state/scheduler", out / "state/scheduler", ignore=lambda *_: ["lock"]
        )
        _require_anonymous(out)
        shutil.copytree(out, kept)
    finally:
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
