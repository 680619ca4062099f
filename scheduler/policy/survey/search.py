"""One task's search: the network chooses; or a tuner proposes, and the filter drops cold ones."""

from collections.abc import Sequence

from msgspec.structs import replace

from trimfleet.core.space import Candidate, Task
from trimfleet.core.trial import Trial
from trimfleet.filter.belief import Belief, Chance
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
# The network's first choice need not be tried unless it promises this much over a known best.
_CLEAR_LEAD = 0.05


def limit_factor_of(tuner: type[Tuner]) -> int:
    """What every limit on trials is multiplied by."""
    return 1 if tuner.uses_starts else _WITHOUT_STARTS


class TaskSearch:
    """One task's search: its tuner, and its trials so far.

    With a `belief`, the network's choice is the first of `task`'s starts.
    """

    def __init__(
        self, task: Task, tuner: type[Tuner], seed: int, candidate_filter: CandidateFilter | None
    ) -> None:
        self.task, self.standings, self._limit_factor = task, Standings(), limit_factor_of(tuner)
        self.own_trials, self.under_way = 0, False
        self._tuner, self._filter = tuner(task.space, seed), candidate_filter
        self._exhausted = False
        self._chances: Sequence[Chance] | None = None
        self._best_is_as_good: bool | None = None
        self.belief: Belief | None = None
        if candidate_filter and tuner.follows_network:
            self.belief = candidate_filter.belief_in(task)
        if self.belief:
            others = (start for start in task.space.starts if start != self.belief.likeliest)
            starts = (self.belief.likeliest, *others)
            self.task = replace(task, space=replace(task.space, starts=starts))

    def doubt_network(self) -> None:
        """Goes back to the tuner, and to the sketches' own starts."""
        self.belief, self.task = None, replace(self.task, space=self._tuner.space)
        self._chances = self._best_is_as_good = None

    @property
    def _first(self) -> str | None:
        starts = self.task.space.starts
        return starts[0].key if starts else None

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
        self._chances = self._best_is_as_good = None

    @property
    def started(self) -> bool:
        """Whether the first start was tried, or the network thinks the best about as good."""
        standings = self.standings
        if self._first is None or self._first in standings.tried:
            return True
        if self.belief is None or standings.best is None:
            return False
        if self._best_is_as_good is None:
            lead = self.belief.lead(self.belief.likeliest, standings.history, standings.best)
            self._best_is_as_good = lead < _CLEAR_LEAD
        return self._best_is_as_good

    def _ask_network(self, count: int) -> Sequence[Chance]:
        standings = self.standings
        if not (self.belief and self._filter and standings.best and self.started):
            return ()
        with self._filter.billing():
            return self.belief.chances(standings.history, standings.best, standings.tried, count)

    @property
    def chances(self) -> Sequence[Chance]:
        """The next trials that the network would ask for. Empty without a belief or a timing."""
        if self._chances is None:
            self._chances = self._ask_network(BATCH)
        return self._chances

    def has_failed(self, candidate: Candidate) -> bool:
        return (candidate, None) in self.standings.history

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
        if standings.doubted:
            return len(standings.doubted)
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
        if standings.doubted:
            return [wins[0].candidate for wins in standings.doubted.values()][:count]
        if self.belief and not self.started:
            return [self.belief.likeliest]
        chances = self._ask_network(count) if count > BATCH else self.chances[:count]
        if chances:
            return [chance.candidate for chance in chances]
        size = candidate_filter.pool_size(task.workload, count) if candidate_filter else count
        pool = first_untried(self._tuner.propose(standings, size), standings, size)
        self._exhausted = not pool
        spared = task.space.starts if self._tuner.uses_starts else ()
        if candidate_filter is None:
            return pool
        return candidate_filter.select(task.workload, standings.history, pool, count, spared)
