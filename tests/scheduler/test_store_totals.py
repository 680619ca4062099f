"""The store's totals, blobs of jobs and audit log, on SQLite and on PostgreSQL alike."""

import time

from msgspec.structs import replace

from support.stores import NASTY, added, records_of, with_store
from trimfleet.core.audit import AuditEntry
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase
from trimfleet.core.history import Grouping
from trimfleet.core.job import JobState, Result, Selector, StopReason
from trimfleet.core.model import Evaluation, Source
from trimfleet.scheduler.data.totals import Spent
from trimfleet.scheduler.pages.tally import tally
from trimfleet.scheduler.store.audit import AuditFilter
from trimfleet.scheduler.store.job_blobs import OUTPUTS, Use
from trimfleet.scheduler.store.summaries import DAY_S

RED, BLUE = frozenset({"red"}), frozenset({"blue"})


def cost(device_s, source=EnergySource.MEASURED):
    energy = Energy(Component.GPU, Phase.RUN, source, "meter", 10.0 * device_s)
    return Cost(cpu_s=1.0, device_s=device_s, energy=(energy,), money=device_s / 2)


def test_usage_is_totalled_by_each_grouping_for_a_period_and_some_teams(location):
    async def check(store):
        first = await added(store, "1", owner="ann", team="red", tags={"a": "1", NASTY: "2"})
        second = await added(store, "2", owner="ann", selector=Selector("", {"zone": "n"}))
        first.usage.add(cost(2))
        second.usage.add(cost(3, EnergySource.ESTIMATED))
        await store.save(first)
        await store.save(replace(second, state=JobState.FAILED))

        async def seconds(by, **more):
            return {total.key: total.device_s for total in await store.usage.totals(by, **more)}

        (ann,) = await store.usage.totals(Grouping.OWNER)
        assert (ann.key, ann.jobs, ann.failed, ann.money) == ("ann", 2, 1, 2.5)
        assert (ann.measured_j, ann.estimated_j) == (20, 30)
        assert await seconds(Grouping.TEAM) == {"red": 2, "user/ann": 3}
        assert await seconds(Grouping.MODEL, teams=RED) == {NASTY: 2}
        assert await seconds(Grouping.LABEL) == {"": 2, "zone=n": 3}
        assert await seconds(Grouping.TAG) == {"": 3, "a=1": 2, f"{NASTY}=2": 2}
        assert await seconds(Grouping.TAG, only_key="a") == {"": 3, "a=1": 2}
        assert await seconds(Grouping.OWNER, since=1) == {}
        assert (await tally(store, "USD", RED)).joules == {EnergySource.MEASURED: 20}
        assert (await tally(store, "USD")).device_s == 5

    with_store(location, check)


def test_spending_counts_on_the_day_on_which_it_was_saved(location, monkeypatch):
    async def check(store):
        job = await added(store, "j", team="red")
        for day, device_s in ((100, 1), (100, 2), (101, 4), (101, 8)):
            monkeypatch.setattr(time, "time", lambda day=day: (day + 0.5) * DAY_S)
            job.usage.add(cost(device_s))
            await store.save(job)
        for state in (JobState.RUNNING, JobState.DONE):
            await store.save(replace(job, state=state))
            assert await store.usage.spent("red", 100 * DAY_S, 101 * DAY_S) == Spent(3, 30, 0, 1.5)
            assert (await store.usage.spent("red", 101 * DAY_S)).device_s == 12
        await store.add_cost("j", cost(16))
        await store.usage.charge(cost(32), team="red", owner="ann", name="m", currency="")
        assert (await store.usage.spent("red", 101 * DAY_S)).device_s == 60
        assert await store.usage.spent("blue", 0) == Spent()
        totals = await tally(store, "USD")
        assert (totals.device_s, totals.jobs) == (63, {JobState.DONE: 1})
        assert (await store.job("j")).usage.agents.device_s == 31

    with_store(location, check)


def test_currencies_are_never_added_and_a_charge_is_no_job(location):
    async def check(store):
        for currency in ("", "USD", "EUR"):
            job = await added(store, f"j{currency}", team="red", currency=currency)
            job.usage.add(cost(2))
            await store.save(job if currency else replace(job, state=JobState.DONE))
        await store.usage.charge(cost(8), team="red", owner="ann", name="m", currency="USD")
        for by in (Grouping.TEAM, Grouping.TAG):
            totals = await store.usage.totals(by, currency="USD")
            assert [(t.currency, t.jobs, t.money) for t in totals] == [("EUR", 1, 1), ("USD", 2, 6)]
        assert await store.usage.totals(Grouping.TEAM, teams=BLUE) == []
        assert await store.usage.spent("red", 0, currency="USD") == Spent(14, 140, 0, 6)
        assert (await tally(store, "USD")).money == 6

    with_store(location, check)


def test_jobs_blobs_and_trials_are_found_by_team(location):
    async def check(store):
        job, blobs = await added(store, "j", owner="ann", team="red"), store.job_blobs
        job.tune, job.analysis = replace(job.tune, source=Source("onnx")), "tasks"
        await store.save(job, records=records_of("c", 1))
        assert await blobs.kept_by("red") == {"onnx", "tasks"}
        job.result = Result(Evaluation(files={"model.so": "so"}), StopReason.TIME, 1)
        job.state = JobState.DONE
        await store.save(job)
        every = {"onnx", "tasks", "so", "other"}
        assert await blobs.kept_by("red") == await blobs.needed(every) == {"tasks", "so"}
        assert await blobs.needed(every, results_since=1) == {"tasks"}
        assert await blobs.among(every, OUTPUTS, RED) == {"tasks", "so"}
        assert await blobs.among(every, [Use.SOURCE], owner="ann") == {"onnx"}
        assert await blobs.among(every, teams=BLUE) == await blobs.kept_by("blue") == set()
        assert await blobs.delivering(["so"], RED) == [job]
        assert await blobs.delivering(["so", "tasks"]) == []
        assert await store.page(9, None, teams=RED) == ([job], 0)
        assert await store.page(9, None, teams=BLUE) == ([], 0)
        assert await store.newest_named("ann", NASTY, RED) == job
        assert await store.newest_named("ann", NASTY, BLUE) is None
        await store.trials.add(imported := records_of("d", 1))
        assert await store.trials.latest(9, lambda team: team == "") == imported
        assert len(await store.trials.of("c", ["w"], teams=lambda team: team == "red")) == 1
        assert await store.trials.of("c", ["w"], teams=lambda team: team != "red") == []

    with_store(location, check)


def test_the_audit_log_is_paged_and_filtered(location):
    entries = [
        AuditEntry(1.0, "ann", "red", "submit", "j", "red", NASTY),
        AuditEntry(2.0, "root", "ops", "delete", "j", "red"),
        AuditEntry(3.0, "bob", "blue", "submit", "k", "blue"),
    ]

    async def check(store):
        for entry in entries:
            await store.audit.add(entry)
        page, after = await store.audit.page(2, None, AuditFilter())
        assert page == entries[:0:-1]
        assert await store.audit.page(2, after, AuditFilter()) == (entries[:1], 0)
        assert await store.audit.page(9, None, AuditFilter(), RED) == (entries[1::-1], 0)
        for wanted in (
            AuditFilter(since=2, until=3),
            AuditFilter(team="ops"),
            AuditFilter(user="root"),
            AuditFilter(action="delete", job="j"),
        ):
            assert await store.audit.page(9, None, wanted) == ([entries[1]], 0)

    with_store(location, check)
