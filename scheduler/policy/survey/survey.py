"""Decides what a job measures next and when it stops. Pure: no clock, no I/O."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trimfleet.core.budget import Budget
from trimfleet.core.job import StopReason
from trimfleet.core.model import Evaluation, Roofline, Selection
from trimfleet.core.space import PLAIN, Candidate, Task
from trimfleet.core.subject import History
from trimfleet.core.trial import Outcome, Trial
from trimfleet.core.tune_spec import Search, StopRule, Strategy
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.scheduler.policy.survey import strategies
from trimfleet.scheduler.policy.survey.incumbent import Incumbent, Overruling
from trimfleet.scheduler.policy.survey.pace import Interval, Pace, affords_measuring
from trimfleet.scheduler.policy.survey.prospects import Prospect, prospects, usual_trial_s
from trimfleet.scheduler.policy.survey.search import TaskSearch, limit_factor_of
from trimfleet.scheduler.policy.survey.stop import Stop
from trimfleet.scheduler.policy.survey.strategies import Allotment
from trimfleet.scheduler.tuners import Tuner
from trimfleet.scheduler.tuners.descent import Descent

# With nothing that works in any task after so many trials, the job is given up.
_GIVES_UP = 12


@dataclass(frozen=True)
class Proposal:
    """A candidate to measure, with the task's best so far as its rival."""

    task: Task
    candidate: Candidate
    rival: Candidate | None


@dataclass(frozen=True)
class TaskChange:
    """The news that a task was suspended or woken."""

    suspended: bool
    message: str
    figures: dict[str, float]


