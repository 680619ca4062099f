import functools
import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.replay import DEVICE
from trimfleet.core.errors import BadInputError
from trimfleet.core.fleet import Description
from trimfleet.core.job import Selector
from trimfleet.core.model import Options, Source
from trimfleet.core.text.config import read_config
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.allocation import Allocation, Ending, past_of
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.data.tags import tags_of
from trimfleet.scheduler.policy.autoscaling.market import Market, Need, Supply, Want
from trimfleet.scheduler.policy.autoscaling.planner import Planner, PoolOffer
from trimfleet.scheduler.policy.autoscaling.sizing import Sizer, offer_of
from trimfleet.scheduler.policy.forecast.work import Work
from trimfleet.scheduler.pools.listing import SlurmJob
from trimfleet.scheduler.pools.tracking import track

AGENT = Description("seen", devices=(DEVICE,))
TEN_HOURS = [Work(0, 3600, 64)] * 10
STEADY, SPOT = PoolOffer("steady", 1.0, 64, 60), PoolOffer("spot", 0.3, 64, 60, lifetime_s=3600)


def allocation(at=0.0, **fields):
    return Allocation(f"a{at}", "p", "", 1.0, at, **fields)


def best(offers, deadline_s, works=TEN_HOURS, **fixed):
    return Planner(works, **fixed).mixes(offers, deadline_s)[0]


def test_the_cheapest_mix_in_time_is_recommended_and_revocations_count():
    assert best([STEADY], 7200).agents == {"steady": 6}  # Five would have to start at once.
    cheap = best([STEADY, SPOT], 7200)
    assert cheap.agents == {"spot": 6} and cheap.revocations == pytest.approx(10, rel=0.05)
    assert cheap.money.likely == pytest.approx(3.1, rel=0.03) and cheap.meets_deadline
    few, flighty = (
        PoolOffer("spot", 0.3, 2, 60, 3600),
        PoolOffer("spot", 0.3, 64, 600, lifetime_s=120),
    )
    assert best([STEADY, few], 7200).agents == {"spot": 2, "steady": 4}
    assert best([STEADY, flighty], 7200).agents == {"steady": 6}
    assert best([STEADY], 7200, fixed=6).agents == {}
    assert best([STEADY], 7200, fixed=6, backlog_s=7200).agents == {"steady": 6}
    assert Planner(TEN_HOURS).mixes([PoolOffer("off", 1, 0, 60)], 7200) == []


def test_a_deadline_that_cannot_be_met_buys_no_machine_that_would_not_help():
    late = best([STEADY], 1, [Work(300, 100, 4)])
    assert not late.meets_deadline and late.agents == {"steady": 2}
    assert best([PoolOffer("p", 1, 64, 600, ready=2)], 1, [Work(5, 100, 64)]).agents == {"p": 2}


offers = st.builds(
    PoolOffer,
    pool=st.uuids().map(str),
    price_per_hour=st.floats(0.1, 2),
    most=st.integers(1, 5),
    start_up_s=st.floats(10, 300),
    lifetime_s=st.sampled_from([math.inf, 1800.0, 7200.0]),
    idle_s=st.just(60.0),
)


@settings(max_examples=40)
@given(st.lists(offers, min_size=1, max_size=3), st.floats(3000, 30_000), st.integers(0, 1))
def test_no_other_mix_is_in_time_and_much_cheaper(pools, deadline_s, fixed):
    planner = Planner([Work(60, 3000, 30, 0.1)] * 6, fixed)
    found = planner.mixes(pools, deadline_s)[0]
    every = itertools.product(*(range(offer.most + 1) for offer in pools))
    mixes = [planner.mix(dict(zip(pools, n, strict=True)), deadline_s) for n in every if sum(n)]
    in_time = [mix.money.likely for mix in mixes if mix.meets_deadline]
    assert found.meets_deadline == bool(in_time)
    assert found.money.likely <= 1.1 * min(in_time, default=math.inf)
    assert found.time_s.low <= found.time_s.likely <= found.time_s.high


def test_jobs_get_only_the_pools_that_fit_them():
    def supply(pool, *seen):
        return Supply(pool, seen, functools.partial(offer_of, pool, [], 0))

    def sizes(*, labels=None, device_class="", fixed=(), **spec):
        want = Want.of(TuneSpec(Source(""), **spec), Selector(device_class, labels or {}))
        return Market(fixed, supplies).sizes([Need(want, Work(30), 3600)])

    supplies = [
        supply(Pool("cheap", cores=1, price_per_hour=1), AGENT),
        supply(Pool("big", cores=8, price_per_hour=2, labels={"rack": "b"})),
        supply(Pool("gpus", gres="gpu:1")),
    ]
    assert sizes() == sizes(device_class=DEVICE.device_class()) == {"cheap": 1}
    assert (
        sizes(threads=4) == sizes(labels={"rack": "b"}) == sizes(device_class="c.1") == {"big": 1}
    )
    assert sizes(options=Options("cuda")) == {"gpus": 1}
    assert sizes(threads=9) == sizes(labels={"pool": "gpus"}) == {}
    assert sizes(fixed=[(DEVICE, tags_of(AGENT, DEVICE))]) == {}


def test_work_moves_to_another_pool_while_the_cheap_one_does_not_start():
    def sizes(now):
        stuck = {"spot": [allocation()], "steady": []}
        pools = [Pool("spot", price_per_hour=1), Pool("steady", price_per_hour=3)]
        supplies = [
            Supply(p, (), functools.partial(offer_of, p, stuck[p.name], now)) for p in pools
        ]
        return Market((), supplies).sizes(
            [Need(Want(frozenset(), 0, "", False), Work(300), 2000 - now)]
        )

    assert [sizes(0), sizes(500), sizes(1000)] == [{"spot": 1}, {"spot": 1}, {"steady": 1}]


