"""Teams in certificates and in the config, whose trials go where, and the audit log's bounds."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from support.stores import NASTY, added, job_named, records_of, with_store
from trimfleet.cli.commands.hosts import certs
from trimfleet.cli.parser import parser
from trimfleet.core.audit import AuditEntry
from trimfleet.core.errors import BadInputError, DeniedError, DiskFullError, TrimfleetError
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.text.config import Tls
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.teams import Team, Teams
from trimfleet.scheduler.filter_training import learner
from trimfleet.scheduler.jobs.tuning.share import JobShare
from trimfleet.scheduler.policy.ranking.shared_workloads import SharedWorkloads
from trimfleet.scheduler.services.access.auditing import Auditor
from trimfleet.scheduler.services.access.enforcing import Enforcer, guard_by_rules
from trimfleet.scheduler.store.audit import AuditFilter
from trimfleet.transport import authority
from trimfleet.transport.identity import Identity, Role, identity_in

TEAMS = Teams([Team("secret", share_trials=False)], in_use=True)


def test_a_renewal_keeps_the_team_unless_told_otherwise(tmp_path):
    authority.create(tmp_path / "ca", 10)

    def issue(*flags, role="user"):
        words = ["certs", "issue", tmp_path / "ca", role, "ann", "--out", tmp_path / "ann", *flags]
        certs.issue(parser().parse_args(list(map(str, words))))
        return authority.holder_of(tmp_path / "ann").team

    assert issue("--team", "vision") == issue() == "vision"
    for flags in (["--team", "a", "--team", "b"], ["--team", "user/bob"], ["--team", ""]):
        with pytest.raises(BadInputError, match="team"):
            issue(*flags)
    with pytest.raises(BadInputError, match="is in no team"):
        issue("--team", "a", "--host", "localhost", role="agent")
    assert (issue("--team", "speech"), issue("--no-team"), issue()) == ("speech", "", "")


@pytest.mark.parametrize("teams", [["a", "b"], ["user/bob"], [""]])
def test_a_certificate_of_a_sites_own_ca_needs_one_clear_team(tmp_path, teams):
    authority.create(tmp_path, 10)
    uris = ["trimfleet://user/ann", *(f"trimfleet://team/{team}" for team in teams)]
    pem, _ = authority.Authority(tmp_path).mint(SimpleNamespace(name="ann", uris=uris), "host", 1)
    with pytest.raises(DeniedError, match="no clear team"):
        identity_in(pem)


def test_settings_of_teams_that_cannot_work_are_refused(tmp_path):
    files = Tls.in_folder(tmp_path)

    def validate(*names, use_teams=True, tls=files):
        teams = tuple(map(Team, names))
        SchedulerConfig(listen="unix:s", tls=tls, use_teams=use_teams, teams=teams).validate()

    validate("vision", "user/ann", "*")
    for said, call in {
        "more than one team is named 'a'": lambda: validate("a", "a"),
        "'a b' cannot be a team": lambda: validate("a b"),
        "no effect without `use_teams": lambda: validate("a", use_teams=False),
        "needs [tls]": lambda: validate(tls=None),
    }.items():
        with pytest.raises(BadInputError, match=re.escape(said)):
            call()


def test_unshared_trials_reach_no_forecast_and_no_training(location, monkeypatch):
    taught = []

    async def trainer(request):
        taught.extend(subject.device_class for subject, _ in request.examples)
        raise TrimfleetError("enough")

    async def work(store):
        store.teams = TEAMS
        for team in ("secret", "vision"):
            await store.save(await added(store, team, team=team), records=records_of(team, 2))
        await store.trials.add(records_of("imported", 2))
        with pytest.raises(TrimfleetError, match="enough"):
            await learner.Learner(store, 0).train(FilterMode.PUBLISHED)
        return {
            team: [
                device_class
                for device_class in ("secret", "vision", "imported")
                if await store.trials.known(device_class, ["w"], TEAMS.pooled_with(team))
            ]
            for team in ("secret", "speech")
        }

    monkeypatch.setattr(learner, "_run_trainer", trainer)
    assert with_store(location, work) == {"secret": ["secret"], "speech": ["vision", "imported"]}
    assert taught == ["vision", "imported"]


def test_running_jobs_pool_trials_only_between_teams_that_share():
    workloads, (record,) = SharedWorkloads(), records_of("class", 1)
    arbiter = SimpleNamespace(
        workloads=workloads, join=lambda _: (None, None), ranking_of=lambda _: None
    )
    jobs = {"s1": "secret", "s2": "secret", "v": "vision", "p": "speech"}
    for name, team in jobs.items():
        share = JobShare(arbiter, SimpleNamespace(job=job_named(name, team=team)))
        share.offer(["w"], beyond_team=TEAMS.shares_trials(team))
    for maker, hearer in (("s1", "s2"), ("v", "p")):
        workloads.publish(maker, record.trial)
        assert [name for name in jobs if workloads.take_news(name)] == [hearer]


def test_old_entries_are_pruned_and_refusals_are_bounded(location, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1e9)

    async def work(store):
        await store.audit.add(*(AuditEntry(at, NASTY, "t", "submit") for at in (1.0, 2.0, 3.0)))
        await store.audit.prune(2.5)
        auditor, bob = Auditor(store), Identity(Role.USER, "bob")
        for number in (0, 0, *range(100)):
            await auditor.record_refusal(bob, job_named(str(number)), "GetJob")
        return (await store.audit.page(500, None, AuditFilter()))[0][::-1]

    kept, *refusals = with_store(location, work)
    assert (kept.at, kept.user) == (3.0, NASTY)
    assert [entry.job for entry in refusals] == list(map(str, range(20)))


def test_nothing_is_downloaded_unrecorded_and_no_hang_up_hides_a_change(tmp_path):
    async def work(store):
        request, wrap = SimpleNamespace(id="j"), Enforcer(store, guard_by_rules(None)).wrap
        await added(store, "j")
        begun, may_end = asyncio.Event(), asyncio.Event()

        async def cancel(*_):
            begun.set()
            await may_end.wait()

        call = asyncio.create_task(wrap("CancelJob", cancel, False)(request, None))
        await begun.wait()
        call.cancel()
        may_end.set()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        entries, _ = await store.audit.page(5, None, AuditFilter())
        assert [(entry.action, entry.job) for entry in entries] == [("cancel", "j")]

        async def download(*_):
            yield b"weights"

        async def full(*_):
            raise DiskFullError("the disk is full")

        store.audit.add = full
        with pytest.raises(DiskFullError):
            await anext(wrap("DownloadResult", download, True)(request, None))

    with_store(tmp_path / "store.db", work)