class Survey:
    """The searches of one model's tasks, and the choice among them.

    Of the budget it minds the goal and the break-even; `GroupBudget` minds the limits. Only the
    sequential strategy reads `budget.trials`, to divide them among the tasks.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        budget: Budget,
        seed: int,
        tuner: type[Tuner] = Descent,
        candidate_filter: CandidateFilter | None = None,
        search: Search | None = None,
    ) -> None:
        self._roofline: Roofline | None = None
        self._asked_roofline, self._pace = False, Pace()
        self._searches = {
            task.workload: TaskSearch(task, tuner, seed, candidate_filter) for task in tasks
        }
        self._gives_up = limit_factor_of(tuner) * _GIVES_UP
        self._budget, self._options = budget, search or Search()
        self._sequential = self._options.strategy is Strategy.SEQUENTIAL
        self._outcomes: Counter[Outcome] = Counter()
        self._first_error: Trial | None = None
        self._trust_starts = True
        self._incumbent: Incumbent | None = None
        self._overruled: dict[str, Overruling] = {}
        self._suspended: set[str] = set()
        self._saved_us = self._spent_s = 0.0

    def record(self, trial: Trial, *, own: bool) -> None:
        """Adds a trial.

        Other jobs' trials inform the search, but count neither as its gain nor as its cost.
        """
        search = self._searches[trial.candidate.workload]
        before_us = search.time_us
        search.record(trial, own=own)
        if own and search.time_us < before_us:
            self._saved_us += before_us * search.standings.gains[-1]
        if own:
            self._spent_s += trial.cost.device_s
            self._outcomes[trial.outcome] += 1
            known = self._first_error
            if trial.outcome is not Outcome.OK and (
                known is None
                or (known.outcome is Outcome.INVALID and trial.outcome != known.outcome)
            ):
                self._first_error = trial

    def hear_of(self, trial: Trial) -> None:
        """Adds another job's new trial, in a search that this job may have to finish."""
        search = self._searches[trial.candidate.workload]
        search.under_way = True
        if trial.candidate.key not in search.standings.tried:
            search.record(trial, own=False)

    def recall(self, overruled: Mapping[str, Overruling]) -> None:
        """Takes up the verdicts of earlier jobs, and its own from before it was prepared again."""
        for workload in overruled.keys() & self._searches.keys():
            if self._searches[workload].task.space.holds(overruled[workload].upheld):
                self._overruled[workload] = overruled[workload]

    def measured(self, selection: Selection, latency_ms: float) -> None:
        """Records the first build."""
        self._incumbent = Incumbent(selection, latency_ms)

    @property
    def incumbent(self) -> Incumbent:
        assert self._incumbent is not None
        return self._incumbent

    def judge(self, challenger: Selection, found: Evaluation) -> list[Overruling]:
        """Records a timing in turns with the incumbent. Returns the kernels that lost there."""
        searches = self._searches
        losers = self.incumbent.judge(
            challenger, found, lambda c: searches[c.workload].has_failed(c)
        )
        self._overruled |= {each.loser.workload: each for each in losers}
        return losers

    def record_epoch(self, latency_ms: float, cost_s: float) -> None:
        """Records an epoch that ended with a timing of the whole model."""
        self._pace.add(latency_ms, cost_s)

    def record_roofline(self, roofline: Roofline | None) -> None:
        """Records the device's roofline, which is None if it cannot measure one."""
        self._roofline, self._asked_roofline = roofline, True

    def consult_network(self) -> None:
        """Does now the slow part of the next decisions, so that a caller can give it a thread."""
        self._prospects()

    def doubt_network(self) -> bool:
        """From now on the tuner proposes. Returns whether the network had chosen any kernel."""
        before = self.selection()
        for search in self._searches.values():
            search.doubt_network()
        return self.selection() != before

    def distrust_starts(self) -> None:
        """From now on only candidates that passed a trial go into the model."""
        self._trust_starts = False

    @property
    def _model_us(self) -> float:
        latency_ms = self._incumbent.latency_ms if self._incumbent else math.inf
        return 1e3 * latency_ms if latency_ms < math.inf else 0.0

    def _prospects(self) -> list[Prospect]:
        return prospects(list(self._searches.values()), self._roofline, self._model_us)

    def _wanted(self) -> Allotment:
        patience, tireless = self._options.patience, self._options.stop is StopRule.BUDGET
        if self._sequential:
            trials = self._budget.trials
            return strategies.one_by_one(self._prospects(), patience, trials, tireless=tireless)
        return strategies.by_worth(self._prospects(), tireless=tireless)

    def _paying(self) -> Allotment:
        inferences = self._budget.inferences
        return [each for each in self._wanted() if strategies.pays(each[0], inferences) >= 0]

    @property
    def trial_s(self) -> float:
        """What a trial takes of the device, as a rule."""
        return usual_trial_s(self._searches.values())

    @property
    def active(self) -> int:
        return len(self._paying())

    @property
    def needs_roofline(self) -> bool:
        """Whether to measure the roofline now. It serves only to choose between timed tasks."""
        if self._asked_roofline or self._sequential:
            return False
        return any(p.search.forced() is None for p, _ in self._paying())

    def allot(self, busy: Collection[str] = ()) -> Allotment:
        """The next epoch, without the workloads that other jobs are measuring."""
        free = [each for each in self._paying() if each[0].search.task.workload not in busy]
        return free[:1] if self._sequential else free

    def propose(self, allotment: Allotment, room: int | None = None) -> list[Proposal]:
        """The allotment's candidates, at most `room` of them.

        They are interleaved by urgency, so that an epoch cut short has served what mattered most.
        """
        batches = (
            [Proposal(p.search.task, c, p.search.standings.best) for c in p.search.propose(count)]
            for p, count in allotment[:room]
        )
        turns = itertools.chain.from_iterable(itertools.zip_longest(*batches))
        return list(filter(None, turns))[:room]

    def task_changes(self) -> list[TaskChange]:
        """The tasks that were suspended or woken since the last call."""
        active, changes = {p.search.task.workload for p, _ in self._paying()}, []
        for prospect in self._prospects():
            task = prospect.search.task
            if (task.workload in active) == (woken := task.workload in self._suspended):
                self._suspended ^= {task.workload}
                why = strategies.why_suspended(
                    prospect, len(self._searches), self._budget.inferences
                )
                said = f"woken: it now takes {prospect.share:.1%} of the model's time"
                said = said if woken else f"suspended: {why}"
                changes.append(TaskChange(not woken, f"{task.name} is {said}", prospect.figures))
        return changes

    @property
    def changed(self) -> bool:
        """Whether the selection has changed since the model was last measured."""
        return self.selection() != self.incumbent.selection

    def worth_measuring(self, measuring_s: float, next_s: float, job_s: float) -> bool:
        """Whether this epoch ends with a measurement of the model, given CPU seconds."""
        if self._options.stop is StopRule.PUBLISHED:
            return self.changed
        affordable = not self._sequential and affords_measuring(measuring_s, next_s, job_s)
        return self.changed and (affordable or self._budget.goal_ms is not None)

    def end_interval(self, overhead_s: float = 0.0) -> Interval:
        """What the job's trials did since the last call."""
        times = [each.time_us for each in self._searches.values() if each.forced() != 1]
        gain = self._saved_us / (sum(times) + self._saved_us or 1)
        interval = Interval(
            gain,
            self._spent_s + overhead_s,
            sum(times) if len(times) == len(self._searches) else None,
        )
        self._saved_us = self._spent_s = 0.0
        return interval

    def _break_even(self, inferences: int, measuring_s: float) -> Stop | None:
        epoch = self._paying()
        if sum(strategies.pays(p, inferences, count) for p, count in epoch) > measuring_s:
            return None
        epoch = epoch or self._wanted()
        cost_s = sum(count * prospect.trial_s for prospect, count in epoch) + measuring_s
        saved_s = inferences * sum(count * p.gain * p.time_us for p, count in epoch) / 1e6
        why = (
            f"the next epoch would take {cost_s:.3g} s, and is likely to save {saved_s:.3g} s "
            f"over {inferences:,} inferences"
        )
        figures = {"cost_s": cost_s, "saved_s": saved_s, "inferences": inferences}
        return Stop(StopReason.BREAK_EVEN, why, figures)

    def stop(self, measuring_s: float = 0.0) -> Stop | None:
        """Why the job should stop now, or None.

        `measuring_s` is what an epoch takes of the device beside its trials.
        """
        goal_ms, inferences = self._budget.goal_ms, self._budget.inferences
        if not self._searches:
            return Stop(StopReason.NOTHING_TO_TUNE, "no compiled operator has a sketch to tune")
        if goal_ms is not None and self._incumbent and self._incumbent.measured_ms <= goal_ms:
            why = f"{self._incumbent.measured_ms:.3g} ms meets the goal of {goal_ms:g} ms"
            return Stop(StopReason.GOAL, why, {"goal_ms": goal_ms})
        if not self._wanted():
            figures = {"tasks": float(len(self._searches))}
            patience = self._options.patience
            if self._sequential and strategies.one_by_one(
                self._prospects(), patience, None, tireless=False
            ):
                return Stop(StopReason.TRIALS, "each task has had its share of --trials", figures)
            return Stop(
                StopReason.CONVERGED, "no task is likely to gain enough from more trials", figures
            )
        if self._options.stop is StopRule.PUBLISHED and (stop := self._pace.published_stop()):
            return stop
        return self._break_even(inferences, measuring_s) if inferences else None

    def hopeless(self, *, final: bool) -> str:
        """Why the job should fail, if no candidate of any task has ever worked."""
        first, total = self._first_error, self._outcomes.total()
        if first is None or any(each.standings.best for each in self._searches.values()):
            return ""
        if total < self._gives_up and not final:
            return ""
        counts = ", ".join(f"{n} {outcome}" for outcome, n in self._outcomes.most_common())
        name = self._searches[first.candidate.workload].task.name
        return f"every trial failed ({counts}). The first error, in {name}: {first.error}"

    def selection(self) -> Selection:
        """Each task's best; else its first start, unless there is reason to doubt that.

        The first build prefers that start to a best that was never timed against it, such as
        another tuner's. A best that lost inside the model gives way to the kernel that beat it.
        """

        def choice(search: TaskSearch) -> Candidate:
            space, best = search.task.space, search.standings.best
            if self._trust_starts and not search.started and not (best and self._incumbent):
                return space.starts[0]
            verdict = self._overruled.get(search.task.workload)
            if verdict and verdict.loser == best and not search.has_failed(verdict.upheld):
                return verdict.upheld
            return best or space.fallback

        return Selection(tuple(map(choice, self._searches.values())))

    def finalists(self) -> list[Selection]:
        """The current selection, then the last and the first that were measured whole."""
        offered = [self.selection(), self.incumbent.selection, self.incumbent.first]
        return [each for i, each in enumerate(offered) if each not in offered[:i]]

    def histories(self) -> dict[str, History]:
        """Each task's trials so far, by workload."""
        return {workload: each.standings.history for workload, each in self._searches.items()}

    def untuned(self) -> tuple[str, ...]:
        return tuple(e.task.name for e in self._searches.values() if not e.standings.tried)

    def fallbacks(self, selection: Selection) -> tuple[str, ...]:
        fell_back = (c.workload for c in selection.candidates if c.sketch == PLAIN)
        return tuple(self._searches[workload].task.name for workload in fell_back)
