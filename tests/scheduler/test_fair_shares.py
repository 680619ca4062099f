"""Teams' shares of a device class, as lists of events and on made-up devices."""

import itertools
from collections import Counter, deque

import pytest

from trimfleet.scheduler.dispatch.fair_machine import STARVED_S, Call, FairDispatch
from trimfleet.scheduler.dispatch.machine import Accept, Admit, Mode, Send, TurnAway, Withdraw
from trimfleet.scheduler.policy.ranking.fair_shares import CREDIT_S, IDLE_S, FairShares

STEP_S, WINDOW = 0.1, 8


def shares_of(**weights):
    shares = FairShares(lambda team: weights.get(team, 1))
    shares.add_device("d")
    return shares


def turns(shares, teams, count, now=0.0):
    """Who gets each of so many seconds, while all these teams want them."""
    served = []
    for _ in range(count):
        for team in teams:
            shares.has_work(team, "d", now)
        served.append(first := next(team for team in shares.order(now) if team in teams))
        shares.began(first, "d")
        shares.charge(first, "d", 1, now)
    return "".join(served)


def test_teams_are_served_by_their_weights():
    assert Counter(turns(shares_of(b=3, c=6), "abc", 100)) == {"a": 10, "b": 30, "c": 60}


@pytest.mark.parametrize("forgotten", [False, True])
def test_an_idle_team_banks_nothing(forgotten):
    shares, later = shares_of(), 2 * IDLE_S
    turns(shares, "ab", 10)
    turns(shares, "a", 1000, later)
    if forgotten:
        shares.forget_idle(later)
    assert shares.order(later) == ["a"]
    assert Counter(turns(shares, "ab", 10, later)) == {"a": 5, "b": 5}


def test_a_team_that_cannot_use_its_share_makes_up_only_a_little():
    shares = shares_of()
    turns(shares, "ab", 2)
    turns(shares, "a", 1000)
    assert turns(shares, "ab", 100).index("a") == pytest.approx(CREDIT_S, abs=2)


def test_a_pause_clears_no_debt():
    shares, later = shares_of(), 2 * IDLE_S
    turns(shares, "ab", 2)
    shares.charge("a", "d", 20, 0)
    shares.forget_idle(later)
    assert turns(shares, "ab", 19, later) == "b" * 19


def test_weights_hold_on_one_device_while_another_team_has_the_rest():
    shares, served = shares_of(a=3), ""
    shares.add_device("other")
    for _ in range(400):
        served += turns(shares, "ab", 1)
        shares.charge("c", "other", 3, 0)
        shares.began("c", "other")
    assert Counter(served[-100:]) == {"a": 75, "b": 25}


class Fleet:
    """Devices of one core that work in the order of arrival, and jobs that never end.

    A job makes a call of ten steps, then has a batch of trials of one step each, and so on.
    """

    def __init__(self, devices, **weights):
        self.machine, self.ids = FairDispatch(lambda team: weights.get(team, 1)), itertools.count()
        self.queues = {f"d{number}": deque() for number in range(devices)}
        self.homes, self.now = itertools.cycle(self.queues), 0.0
        self.jobs, self.calls, self.job_of, self.left = {}, {}, {}, {}
        self.steps, self.first_trial_at = Counter(), {}
        for device in self.queues:
            self.machine.seat(device, "class", 1)
            self.machine.device_up(device, [], WINDOW, Mode.ACTIVE)

    def add(self, team, jobs):
        for job in (f"{team}{next(self.ids)}" for _ in range(jobs)):
            self.jobs[job] = (team, next(self.homes))
            self.call(job)

    def call(self, job):
        name = str(next(self.ids))
        self.job_of[name], self.left[name] = job, 10
        self.calls[name] = Call(name, *self.jobs[job], (list(self.jobs).index(job),))
        self.obey(self.machine.ask(self.calls[name]))

    def batch(self, job):
        names = [str(next(self.ids)) for _ in range(60)]
        self.job_of |= dict.fromkeys(names, job)
        self.left |= dict.fromkeys(names, 1) | {job: len(names)}
        self.obey(self.machine.submit(job, [], names, team=self.jobs[job][0]))

    def obey(self, commands):
        for command in commands:
            match command:
                case Send(device, attempts):
                    self.queues[device] += attempts
                case Withdraw(device, attempts):
                    for attempt in attempts:
                        self.queues[device].remove(attempt)
                case Admit(call):
                    self.queues[self.calls[call].device].append(call)
                case Accept(job, _):
                    self.first_trial_at.setdefault(self.jobs[job][0], self.now)
                    self.left[job] -= 1

    def step(self, device):
        job = self.job_of[name := self.queues[device][0]]
        team = self.jobs[job][0]
        self.steps[team] += 1
        self.left[name] -= 1
        if self.left[name]:
            return
        self.queues[device].popleft()
        self.machine.charge(device, team, STEP_S * (10 if name in self.calls else 1))
        if name in self.calls:
            self.obey(self.machine.call_ended(self.calls[name]))
            self.batch(job)
            return
        self.obey(self.machine.finished(device, name))
        if not self.left[job]:
            self.obey(self.machine.drop(job))
            self.call(job)

    def run(self, seconds):
        """Returns each team's part of the devices' time."""
        self.steps.clear()
        for _ in range(count := round(seconds / STEP_S)):
            self.now += STEP_S
            self.obey(self.machine.tick(self.now))
            for device, queue in self.queues.items():
                if queue:
                    self.step(device)
        return {team: steps / count / len(self.queues) for team, steps in self.steps.items()}


