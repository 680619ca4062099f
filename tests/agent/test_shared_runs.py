"""Candidates that reach a real agent together share a child, and still get their own outcomes."""

import asyncio

import pytest

from support.agents import running_agent
from support.processes import eventually
from trimfleet.agent.executors.gathering import LARGEST_GROUP, Gathering, Member
from trimfleet.agent.executors.shared_runs import time_together
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.protocol import Ending, Reply
from trimfleet.core.trial import Limits

TIGHT = {"run_hangs": Limits(timeout_s=2), "run_eats_memory": Limits(2, 600 * 2**20)}
RUN = steps.Run(None, 1, b"", steps.Built(None, ""), None, 0, "")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with running_agent(tmp_path_factory.mktemp("agent")) as running:
        yield running


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("declines", "invalid"),
        ("run_crashes", "runtime_error"),
        ("run_hangs", "timeout"),
        ("run_eats_memory", "out_of_memory"),
        ("wrong_values", "wrong_result"),
        ("writes_nothing", "wrong_result"),
        ("spoils_inputs", "wrong_result"),
    ],
)
def test_a_faulty_candidate_among_good_ones_fails_alone(agent, fault, outcome):
    plain = agent.task.space.fallback
    agent.measure([agent.good, plain])
    trials = agent.measure([agent.good, agent.faulty(fault), plain], TIGHT.get(fault), agent.good)
    assert [trial.outcome for trial in trials] == ["ok", outcome, "ok"]
    assert trials[2].measurements[-1].ratio > 1


def test_candidates_that_pack_differently_pass_in_one_child(agent):
    candidates = [*agent.task.space.starts[:3], agent.task.space.fallback]
    agent.measure(candidates)
    costs = [trial.cost for trial in agent.measure(candidates, rival=agent.good)]
    # Slices of one child have the same ratio of CPU time to wall time. Separate children do not.
    loads = [cost.cpu_s / cost.wall_s for cost in costs]
    assert loads == pytest.approx([loads[0]] * len(candidates), rel=1e-6)


def test_ending_the_call_ends_the_shared_child(agent):
    call = agent.start([agent.faulty("run_hangs")] * 2, Limits(timeout_s=500))
    eventually(agent.workers)
    call.cancel()
    eventually(lambda: not agent.workers(), 20)


class TwoAtATime:
    """An executor whose children last 4 s, and reach two kernels, which take 1 s and 3 s."""

    async def perform(self, step, limits, bill, answer):
        bill.append((Reply(1, Ending.DONE, cpu_s=8, wall_s=4, ended_at=10), True))
        return [steps.Turn(0, steps.Timings([]), 1), steps.Turn(1, steps.Timings([]), 3)]


def test_each_child_is_paid_for_by_the_candidates_that_it_reached():
    async def timed():
        members = [Member(RUN, [], asyncio.Future()) for _ in range(4)]
        await time_together(TwoAtATime(), Limits(), members)
        return [[(r.cpu_s, r.wall_s, r.ended_at) for r, _ in each.bill] for each in members]

    assert asyncio.run(timed()) == [[(2, 1, 7)], [(6, 3, 10)]] * 2


def test_groups_are_bounded_keep_to_their_key_and_outlive_a_withdrawn_member():
    gathering, sizes = Gathering(), []

    async def count(members):
        sizes.append(len(members))

    async def attempt(key, build_s=0):
        with gathering.joined(key, count) as group:
            await asyncio.sleep(build_s)
            await group.time(RUN, [])

    async def arrive():
        withdrawn = asyncio.create_task(attempt(b"b", build_s=600))
        others = asyncio.gather(*map(attempt, [b"a"] * (LARGEST_GROUP + 2) + [b"b"] * 3))
        await asyncio.sleep(0)
        withdrawn.cancel()
        await others

    asyncio.run(arrive())
    assert sorted(sizes) == [2, 3, LARGEST_GROUP]
