"""When a turn ends, on a clock that only the timed calls advance."""

import itertools

import pytest

from trimfleet.agent.workers import timing


@pytest.mark.parametrize(
    ("seconds", "until_steady", "calls"),
    [
        ([8], True, 4),  # One to wake the threads, and three that agree.
        ([1], True, 21),  # They agree sooner, but a quarter of the window must pass.
        ([8, 12], True, 10),
        ([8], False, 12),
    ],
)
def test_a_turn_ends_early_only_once_its_calls_agree(monkeypatch, seconds, until_steady, calls):
    durations, made = itertools.cycle(seconds), []
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(made))
    (turns,) = timing.apart_in_turns(
        [lambda: made.append(next(durations))], 80, 7, until_steady=until_steady
    )
    assert (len(turns), len(made)) == (7, 7 * calls)
