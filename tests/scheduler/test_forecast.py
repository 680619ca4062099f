import random

import pytest

from trimfleet.core.budget import Budget
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase, Usage
from trimfleet.core.forecast import Bottleneck
from trimfleet.core.model import Analysis, Source
from trimfleet.core.space import Candidate, Space, Task
from trimfleet.core.trial import Conditions, Limits, Outcome, Trial
from trimfleet.core.tune_spec import Search, StopRule, TuneSpec
from trimfleet.scheduler.data.timing import CHECKING, DELIVERING, Size, TaskTiming, Timing
from trimfleet.scheduler.policy.forecast.costs import Costs
from trimfleet.scheduler.policy.forecast.estimate import Estimate
from trimfleet.scheduler.policy.forecast.profile import JobProfile
from trimfleet.scheduler.policy.forecast.work import rates_of

BUILD_S = {"conv": 0.9, "matmul": 0.3}


def past_job(chance, noise):
    """On a host that is slower than the shipped figures, and in other proportions."""
    speed, tasks = chance.lognormvariate(0, noise), []
    for _ in range(8):
        size = Size(chance.choice(list(BUILD_S)), 1, int(chance.uniform(0, 2e9)), 0, 1000)
        seconds = (10 * speed * each for each in (BUILD_S[size.kind], 0.1 + size.flops / 1e9))
        tasks.append(TaskTiming(size, 10, *seconds))
    model = Size("model", chance.randint(3, 60), 10**9, 10**6, 10**6)
    return Timing(
        "f", model, tuple(tasks), {CHECKING: speed * (2 + model.tasks), DELIVERING: 5 * speed}
    )


def fitted(noise, jobs=12):
    chance = random.Random(1)
    return Costs().of_family([past_job(chance, noise) for _ in range(jobs)])


def test_the_regressions_learn_a_host_and_how_far_to_trust_themselves():
    costs, model = fitted(0), Size("model", 100, 10**9, 10**6, 10**6)
    for kind, build_s in BUILD_S.items():
        trial = costs.trial(Size(kind, 1, 2 * 10**9, 0, 1000))
        assert (trial.build_s, trial.run_s) == pytest.approx((build_s, 2.1), rel=0.08)
    assert costs.phase_s(CHECKING, model) == pytest.approx(102, rel=0.05)
    assert 0.3 < costs.trial(Size("never seen", 1, 0, 0, 0)).build_s < 0.9
    assert costs.spread < 0.12 and 0.2 < fitted(0.3).spread < 0.5
    assert fitted(0).spread < fitted(0, jobs=1).spread < Costs().spread


def test_the_budget_and_the_store_s_memory_bound_the_trials():
    tasks = tuple(
        Task(n, n, b"", "conv", 1, 10**8, 10**6, Space((), (), Candidate(n, "", 1))) for n in "abcd"
    )

    def trials(stop=StopRule.AUTO, members=1, known="", **budget):
        spec = TuneSpec(Source(""), Budget(**budget), search=Search(stop=stop))
        return Estimate(Costs(trials_a_task=10), spec, Analysis(tasks, 0), members, known).trials

    assert [trials(), trials(known="abc"), trials(trials=500), trials(trials=30, members=2)] == [
        40,
        10,
        40,
        15,
    ]
    assert trials(StopRule.BUDGET, known="abcd", trials=500) == 500


def test_the_scheduler_s_start_up_is_no_part_of_the_rates():
    usage = Usage()
    assert rates_of(usage) == (0, 0)
    energy = Energy(Component.CPU_PACKAGE, Phase.BUILD, EnergySource.ESTIMATED, "watts", 2.0)
    usage.add(Cost(cpu_s=0.2, device_s=0.1, energy=(energy,), money=0.5), search_s=4)
    assert (usage.energy_j, *rates_of(usage)) == pytest.approx((42, 20, 5))
    usage.add(Cost(cpu_s=0.2, device_s=0.1, unmetered_s=0.2))
    assert rates_of(usage) == pytest.approx((0, 2.5))


@pytest.mark.parametrize("slow", [None, *Bottleneck])
def test_the_bottleneck_is_named(slow):
    profile, lines = JobProfile(), {"build_s": {"kind": 0.2}, "run_s": {"kind": 0.1}, "wait_s": {}}
    profile.expect(Costs(lines, spread=0.1), {"w": Size("conv", 1, 1, 1, 1)})
    for number in range(40):
        agent = "ab"[number % 2]
        build_s, run_s = 0.2 + (slow is Bottleneck.BUILDING), 0.1 + (slow is Bottleneck.RUNNING)
        build_s += slow is Bottleneck.AGENT and agent == "b"
        cost = Cost(device_s=build_s + run_s, build_s=build_s)
        trial = Trial(Candidate("w", "s", 1), Outcome.OK, Conditions(1), Limits(), cost=cost)
        profile.held(agent, cost.device_s + (slow is Bottleneck.TRANSFER), trial)
        for part in (Bottleneck.SEARCH, Bottleneck.STORE):
            profile.add(part, 0.005 + (slow is part))
    found = profile.shortfall(devices=2)
    assert (found and found.bottleneck) is slow
    assert slow is not Bottleneck.AGENT or "the agent b takes 4.3 times as long" in found.message
