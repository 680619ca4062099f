"""What each release wrote still opens. Only copies are opened, since opening migrates them."""

import contextlib
import hashlib
import json
import platform
import shutil
import sqlite3

import numpy as np
import onnxruntime
import pytest
from compatibility.make_fixtures import AGENT, HERE, ISA, seen_by

from trimfleet.agent.config import AgentConfig
from trimfleet.agent.devices import discover_cpu
from trimfleet.cli.commands.tuning.job_file import read_job_file
from trimfleet.client import Client, embedded_fleet
from trimfleet.core.text.config import read_config
from trimfleet.runtime import load
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.server.daemon.config import ServerConfig

RELEASES = sorted(path.name for path in (HERE / "releases").iterdir())
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the fixtures are for x86-64")


@pytest.fixture(scope="module", params=RELEASES)
def kept(request, tmp_path_factory):
    return shutil.copytree(
        HERE / "releases" / request.param, tmp_path_factory.mktemp("release") / "kept"
    )


@pytest.fixture(params=[name for name in RELEASES if name != "0.1.0"])
def since_0_2(request):
    """For the files that 0.1.0 could not write or read. They are only read, so need no copy."""
    return HERE / "releases" / request.param


def _move_to_this_host(kept):
    """A job resumes only on its own device class, so this host's takes that one's place."""
    theirs = json.loads((kept / "tuned/manifest.json").read_text())["device_class"]
    ours = discover_cpu(isa=ISA).device_class(threads=1)
    path = kept / "state/scheduler/trimfleet.db"
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        columns = database.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE t.type = 'table'"
        )
        for table, column in columns.fetchall():
            database.execute(
                f'UPDATE "{table}" SET "{column}" = replace("{column}", :theirs, :ours) '
                f'''WHERE typeof("{column}") = 'text' AND instr("{column}", :theirs)''',
                {"theirs": theirs, "ours": ours},
            )


@pytest.fixture(scope="module")
def opened(kept):
    """A client of the release's state, and what it saw there before any test changed it."""
    _move_to_this_host(kept)
    (config := kept / "later.toml").write_text(f'name = "later"\nisa = "{ISA}"\ngpus = []')
    with (
        embedded_fleet(kept / "state", agent_config=config) as fleet,
        Client(fleet.address, patience_s=0) as client,
    ):
        yield client, seen_by(client)


def _files(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@on_x86
def test_the_state_is_whole(kept, opened):
    assert opened[1] == json.loads((kept / "expected.json").read_text())


@on_x86
def test_the_done_job_downloads(kept, opened, tmp_path):
    client, seen = opened
    client.download(seen["jobs"]["tiny"]["id"], tmp_path / "tuned")
    assert _files(tmp_path / "tuned") == _files(kept / "tuned")


@on_x86
def test_the_tuned_model_runs(kept):
    with np.load(kept / "sample.npz") as sample:
        (y,) = load(kept / "tuned").run({"x": sample["x"]})
        np.testing.assert_allclose(y, sample["y"], rtol=1e-4, atol=1e-5)


@on_x86
def test_the_paused_job_goes_on_from_its_trials(opened):
    client, seen = opened
    job_id = seen["jobs"]["unfinished"]["id"]
    before = client.trials(job_id)
    assert before
    client.resume(job_id)
    for job, _ in client.watch(job_id):
        assert job.state == "running", job.failure
        if job.progress.trials > len(before):
            break
    client.cancel(job_id)
    after = client.trials(job_id)
    assert after[: len(before)] == before
    assert after[len(before)].trial.agent == "later"
    assert after[len(before)].trial.outcome in ("ok", "invalid")
    assert len({each.trial.candidate.key for each in after}) == len(after)


@on_x86
def test_the_records_import(kept, opened):
    """Their ids are in the store already, which would make them known."""
    client, lines = opened[0], len((kept / "records.jsonl").read_bytes().splitlines())
    gone = client.prune_records(agent=AGENT)
    assert gone >= 12
    imported = client.import_records(kept / "records.jsonl")
    assert (imported.problems, imported.added, imported.known) == ((), gone, lines - gone)


@on_x86
def test_the_filter_imports_and_judges(kept, opened):
    client, seen = opened
    version = client.import_filter(kept / "filter.safetensors")
    assert (version.number, version.adopted) == (len(seen["filters"]), True)
    assert client.evaluate_filter().version == version.number


def test_the_configs_load(kept):
    agent = read_config(AgentConfig, kept / "agent.toml", {})
    agent.validate()
    assert (agent.name, agent.cores, agent.memory) == ("süd", (0, 1, 4), 2**31)
    assert (agent.leave_when_idle, agent.tls.deny) == (5400, kept / "denied.txt")
    scheduler = read_config(SchedulerConfig, kept / "scheduler.toml", {})
    scheduler.validate()
    assert (scheduler.wait_for_agent, scheduler.blobs) == (600, kept / "blobs")
    assert [(pool.name, pool.max_agents, pool.idle) for pool in scheduler.pools] == [
        ("spot", 4, 300)
    ]


def test_the_job_file_loads(kept):
    jobs = read_job_file(kept / "jobs.toml")
    assert (jobs.budget.time, jobs.budget.energy, jobs.budget.inferences) == (600, 2e4, 2e7)
    small, text = jobs.model
    assert (small.path, small.shapes) == (kept / "models/tiny.onnx", {"x": (1, 3, 16, 16)})
    assert (small.goal, small.require_speedup) == (0.012, 1.2)
    assert (text.dims, text.inputs) == ({"batch": 1, "sequence": 128}, kept / "sample.npz")


@on_x86
def test_the_ranged_int8_model_runs_alone_and_in_onnx_runtime(since_0_2):
    folder, options = since_0_2 / "ranged", onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / "model.so"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    with np.load(since_0_2 / "ranged.npz") as sample:
        feed, want = {"x": sample["x"]}, sample["y"]
    for (y,) in (load(folder).run(feed), session.run(None, feed)):
        np.testing.assert_allclose(y, want, rtol=1e-4, atol=1e-5)


def test_the_configs_of_teams_and_of_the_server_load(since_0_2):
    scheduler = read_config(SchedulerConfig, since_0_2 / "teams.toml", {})
    scheduler.validate()
    assert (scheduler.keep_jobs, scheduler.currency) == (90 * 86_400, "EUR")
    (team,) = scheduler.teams
    assert (team.name, team.weight, team.max_stored) == ("search", 3, 2**30)
    assert (team.max_device_time, team.period, team.share_trials) == (36_000, "week", False)
    server = read_config(ServerConfig, since_0_2 / "server.toml", {})
    server.validate()
    assert [(model.name, model.slo) for model in server.models({})] == [
        ("tuned", 0.1),
        ("text", 0.02),
    ]
    assert (server.cores, server.block_calls, server.max_request) == ((0, 1), 0, 2**23)


def test_the_job_file_with_ranges_and_precision_loads(since_0_2):
    (model,) = read_job_file(since_0_2 / "ranged-jobs.toml").model
    assert (model.precision, model.max_error, model.versions) == ("int8", 0.05, 2)
    assert (model.calibration, model.usual) == (since_0_2 / "samples", ("length=24:5",))
    assert (model.dims, model.tags) == ({"length": "1..256"}, {"project": "search"})
