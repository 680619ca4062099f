"""What each task's next trial is likely to gain, and to cost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trimfleet.core.model import Roofline
from trimfleet.core.space import Task
from trimfleet.scheduler.policy.survey.limits import least_us
from trimfleet.scheduler.policy.survey.search import TaskSearch

_USUAL_TRIAL_S, _COST_PRIOR_TRIALS = 0.3, 4
NEAR_ROOFLINE = 0.1
"""A kernel with no more headroom than this has nothing left to gain."""
# A kernel that clearly beats the roofline does less than was counted, or that was measured low.
_UNKNOWN_HEADROOM = 0.4
# Gains that a search has before it, as a share of the headroom and of its recent gains.
_HOPE, _MOMENTUM = 0.1, 0.5
# Trials without a gain that halve the hope, and the age in trials that a search is born with.
_STALL, _BORN_AT = 8, 2
# A host's speed can halve, and a call has its own cost. Only the time beyond both is taken for
# operators without a task.
_DRIFT, _CALL_US = 0.5, 200


@dataclass(frozen=True)
class Prospect:
    """What one task's next trial is likely to gain, and to cost.

    `share` is of the model's time. `headroom` and `gain` are shares of the task's own. `worth` is
    the gain for its cost, scaled so that it equals `gain` for an average task. An operator's
    versions make one task between them, or ranges would lower the bar for every trial.
    """

    search: TaskSearch
    time_us: float
    share: float
    headroom: float
    gain: float
    trial_s: float
    worth: float

    @property
    def figures(self) -> dict[str, float]:
        figures = {"share": self.share, "headroom": self.headroom, "expected_gain": self.gain}
        return figures | {"trials_without_gain": self.search.standings.since_progress}


def _headroom(task: Task, best_us: float, roofline: Roofline | None) -> float:
    if roofline is None or not best_us:
        return _UNKNOWN_HEADROOM
    distance = 1 - least_us(task, roofline) / best_us
    return max(0, distance) if distance > -NEAR_ROOFLINE else _UNKNOWN_HEADROOM


def _gain(search: TaskSearch, headroom: float) -> float:
    """The share of the task's time that its next trial is likely to save.

    The network's word on that counts for less with each trial that gained nothing. Without it: the
    nth trial of a search sets a record about once in n, so gains thin out by that.
    """
    if headroom <= NEAR_ROOFLINE:
        return 0.0
    if search.chances:
        return min(
            headroom, search.chances[0].gain / (1 + search.standings.since_progress / _STALL)
        )
    standings, limit_factor = search.standings, search.limit_factor
    age = len(standings.gains)
    recent = min(headroom, sum(standings.gains[age // 2 :]))
    hope = (
        _HOPE * limit_factor * headroom / (1 + standings.since_progress / (_STALL * limit_factor))
    )
    return (hope + _MOMENTUM * recent) / (age + _BORN_AT * limit_factor)


def usual_trial_s(searches: Collection[TaskSearch]) -> float:
    built = sum(len(each.standings.gains) for each in searches)
    return sum(each.standings.device_s for each in searches) / max(1, built) or _USUAL_TRIAL_S


def prospects(
    searches: Sequence[TaskSearch], roofline: Roofline | None, model_us: float
) -> list[Prospect]:
    """Each task's prospect.

    Until a task is timed, its share of the time is taken to be its share of the arithmetic.
    """
    work = [each.task.scaled_weight * each.task.flops for each in searches]
    flops = sum(work) or 1
    times = [e.time_us or model_us * own / flops for e, own in zip(searches, work, strict=True)]
    total_us = max(sum(times), _DRIFT * model_us - _CALL_US) or 1
    usual_s, found = usual_trial_s(searches), []
    operators = sum(1 / each.task.versions for each in searches)
    for search, time_us in zip(searches, times, strict=True):
        standings, share = search.standings, time_us / total_us
        headroom = _headroom(search.task, standings.best_us, roofline)
        gain, trial_s = _gain(search, headroom), usual_s
        if standings.device_s:
            known_s = standings.device_s + _COST_PRIOR_TRIALS * usual_s
            trial_s = known_s / (len(standings.gains) + _COST_PRIOR_TRIALS)
        worth = operators * share * gain * usual_s / trial_s
        found.append(Prospect(search, time_us, share, headroom, gain, trial_s, worth))
    return found
