"""The command as a release pipeline uses it."""

import json
import statistics

import onnx
import pytest

from benchmarks.replay import ReplayAgent
from support import models
from support.processes import Command
from trimfleet.cli import exit_status
from trimfleet.cli.main import main
from trimfleet.client import Budget
from trimfleet.client.onnx_files import weights
from trimfleet.core.errors import LimitError
from trimfleet.core.manifest import FORMAT, MANIFEST
from trimfleet.core.model import Selection
from trimfleet.proto.convert import parse


class TwiceAsFast(ReplayAgent):
    """Its deliveries' turns show the speedups that are `scripted`, and after those always 2."""

    scripted = ()

    async def start(self, address, blobs):
        self.blobs, self.deliveries = blobs, []
        return await super().start(address, blobs)

    async def Evaluate(self, request, context):
        response = await super().Evaluate(request, context)
        if request.deliver:
            turns, *self.scripted = self.scripted or [[2]]
            found, (selection, *_) = response.evaluation, request.selections
            found.reference_ms = statistics.median(turns) * found.latency_ms
            found.turn_speedups.extend(turns)
            kernels = [
                {"task": each.workload.partition("/")[0], "candidate": each.key}
                for each in parse(selection, Selection).candidates
            ]
            manifest = {"format": FORMAT, "kernels": kernels}
            found.files[MANIFEST] = self.blobs.add(json.dumps(manifest).encode())
            self.deliveries.append(selection)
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


def test_a_required_speedup_is_judged_on_new_timings(site, tmp_path, capsys):
    agent = site.replay("a", kind=TwiceAsFast)
    client = site.start_scheduler("a")
    noisy, quiet = [0.5, 0.6, 0.8, 0.9, 1.7, 2, 3], [1.5] * 21
    agent.scripted = [noisy]
    job = client.wait(client.submit(site.model(), budget=Budget(trials=4))[0].id)

    def download(*flags):
        asked = ["download", job.id, f"--out={tmp_path}/o", "--json", *flags]
        status = main([*asked, "--scheduler", site.scheduler.address])
        printed = capsys.readouterr()
        assert printed.out, printed.err
        return status, json.loads(printed.out), printed.err

    status, line, text = download()
    assert (status, line["speedup_verdict"], line["speedup_range"]) == (0, "too_noisy", [0.6, 2])
    assert "too noisy to tell" in text and "slower" not in text and "never" not in text
    assert len(agent.deliveries) == 1

    agent.scripted = [noisy, quiet]
    status, line, text = download("--require-speedup=1.1")
    assert (status, line["speedup_met"], line["speedup_verdict"]) == (0, True, "faster")
    assert "2 new timings" in line["notes"][-1] and "0.90 times" in line["notes"][-1]
    assert agent.deliveries[1:] == agent.deliveries[:1] * 2, "the very candidates delivered"

    agent.scripted = [noisy] * 3
    status, line, text = download("--require-speedup=1.1")
    assert status == 3 and "3 new timings" in text and "too noisy to be sure" in text

    client.drain("a")
    status, line, text = download("--require-speedup=0.5")
    assert status == 0 and "could not be measured again: no ready device" in text
    assert client.get(job.id).result == job.result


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