def test_a_pool_grows_at_once_and_shrinks_late_from_its_least_useful_end():
    sizer = Sizer(Pool("p", min_agents=1, max_agents=3))
    assert [sizer.resize(wanted, [], 0).launch for wanted in (0, 2, 9)] == [1, 2, 3]
    queued, working = allocation(1), allocation(2, started_at=3, ready_at=4)
    assert sizer.resize(1, [queued, working], 10).release == ()
    assert sizer.resize(1, [queued, working], 131).release == (queued,)
    assert Sizer(Pool("p")).resize(0, [queued, working], 10).release == (queued,)


def test_failures_back_off_and_one_success_clears_them():
    sizer, allocations, now, waits = Sizer(Pool("p")), [], 0, []
    while len(waits) < 9:
        began = now
        while not (count := sizer.resize(4, allocations, now).launch):
            now += 1
        waits.append((now - began, count))
        allocations += [allocation(now, ended_at=now, ending=Ending.FAILED, reason="no")] * count
    assert waits == [(0, 4), *((wait_s, 1) for wait_s in (10, 20, 40, 80, 160, 320, 600, 600))]
    assert (
        past_of(allocations, now).reason == "no"
        and offer_of(sizer.pool, allocations, now).most == 0
    )
    allocations.append(allocation(now + 600, started_at=now + 601, ready_at=now + 630))
    assert (
        sizer.resize(4, allocations, now + 640).launch == 3 and not past_of(allocations, now).reason
    )


def test_lifetime_and_start_up_are_observed():
    revoked = allocation(0, started_at=10, ready_at=20, ended_at=1010, ending=Ending.REVOKED)
    past = past_of([revoked, allocation(0, started_at=0, ready_at=40)], 2600)
    assert (past.lifetime_s, past.start_up_s, past.money) == (3600, 30, 1.0)
    assert past.expected_lifetime_s(7200) == 5400


@pytest.mark.parametrize(
    ("fields", "job", "ending", "reason"),
    [
        ({"ready_at": 1}, SlurmJob("7", "COMPLETED"), Ending.LEFT, ""),
        ({"ready_at": 1}, SlurmJob("7", "COMPLETED", preempted=True), Ending.REVOKED, ""),
        ({"ready_at": 1}, SlurmJob("7", "NODE_FAIL"), Ending.REVOKED, ""),
        ({"ready_at": 1}, SlurmJob("7", "SUSPENDED"), Ending.REVOKED, ""),
        ({"ready_at": 1}, SlurmJob("7", "OUT_OF_MEMORY"), Ending.FAILED, "OUT_OF_MEMORY"),
        ({"ready_at": 1}, None, Ending.LEFT, ""),
        ({"released_at": 1}, SlurmJob("7", "CANCELLED"), Ending.LEFT, ""),
        ({}, SlurmJob("7", "COMPLETED"), Ending.FAILED, "never connected"),
        ({"started_at": 0}, SlurmJob("7", "RUNNING"), Ending.FAILED, "does not connect"),
        ({"started_at": 0, "ready_at": 1}, SlurmJob("7", "RUNNING"), Ending.FAILED, "not connect"),
        ({}, SlurmJob("7", "PENDING", "Resources"), None, "PENDING (Resources)"),
        ({}, None, Ending.FAILED, "no trace"),
    ],
)
def test_slurm_s_states_become_endings(fields, job, ending, reason):
    track(found := allocation(**fields), Pool("p"), job, 400, silent_s=400)
    assert found.ending is ending and reason in found.reason


def test_an_allocation_that_ended_unseen_ran_no_longer_than_its_limit():
    track(found := allocation(started_at=5, ready_at=6), Pool("p"), None, 1e6)
    assert found.ran_s(1e6) == Pool("p").time


def test_a_job_whose_submission_went_unanswered_is_adopted_by_name():
    track(found := allocation(), Pool("p"), None, 30)
    track(found, Pool("p"), SlurmJob("7", "PENDING"), 40)
    assert found.counts and found.slurm_id == "7"
    track(found, Pool("p"), SlurmJob("7", "PENDING"), 3601)
    assert not found.counts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[pools]\nname = "a"', r"\[\[pools\]\]"),
        ('[[pools]]\nname = "a"\nmax_agent = 2', "Did you mean `max_agents`"),
        ('[[pools]]\nname = "a b"', "a name has"),
        ('[[pools]]\nname = "a"\n[[pools]]\nname = "a"', "more than one"),
        ('[[pools]]\nname = "a"\nmin_agents = 9', "above `max_agents`"),
        ('[[pools]]\nname = "a"\nprice_per_hour = nan', "price_per_hour"),
        ('[[pools]]\nname = "a"\noptions = ["--account", "x"]', "one flag"),
        ('[[pools]]\nname = "a"\npython = "bin/python"', "start with /"),
        ('[[pools]]\nname = "a"\nmemory = "100MiB"', "under 1GiB"),
        ('[[pools]]\nname = "a"\nmemory = "8GiB"\noptions = ["--mem-per-cpu=1G"]', "Keep one"),
        ('store = "postgresql://"\n[[pools]]\nname = "a"', "need `schedulers`"),
        ('schedulers = ["host:1"]\n[[pools]]\nname = "a"', "without TLS"),
        ('tls = {ca="a", cert="b", key="c"}\n[[pools]]\nname = "a"', "pool_ca"),
    ],
)
def test_a_wrong_pool_is_named(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(BadInputError, match=cause):
        replace(
            read_config(SchedulerConfig, tmp_path / "c.toml", {"listen": "127.0.0.1:1"})
        ).validate()
