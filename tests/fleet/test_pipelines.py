"""The command as a release pipeline uses it."""

import json

import onnx
import pytest

from benchmarks.replay import ReplayAgent
from support import models
from support.processes import Command
from trimfleet.cli import exit_status
from trimfleet.cli.main import main
from trimfleet.client import Budget, weights
from trimfleet.core.errors import LimitError


class TwiceAsFast(ReplayAgent):
    async def Evaluate(self, request, context):
        response = await super().Evaluate(request, context)
        response.evaluation.reference_ms = 2 * response.evaluation.latency_ms
        return response


def test_a_job_file_with_required_speedups(site, tmp_path, capsys):
    site.replay("a", kind=TwiceAsFast)
    site.start_scheduler("a")
    tables = (
        f'[[model]]\npath = "{site.model()}"\nname = "{name}"\nrequire_speedup = {required}\n'
        for name, required in (("a/hit", 2), ("miss", 2.001))
    )
    (tmp_path / "jobs.toml").write_text("[budget]\ntrials = 4\n" + "".join(tables))
    flags = ["--scheduler", site.scheduler.address, "--json"]
    command = Command("tune", tmp_path / "jobs.toml", "--out", tmp_path / "o", *flags).finish()
    assert command.status == 3, command.stderr
    hit, miss = command.lines
    assert [(each["speedup"], each["speedup_met"]) for each in (hit, miss)] == [
        (2, True),
        (2, False),
    ]
    assert (hit["out"], miss["out"]) == (str(tmp_path / "o/a_hit"), str(tmp_path / "o/miss"))
    assert (tmp_path / "o/miss/trials.jsonl").exists()
    assert hit["trials"] + miss["trials"] == 4
    assert "miss misses the required speedup of 2.001: it is 2.00 times" in command.stderr
    assert miss["job"] in command.stderr
    assert miss["report"] == str(tmp_path / "o/miss/report.html")
    assert miss["report"] in command.stderr
    assert not {"\x1b", "\r"} & set(command.stdout + command.stderr)

    for number, (required, status, met) in enumerate([("", 0, None), (2, 0, True), (3, 3, False)]):
        for verb in (["watch"], ["download", f"--out={tmp_path}/{number}"]):
            asked = [f"--require-speedup={required}"] * bool(required)
            assert main([*verb, miss["job"], *flags, *asked]) == status
            assert json.loads(capsys.readouterr().out)["speedup_met"] is met


def test_any_other_status_outranks_a_missed_speedup():
    assert [exit_status.worst([3, other]) for other in (0, 1, 2, 130)] == [3, 1, 2, 130]


def test_shards_and_the_sample_reach_the_agent(site, monkeypatch, capsys):
    site.replay("a")
    client = site.start_scheduler("a", config='max_upload = "100kB"')
    text = "g (float[1] x) => (float[1] y) { y = Relu(x) }"
    model = models.model(text, a=(20_000,), b=(20_000,))
    onnx.save(model, path := site.folder / "m.onnx", save_as_external_data=True)
    with pytest.raises(LimitError, match="m.onnx is 156.* KiB.*`max_upload`.*and its agents"):
        client.submit(path)
    monkeypatch.setattr(weights, "EMBED_UP_TO_BYTES", 10**5)
    monkeypatch.setattr(weights, "SHARD_BYTES", 10**5)
    job = client.wait(client.submit(path, inputs={"x": [0.5]}, budget=Budget(trials=0))[0].id)
    assert len(set(job.tune.source.blobs)) == 4
    assert all((site.folder / "a-blobs" / digest).exists() for digest in job.tune.source.blobs)

    (job,) = client.submit(path, name="réseau", budget=Budget(trials=0))
    client.wait(job.id)
    flags, ascii_only = ("--scheduler", site.scheduler.address), {"PYTHONIOENCODING": "ascii"}
    assert "r\\xe9seau" in Command("watch", job.id, *flags, env=ascii_only).finish().stdout

    # This agent does not time ONNX Runtime, so no requirement can be met.
    assert (
        main(["watch", job.id, "--scheduler", site.scheduler.address, "--require-speedup=.1"]) == 3
    )
    assert "ONNX Runtime was not timed" in capsys.readouterr().err
