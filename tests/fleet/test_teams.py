"""Teams on a real scheduler: teammates, namesakes, shared trials, and the audit log."""

import csv
import io
import json

import pytest

from support import teams
from support.processes import Command, eventually
from trimfleet.client import Budget, Entry, Search
from trimfleet.core import errors
from trimfleet.core.manifest import WEIGHTS
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import blobs_pb2

PRIVATE = 'use_teams = true\n[[teams]]\nname = "secret"\nshare_trials = false'


def exported(client, site):
    client.export_records(file := site.folder / "records.jsonl")
    return {json.loads(line)["id"] for line in file.read_text().splitlines()}


def fetch(client, digest):
    with translated("the scheduler"):
        return list(client._blobs.GetBlob(blobs_pb2.GetBlobRequest(digest=digest)))


def candidates(client, job):
    return {(each.task, each.trial.candidate.key) for each in client.trials(job.id)}


def test_teammates_read_a_job_and_namesakes_of_other_teams_get_nothing_of_it(site):
    agent = teams.start(site, "use_teams = true\nmax_jobs_per_user = 1")
    ann, mate = teams.client_of(site, "ann", "vision"), teams.client_of(site, "bob", "vision")
    namesake, model = teams.client_of(site, "ann", "speech"), site.model()
    done = teams.tuned(ann, site.model())
    mate.download(done.id, site.folder / "out")
    with pytest.raises(errors.NotFoundError, match="Upload it first"):
        fetch(mate, done.tune.source.blob)

    agent.held = model
    (first,) = ann.submit(model, request_id="1")
    with pytest.raises(errors.DeniedError, match="belongs to ann"):
        mate.cancel(first.id)
    (second,) = namesake.submit(model, request_id="1", resume=True)
    assert (first.team, second.team) == ("vision", "speech")
    assert [job.id for job in ann.submit(model, request_id="1")] == [first.id]
    assert [job.id for job in namesake.jobs()] == [second.id]
    assert [job.id for job in site.client.jobs(team="speech")] == [second.id]
    eventually(lambda: len(site.client.ranking()) == 2)
    assert [(place.job, place.position) for place in namesake.ranking()] == [(second.id, 1)]

    (site.folder / "deny").write_text("team/speech\n")
    eventually(lambda: "team speech is on the deny" in str(teams.error_of(namesake.agents)))
    assert ann.agents()


def test_a_site_keeps_its_behaviour_until_it_switches_teams_on(site):
    teams.start(site, "")
    old, bob = teams.client_of(site, "ann"), teams.client_of(site, "bob", "speech")
    job = teams.tuned(old, site.model())
    bob.download(job.id, site.folder / "out")
    assert [(e.user, e.action) for e in old.audit()] == [("bob", "download"), ("ann", "submit")]
    assert not list(bob.audit())

    teams.restart(site, "use_teams = true")
    ann, bob = teams.client_of(site, "ann", "vision"), teams.client_of(site, "bob", "speech")
    assert ann.get(job.id).team_or_own == "user/ann"
    for other in (bob, teams.client_of(site, "cat", "vision")):
        with pytest.raises(errors.NotFoundError, match="You see only the jobs of the team"):
            other.get(job.id)


def test_trials_are_shared_unless_a_team_opts_out(site):
    teams.start(site, PRIVATE)
    hidden, model = teams.client_of(site, "sam", "secret"), site.model()
    ann, bob = teams.client_of(site, "ann", "vision"), teams.client_of(site, "bob", "speech")

    private = teams.tuned(hidden, model)
    first = teams.tuned(ann, model)
    second = teams.tuned(bob, model)
    # A job on an empty store begins with the same candidates, and one that recalls them does not.
    assert candidates(hidden, private) & candidates(ann, first)
    assert not candidates(ann, first) & candidates(bob, second)

    def trials_known(client, job):
        return sum(client.explain(job.id, task).trials for task in "xyz")

    own = {job.id: len(site.trials(job)) for job in (private, first, second)}
    assert trials_known(hidden, private) == own[private.id]
    assert trials_known(ann, first) == own[first.id] + own[second.id]

    records = [exported(client, site) for client in (hidden, ann, bob)]
    assert list(map(len, records)) == list(own.values())
    assert exported(site.client, site) == records[1] | records[2]

    # Measuring afresh replaces only the trials that the job would have used.
    teams.tuned(hidden, model, search=Search(retune=True))
    assert exported(ann, site) == records[1]
    assert not (again := exported(hidden, site)) & records[0]
    teams.tuned(bob, model, search=Search(retune=True))
    assert exported(hidden, site) == again
    assert not exported(ann, site)


