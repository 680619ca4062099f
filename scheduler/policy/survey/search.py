"""One task's search: its tuner proposes, and the filter drops cold candidates."""

from trimfleet.core.space import Candidate, Task
from trimfleet.core.trial import Trial
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.scheduler.tuners import Tuner
from trimfleet.scheduler.tuners.lattice import first_untried
from trimfleet.scheduler.tuners.standings import Standings

BATCH = 4
# On a noisy host, equal candidates can keep taking the lead from each other. And declined ones
# use up no patience, though a space may hold millions.
_MOST_TIMED, _MOST_TRIED = 48, 200
_PATIENCE, _GIVES_UP = 16, 8
_WITHOUT_STARTS = 4


def limit_factor_of(tuner: type[Tuner]) -> int:
    """What every limit on trials is multiplied by."""
    return 1 if tuner.uses_starts else _WITHOUT_STARTS


class TaskSearch:
    """One task's search: its tuner, and its trials so far."""

    def __init__(
        self, task: Task, tuner: type[Tuner], seed: int, candidate_filter: CandidateFilter | None
    ) -> None:
        self.task, self.standings, self._limit_factor = task, Standings(), limit_factor_of(tuner)
        self.own_trials, self.under_way = 0, False
        self._tuner, self._filter = tuner(task.space, seed), candidate_filter
        self._first = task.space.starts[0].key if task.space.starts else None
        self._exhausted = False

    @property
    def time_us(self) -> float:
        return self.task.scaled_weight * self.standings.best_us

    def record(self, trial: Trial, *, own: bool) -> None:
        space, standings = self.task.space, self.standings
        usable = space.sketch_of if own else space.holds
        if not usable(trial.candidate) or not (own or standings.can_place(trial)):
            return
        if trial.candidate.key == self._first and not self.started:
            standings.renew_patience()  # What another tuner failed to find says nothing of starts.
        standings.add(trial)
        self._exhausted, self.own_trials = False, self.own_trials + own

    @property
    def started(self) -> bool:
        return self._first is None or self._first in self.standings.tried

    @property
    def inherited(self) -> bool:
        """Whether all that is known is earlier jobs' work, which began from the starts."""
        return self.started and not (self.own_trials or self.under_way)

    @property
    def limit_factor(self) -> int:
        """The multiplier of the limits on trials. An inherited search needs no extra trials."""
        return 1 if self.inherited else self._limit_factor

    def forced(self) -> int | None:
        """The size of its next batch, where no strategy has a say in that."""
        standings = self.standings
        if self._exhausted:
            return 0
        if not self.started and self._tuner.uses_starts:
            return 1
        if standings.best is None:
            # One at a time, so that every later candidate has a rival.
            return int(len(standings.tried) < self._limit_factor * _GIVES_UP)
        return None

    @property
    def worn_out(self) -> bool:
        """Whether the task has had the most trials that a task gets."""
        standings, limit_factor = self.standings, self.limit_factor
        return (
            standings.timed >= limit_factor * _MOST_TIMED
            or standings.spent >= limit_factor * _MOST_TRIED
        )

    def wanted(self, patience: int = 0) -> int:
        """The size of its next batch, if it stops after `patience` trials without a gain."""
        if (forced := self.forced()) is not None:
            return forced
        if not patience and self.worn_out:
            return 0
        patience = patience or _PATIENCE * self.limit_factor
        return max(0, min(BATCH, patience - self.standings.since_progress))

    def propose(self, count: int) -> list[Candidate]:
        if not count:
            return []
        task, standings, candidate_filter = self.task, self.standings, self._filter
        size = candidate_filter.pool_size(task.workload, count) if candidate_filter else count
        pool = first_untried(self._tuner.propose(standings, size), standings, size)
        self._exhausted = not pool
        spared = task.space.starts if self._tuner.uses_starts else ()
        if candidate_filter is None:
            return pool
        return candidate_filter.select(task.workload, standings.history, pool, count, spared)
