"""What the scheduler makes of trials on a GPU that was throttled or shared."""

import pytest
from msgspec.structs import replace

from support import landscape
from trimfleet.core.space import Candidate
from trimfleet.core.trial import Conditions, Limits, Measurement, Outcome, Purpose, Trial
from trimfleet.scheduler.filter_training.examples import examples_of
from trimfleet.scheduler.jobs.tuning.delivery import disturbance_notes
from trimfleet.scheduler.tuners.standings import Standings

FIRST, SECOND = (Candidate("w", "sketch", 1, {"knob": value}) for value in (1, 2))


def trial(candidate, ratio=None, flags=(), outcome=Outcome.OK):
    timed = (Measurement(Purpose.CONFIRM, 100 * (ratio or 1), 10, ratio),)
    rival = FIRST if ratio else None
    return Trial(candidate, outcome, Conditions(1), Limits(), "a", "", timed, rival, flags=flags)


LUCKY = trial(SECOND, 0.5, ("shared",))


@pytest.mark.parametrize(
    ("later", "best", "doubted"),
    [
        ([LUCKY], FIRST, True),
        ([LUCKY, LUCKY], FIRST, True),
        ([LUCKY, LUCKY, LUCKY], SECOND, False),
        ([LUCKY, trial(SECOND, 0.5)], SECOND, False),
        ([LUCKY, trial(SECOND, 1.1)], FIRST, False),
        ([LUCKY, LUCKY, trial(SECOND, 1.1, ("shared",))], FIRST, False),
        ([LUCKY, trial(SECOND, outcome=Outcome.TIMEOUT)], FIRST, False),
    ],
)
def test_a_flagged_win_counts_only_when_it_is_repeated(later, best, doubted):
    standings = Standings.of([trial(FIRST, flags=("throttled",)), *later])
    assert (standings.best, bool(standings.doubted)) == (best, doubted)


@pytest.mark.parametrize("outcome", [Outcome.OK, Outcome.TIMEOUT, Outcome.OUT_OF_MEMORY])
def test_no_other_job_reuses_a_flagged_trial(outcome):
    assert trial(SECOND, 0.5, outcome=outcome).holds_under(Limits())
    assert not trial(SECOND, 0.5, ("shared",), outcome).holds_under(Limits())


def test_clean_trials_outlast_a_flagged_first_one():
    trials = [trial(FIRST, flags=("throttled",)), trial(SECOND, 0.5)]
    assert Standings.of(each for each in trials if each.holds_under(Limits())).best == SECOND


def test_a_lucky_win_that_is_refuted_leaves_no_cost():
    history = Standings.of([trial(FIRST), LUCKY, trial(SECOND, 1.5)]).history
    assert history == [(FIRST, 100), (SECOND, 150)]


def test_the_filter_does_not_learn_from_a_flagged_trial():
    *clean, last = landscape.records(landscape.task("t", 4))
    flagged = replace(last, trial=replace(last.trial, flags=("throttled",)))
    assert examples_of([*clean, flagged]) == examples_of(clean) != examples_of([*clean, last])


def test_the_user_is_told_how_many_trials_were_flagged():
    assert disturbance_notes([trial(FIRST)]) == []
    (note,) = disturbance_notes([trial(FIRST), LUCKY, LUCKY])
    assert note.startswith("2 of 3 trials ran on a GPU that other processes were using")
