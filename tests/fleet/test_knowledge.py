"""Records, memory and the filter's versions, through a real scheduler."""

import codecs
import json
import time

import psutil
import pytest
from msgspec.structs import replace

from support import landscape
from support.processes import Command, eventually
from trimfleet.client import Budget, FilterMode, Search
from trimfleet.core.errors import BadInputError, NotFoundError, WrongStateError
from trimfleet.core.model import Analysis
from trimfleet.scheduler.data.records import to_lines


def tuned(client, model, **options):
    job = client.wait(client.submit(model, **options)[0].id)
    assert job.state == "done", job.failure
    return job


def start(site, config=""):
    """With an agent whose one task has its best far from its starts."""
    agent, task = site.replay("a", trial_s=0), landscape.task()
    costs = {each.key: landscape.cost(task, each) or 999 for each in landscape.everything(task)}
    agent.recording = replace(
        agent.recording, analysis=Analysis((task,), 0), latency_us={"t": costs}
    )
    return site.start_scheduler("a", config=config)


def knobs(site, job):
    return [trial["candidate"]["knobs"] for trial in site.trials(job)]


def test_nothing_is_learnt_twice_unless_asked(site):
    client, model = start(site), site.model()
    short = tuned(client, model, budget=Budget(trials=5))
    rest = tuned(client, model)
    assert rest.progress.trials and not any(
        each in knobs(site, short) for each in knobs(site, rest)
    )
    assert tuned(client, model, search=Search("genetic")).progress.trials == 0
    afresh = tuned(client, model, search=Search(retune=True), budget=Budget(trials=5))
    assert knobs(site, afresh) == knobs(site, short)
    assert client.export_records(site.folder / "all") == 5
    assert tuned(client, model).progress.trials > 0  # It goes on from the fresh ones.
    with pytest.raises(BadInputError, match="no tuner 'best'"):
        client.submit(model, search=Search("best"))


def test_records_carry_knowledge_to_an_empty_store_past_damaged_lines(site):
    client, model, path = start(site), site.model(), site.folder / "é records.jsonl"
    count = tuned(client, model).progress.trials
    assert client.export_records(path) == count
    with pytest.raises(NotFoundError, match=r"'another'\. The store has: \w"):
        client.export_records(path, device_class="another")
    assert client.prune_records(agent="a") == count
    lines = path.read_bytes().splitlines()
    negative = json.loads(lines[0]) | {"id": "x"}
    negative["trial"]["measurements"][0]["latency_us"] = -1
    damaged = [lines[0][:50], b"\xff\x00", b'{"version": 2}', json.dumps(negative).encode()]
    damaged += [b"[" * 2**21, b'{"a":' * 100_000]
    path.write_bytes(codecs.BOM_UTF8 + b"\r\n".join([lines[0], *damaged, b" ", *lines[1:]]))
    found = client.import_records(path)
    assert (found.added, found.known, found.damaged) == (count, 0, len(damaged))
    assert found.problems[2] == "line 4: it has version 2, and this trimfleet reads 1"
    assert client.import_records(path).known == count
    assert tuned(client, model).progress.trials == 0
    for wrong, said in ((model, "holds no record"), (site.folder, "regular"), ("none", "read")):
        with pytest.raises(BadInputError, match=said):
            client.import_records(wrong)


def test_pruning_takes_what_meets_every_condition(site):
    client, now = site.start_scheduler(), time.time()
    tasks = {"old bad": (0, "bad"), "new bad": (now, "bad"), "old": (0, "good")}
    records = [r for n, how in tasks.items() for r in landscape.records(landscape.task(n), *how)]
    (site.folder / "r").write_bytes(to_lines(records))
    client.import_records(site.folder / "r")
    assert client.prune_records(older_than_s=3600, dry_run=True) == 320
    assert client.prune_records(older_than_s=3600, agent="bad") == 160
    assert sorted(site.scheduler.rows("select workload from subjects")) == [("new bad",), ("old",)]
    with pytest.raises(BadInputError, match="--older-than or --agent"):
        client.prune_records()