def test_the_audit_log_through_the_commands(site):
    teams.start(site)
    ann, bob = teams.client_of(site, "ann", "vision"), teams.client_of(site, "bob", "speech")
    job = teams.tuned(ann, site.model())
    ann.download(job.id, site.folder / "out")
    root, digest = (
        teams.client_of(site, "root", "speech", "admin"),
        job.result.evaluation.files[WEIGHTS],
    )
    fetch(root, digest)
    for _ in range(3):
        assert isinstance(teams.error_of(lambda: bob.cancel(job.id)), errors.NotFoundError)
    assert isinstance(teams.error_of(lambda: ann.cancel(job.id)), errors.WrongStateError)
    root.prune_records(agent="a", dry_run=True)
    root.prune_records(agent="b")
    root.drain("a")

    def entries(client, **wanted):
        return [(e.user, e.team, e.action, e.job, e.detail) for e in client.audit(**wanted)]

    of_the_job = [
        ("bob", "speech", "refused", job.id, "CancelJob"),
        ("root", "", "download", job.id, f"blob {digest}"),
        ("ann", "vision", "download", job.id, "model"),
        ("ann", "vision", "submit", job.id, ""),
    ]
    of_the_site = [("root", "", "drain", "", "a"), ("root", "", "prune", "", "0 trials")]
    assert entries(root) == of_the_site + of_the_job
    assert entries(ann) == entries(root, job=job.id) == of_the_job
    assert entries(root, team="speech") == entries(root, user="bob") == of_the_job[:1]
    assert entries(bob) == entries(bob, user="bob") == []

    tls = teams.certificate(site, "user", "ann", "vision")
    flags = ("--scheduler", site.scheduler.address, "--tls", tls)
    printed = Command("audit", "--since", "1d", "--action", "download", "--csv", *flags).finish()
    rows = list(csv.DictReader(io.StringIO(printed.stdout)))
    assert [(row["user"], row["job_team"]) for row in rows] == [
        ("root", "vision"),
        ("ann", "vision"),
    ]
    table = Command("jobs", "--team", "vision", *flags).finish().stdout.splitlines()
    assert [line.split()[2:4] for line in table] == [["OWNER", "TEAM"], ["ann", "vision"]]


def test_a_later_opt_out_undoes_a_retune_and_holds_for_commands_on_the_state(site):
    teams.start(site)
    ann, model = teams.client_of(site, "ann", "vision"), site.model()
    teams.tuned(ann, model)
    before = exported(ann, site)
    teams.tuned(teams.client_of(site, "sam", "secret"), model, search=Search(retune=True))
    assert before and not exported(ann, site)
    teams.restart(site, PRIVATE)
    assert exported(site.client, site) == before
    site.scheduler.stop()
    file = site.folder / "from-state.jsonl"
    assert Command("records", "export", file, "--state", site.scheduler.state).finish().status == 0
    assert {json.loads(line)["id"] for line in file.read_text().splitlines()} == before


def test_a_paused_job_goes_on_after_its_owner_joins_a_team_and_its_sibling_is_deleted(site):
    teams.start(site)
    alone, entries = teams.client_of(site, "ann"), [Entry(site.model()), Entry(site.model())]
    settings = {"budget": Budget(trials=12), "resume": True}
    site.client.drain("a")
    gone, paused = alone.submit_group(entries, **settings)
    alone.cancel(gone.id)
    alone.delete(gone.id)
    alone.pause(paused.id)
    assert alone.wait(paused.id).state == "paused"
    again, resumed = teams.client_of(site, "ann", "vision").submit_group(entries, **settings)
    assert (resumed.id, again.group, again.team) == (paused.id, paused.group, "")