@pytest.mark.parametrize(("big", "small"), [(1, 1), (1, 3), (3, 1)])
def test_two_jobs_get_their_teams_share_beside_two_hundred_and_no_device_idles(big, small):
    fleet = Fleet(4, big=big, small=small)
    fleet.add("big", 200)
    assert fleet.run(5) == {"big": 1}
    fleet.add("small", 2)
    used = fleet.run(40)
    assert used["small"] == pytest.approx(small / (big + small), rel=0.1)
    assert sum(used.values()) == pytest.approx(1)
    assert fleet.first_trial_at["small"] - 5 < 10


def one_device(**weights):
    machine = FairDispatch(lambda team: weights.get(team, 1))
    machine.seat("d", "class", 1)
    machine.device_up("d", [], WINDOW, Mode.ACTIVE)
    return machine


def test_a_team_alone_fills_the_window_and_a_newcomers_call_does_not_wait_for_that():
    machine, attempts = one_device(), tuple(map(str, range(20)))
    assert machine.submit("job", [], attempts, team="a") == [Send("d", attempts[:WINDOW])]
    machine.charge("d", "a", 1)
    assert machine.ask(Call("import", "b", "d")) == [Admit("import")]
    assert machine.finished("d", "0") == [Accept("job", "0")]


def test_a_teams_calls_go_by_rank_and_one_that_gives_up_is_never_admitted():
    machine = one_device()
    calls = [Call(str(rank), "a", "d", (rank,)) for rank in (9, 8, 3, 1, 2)]
    assert [each for call in calls for each in machine.ask(call)] == [Admit("9"), Admit("8")]
    assert machine.call_ended(calls[3]) == []
    assert machine.call_ended(calls[0]) == [Admit("2")]


@pytest.mark.parametrize(
    "event",
    [
        lambda machine: machine.set_mode("d", Mode.FINISHING),
        lambda machine: machine.set_mode("d", Mode.OFF),
        lambda machine: machine.device_down("d", orderly=False),
    ],
)
def test_calls_do_not_wait_for_a_device_that_takes_no_more_work(event):
    machine, calls = one_device(), [Call(name, "a", "d") for name in "wxyz"]
    for call in calls[:3]:
        machine.ask(call)
    assert event(machine) == [TurnAway("y")]
    assert machine.ask(calls[3]) == [TurnAway("z")]
    assert machine.call_ended(calls[0]) == []


def test_a_device_empties_for_the_suspect_of_the_team_whose_turn_it_is():
    machine = FairDispatch(lambda _: 1)
    for device in ("lost", "d"):
        machine.seat(device, "class", 2)
        machine.device_up(device, [device], WINDOW, Mode.ACTIVE if device == "lost" else Mode.OFF)
    machine.submit("suspect", [], ["s"], team="a")
    machine.device_down("lost", orderly=False)
    for team in "bc":
        machine.submit(team, [], [f"{team}{number}" for number in range(50)], team=team)
    machine.charge("d", "a", 1)  # So that the others fill the device first.
    queue, done = deque(), []
    commands = machine.set_mode("d", Mode.ACTIVE)
    for _ in range(20):
        queue += (name for each in commands if isinstance(each, Send) for name in each.attempts)
        done.append(name := queue.popleft())
        machine.charge("d", name[0].replace("s", "a"), 1)
        commands = machine.finished("d", name)
    assert "s" in done[1:]


def test_calls_that_overlap_and_give_no_cost_are_charged_the_time_once():
    machine, calls = one_device(), [Call(name, "a", "d") for name in "xy"]
    for call in calls:
        machine.ask(call)
    machine.tick(60)
    for call in calls:
        assert machine.keep_advance(call) == 30
        machine.call_ended(call)


def test_long_calls_count_while_they_run():
    machine = one_device()
    for name in "xyz":
        machine.ask(Call(name, "a", "d"))
    machine.charge("d", "b", 1)
    assert machine.ask(Call("check", "b", "d")) == []
    assert machine.tick(2) == [Admit("check")]


def test_a_team_far_ahead_still_gets_a_turn_now_and_then():
    machine = one_device()
    machine.submit("job", [], ["1", "2", "3"], team="b")
    machine.charge("d", "a", 1e6)
    assert machine.ask(Call("import", "a", "d")) == []
    assert machine.tick(STARVED_S - 1) == []
    assert machine.tick(STARVED_S + 1) == [Admit("import")]
