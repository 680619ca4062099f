"""The dispatch state machine, under any order of events."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from trimfleet.scheduler.dispatch.machine import (
    STRAGGLING_S,
    Accept,
    Dispatch,
    GiveUp,
    Mode,
    Send,
    Withdraw,
)

WINDOW = 3
CLASS_OF = {"a1": "a", "a2": "a", "a3": "a", "b1": "b", "j1": "a", "j2": "a", "j3": "b"}
DEVICES, JOBS = st.sampled_from(["a1", "a2", "a3", "b1"]), st.sampled_from(["j1", "j2", "j3"])


class World(RuleBasedStateMachine):
    """Keeps its own books, from the commands alone."""

    def __init__(self):
        super().__init__()
        self.machine, self.ids, self.now = Dispatch(), itertools.count(), 0.0
        self.modes, self.held, self.ever_sent = {}, {}, {}
        self.open, self.losses = {}, Counter()

    def obey(self, commands):
        for command in commands:
            match command:
                case Send(device, attempts):
                    assert self.modes[device] in (Mode.ACTIVE, Mode.RESERVE)
                    for attempt in attempts:
                        assert CLASS_OF[self.open[attempt]] == CLASS_OF[device], "classes never mix"
                        assert self.losses[attempt] < 2, "never to a third agent"
                        assert attempt not in self.held[device]
                    if self.modes[device] is Mode.RESERVE:
                        assert not self.workers(CLASS_OF[device], Mode.ACTIVE)
                    self.held[device] += attempts
                    self.ever_sent[device] += attempts
                case Withdraw(device, attempts):
                    for attempt in attempts:
                        self.held[device].remove(attempt)
                case Accept(job, attempt):
                    assert self.open.pop(attempt) == job, "at most once, and only while wanted"
                case GiveUp(job, attempt, _):
                    assert self.open.pop(attempt) == job
                    assert self.losses[attempt] == 2

    def workers(self, device_class, mode):
        return [d for d, m in self.modes.items() if m is mode and CLASS_OF[d] == device_class]

    @rule(job=JOBS, workloads=st.text("wxyz", min_size=1, max_size=8))
    def submit(self, job, workloads):
        attempts = {str(next(self.ids)): workload for workload in workloads}
        self.open |= dict.fromkeys(attempts, job)
        self.obey(self.machine.submit(job, [CLASS_OF[job]], list(attempts), attempts))

    @rule(job=JOBS)
    def drop(self, job):
        self.open = {attempt: owner for attempt, owner in self.open.items() if owner != job}
        self.obey(self.machine.drop(job))

    @rule(device=DEVICES, mode=st.sampled_from([Mode.ACTIVE, *Mode]))
    def come_or_change(self, device, mode):
        known, self.modes[device] = device in self.modes, mode
        if known:
            self.obey(self.machine.set_mode(device, mode))
        else:
            self.held[device], self.ever_sent[device] = [], []
            self.obey(self.machine.device_up(device, [CLASS_OF[device]], WINDOW, mode))

    @precondition(lambda self: self.modes)
    @rule(data=st.data(), orderly=st.booleans())
    def lose(self, data, orderly):
        device = data.draw(st.sampled_from(sorted(self.modes)))
        self.losses.update(self.held[device] * (not orderly))
        del self.modes[device], self.held[device], self.ever_sent[device]
        self.obey(self.machine.device_down(device, orderly=orderly))

    @precondition(lambda self: any(self.ever_sent.values()))
    @rule(data=st.data())
    def answer_in_time_or_late_or_again(self, data):
        sent = [(device, attempt) for device, each in self.ever_sent.items() for attempt in each]
        self.answer(*data.draw(st.sampled_from(sent)))

    def answer(self, device, attempt):
        if attempt in self.held[device]:
            self.held[device].remove(attempt)
        self.obey(self.machine.finished(device, attempt))
        assert attempt not in self.open, "a result is never ignored"

    @rule(seconds=st.sampled_from([0.5, STRAGGLING_S + 1]))
    def tick(self, seconds):
        self.now += seconds
        self.obey(self.machine.tick(self.now))

    @invariant()
    def leases_are_bounded_wanted_and_known(self):
        for device, held in self.held.items():
            assert sorted(held) == sorted(self.machine.held_by(device))
            assert len(held) <= (0 if self.modes[device] is Mode.OFF else WINDOW)
            assert set(held) <= self.open.keys()
        assert max(Counter(itertools.chain(*self.held.values())).values(), default=0) <= 2

    def teardown(self):
        """Nothing is lost: one sound device of each class finishes all, though others stay mute."""
        for device in ("a1", "b1"):
            self.come_or_change(device, Mode.ACTIVE)
        for _ in range(2 * len(self.open) + 2):
            self.tick(STRAGGLING_S + 1)
            for device, held in self.held.items():
                # What a mute device holds twice over, or as a suspect, waits until it is lost.
                stuck = [a for a in held if self.losses[a] or self.copies(a) == 2]
                for attempt in list(held) if device in ("a1", "b1") else stuck[:1]:
                    self.answer(device, attempt)
        assert not self.open

    def copies(self, attempt):
        return sum(attempt in held for held in self.held.values())


TestAnyOrderOfEvents = World.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=300, stateful_step_count=40)


def fleet(*devices):
    machine = Dispatch()
    for device in devices:
        machine.device_up(device, [], 4, Mode.ACTIVE)
    return machine


def test_a_small_batch_is_spread_and_jobs_take_turns():
    assert fleet("a", "b").submit("j", [], ["1", "2"]) == [Send("a", ("1",)), Send("b", ("2",))]
    machine = fleet()
    machine.submit("j", [], ["j1", "j2", "j3"])
    machine.submit("k", [], ["k1", "k2", "k3"])
    assert machine.device_up("a", [], 4, Mode.ACTIVE) == [Send("a", ("j1", "k1", "j2", "k2"))]


def test_an_idle_device_takes_over_the_back_of_a_queue_and_then_a_stragglers_all():
    machine = fleet("slow")
    machine.submit("j", [], ["1", "2"])
    assert machine.device_up("idle", [], 4, Mode.ACTIVE) == [
        Withdraw("slow", ("2",)),
        Send("idle", ("2",)),
    ]
    assert machine.finished("idle", "2") == [Accept("j", "2")]
    assert machine.tick(STRAGGLING_S + 1) == [Send("idle", ("1",))]
    assert machine.finished("idle", "1") == [Accept("j", "1"), Withdraw("slow", ("1",))]
    assert machine.finished("slow", "1") == []


def test_one_crash_of_an_agent_with_two_devices_is_one_strike():
    machine = fleet("a0", "a1")
    machine.submit("j", [], ["innocent"])
    machine.tick(60)  # It straggles, so both devices hold it.
    assert machine.held_by("a0") == machine.held_by("a1") == ("innocent",)
    assert machine.device_down("a0", "a1", orderly=False) == []
    assert machine.device_up("b", [], 4, Mode.ACTIVE) == [Send("b", ("innocent",))]


def test_only_the_candidate_that_takes_two_agents_down_is_blamed():
    machine = fleet("a")
    machine.submit("j", [], ["innocent", "guilty", "bystander"])
    machine.device_down("a", orderly=False)
    assert machine.device_up("b", [], 4, Mode.ACTIVE) == [Send("b", ("innocent",))]
    assert machine.finished("b", "innocent")[1:] == [Send("b", ("guilty",))]
    assert machine.device_down("b", orderly=False) == [GiveUp("j", "guilty", ("a", "b"))]
    assert machine.device_up("c", [], 4, Mode.ACTIVE) == [Send("c", ("bystander",))]


def dealt(attempts, devices, window, **options):
    """A machine, and what it sends first. An attempt's letter is its workload."""
    machine, names = Dispatch(), attempts.split()
    for device in devices:
        machine.device_up(device, [], window, Mode.ACTIVE, **options)
    return machine, machine.submit("job", [], names, {name: name[0] for name in names})


def test_a_workloads_attempts_go_to_one_device():
    _, sent = dealt("x1 y1 x2 y2 x3 y3", "ab", window=6)
    assert sent == [Send("a", ("x1", "x2", "x3")), Send("b", ("y1", "y2", "y3"))]


def test_a_single_workload_is_spread_over_the_devices():
    _, sent = dealt("x1 x2 x3 x4", "ab", window=6)
    assert sent == [Send("a", ("x1", "x2")), Send("b", ("x3", "x4"))]


def test_a_bundle_waits_until_it_fits_whole():
    machine, sent = dealt("x1 y1 x2 y2 x3 y3", "a", window=4)
    assert sent == [Send("a", ("x1", "x2", "x3"))]
    assert machine.finished("a", "x1") == [Accept("job", "x1")]
    assert machine.finished("a", "x2") == [Accept("job", "x2"), Send("a", ("y1", "y2", "y3"))]


def test_a_device_without_bundles_takes_attempts_in_their_order():
    _, sent = dealt("x1 y1 x2 y2", "a", window=3, takes_bundles=False)
    assert sent == [Send("a", ("x1", "y1", "x2"))]