def test_a_workloads_trials_age_together_and_no_number_is_given_twice(site):
    client, (first, *later) = site.start_scheduler(), landscape.records(landscape.task(), 0)
    (site.folder / "r").write_bytes(to_lines([first, *(replace(r, at=time.time()) for r in later)]))
    client.import_records(site.folder / "r")
    assert client.prune_records(older_than_s=3600) == 0
    assert client.prune_records(older_than_s=0) == 160
    client.import_records(site.folder / "r")
    assert site.scheduler.rows("select min(number) from trials") == [(161,)]


def test_what_a_retune_replaced_comes_back_by_an_import_or_a_prune(site):
    client, model, path = start(site), site.model(), site.folder / "r"
    count = tuned(client, model).progress.trials
    client.export_records(path)
    path.write_bytes(path.read_bytes().replace(b'"agent":"a"', b'"agent":"sound"'))
    client.prune_records(agent="a")
    for _ in range(2):
        assert client.import_records(path).added == count
        tuned(client, model, search=Search(retune=True), budget=Budget(trials=2))
        assert client.export_records(site.folder / "now") == 2
    assert client.prune_records(agent="a") == 4
    assert client.export_records(site.folder / "now") == count
    assert tuned(client, model).progress.trials == 0


@pytest.mark.sweep
def test_a_filter_is_trained_in_the_background_and_outlives_a_restart(site):
    client, path = start(site, "retrain_every = 800"), site.folder / "f.safetensors"
    with pytest.raises(WrongStateError, match="no trials"):
        client.evaluate_filter()
    records = [r for w in (2, 4, 8) for r in landscape.records(landscape.task(f"w{w}", w))]
    (site.folder / "r").write_bytes(to_lines(records))
    client.import_records(site.folder / "r")
    tuned(client, site.model(), search=Search("random"), budget=Budget(trials=12))
    (newest, shipped) = eventually(lambda: (found := client.filters())[1:] and found)
    assert (newest.number, newest.adopted, shipped.number) == (1, True, 0)
    mapped = psutil.Process(site.scheduler.process.pid).memory_maps()
    assert not any("libtorch" in each.path for each in mapped)
    assert client.evaluate_filter().failures_dropped > 0.9

    site.scheduler.stop()
    client = site.start_scheduler("a")
    on, off = (
        tuned(client, site.model(), search=Search("random", mode), budget=Budget(trials=20))
        for mode in (FilterMode.ON, FilterMode.OFF)
    )
    assert on.progress.filtering.dropped > off.progress.filtering.dropped == 0
    assert client.export_filter(path, version=0) == 0
    assert client.import_filter(path).number == client.evaluate_filter().version == 2
    with pytest.raises(NotFoundError):
        client.export_filter(path, version=9)


@pytest.mark.sweep
def test_the_commands_work_on_an_embedded_store(tmp_path):
    def run(*args, status=0):
        command = Command(*args, "--state", tmp_path / "state", cwd=tmp_path).finish()
        assert command.status == status, command.stderr
        return command

    (tmp_path / "in").write_bytes(to_lines(landscape.records(landscape.task())) + b"oops\n")
    done = run("records", "import", "in")
    assert "added 160" in done.stdout and "in: skipped line 161" in done.stderr
    assert "in use" in run("filter", "train", "--published").stdout
    assert run("filter", "evaluate", "--published", "--json").lines[0]["trials"] == 160
    assert "wrote version 1" in run("filter", "export", "f", "--published").stdout
    assert "not a filter" in run("filter", "import", "in", status=2).stderr
    assert "cannot write" in run("records", "export", "no/such/folder", status=2).stderr
    assert run("records", "prune", "--older-than", "90d", "--json").lines == [{"trials": 160}]
