"""The work of one job, from its tasks and the costs of its family. Pure."""

import math
import statistics
from collections.abc import Collection

from trimfleet.core.job import StopRule, TuneSpec
from trimfleet.core.model import Analysis
from trimfleet.scheduler.forecast.costs import DELIVERING, MEASURING, PREPARING, Costs
from trimfleet.scheduler.forecast.timing import Size
from trimfleet.scheduler.forecast.work import Work
from trimfleet.scheduler.search import BATCH

# How much more a job's length is in doubt when it runs until its gains end.
_STOPPING_SPREAD = 0.35
# A job's own trials outweigh the forecast once there are this many.
_PRIOR_TRIALS = 24
# The first epochs give every task about this many trials, whatever its worth.
_EVEN_TRIALS = 3
# A typical CPU's rates. They only weigh the tasks against each other.
_FLOPS, _BYTES = 1e11, 2e10


class Estimate:
    """The job is one of `members` that share a budget. `known` workloads need no more trials."""

    def __init__(
        self,
        costs: Costs,
        spec: TuneSpec,
        analysis: Analysis,
        members: int,
        known: Collection[str] = (),
    ) -> None:
        self.costs, self.size, self._budget = costs, Size.of_model(analysis), spec.budget
        self.by_workload = {
            t.workload: costs.trial(Size.of_task(t), self.size) for t in analysis.tasks
        }
        self.tireless = spec.search.stop is StopRule.BUDGET
        self._limit = math.inf if spec.budget.trials is None else spec.budget.trials / members
        tasks = [task for task in analysis.tasks if self.tireless or task.workload not in known]
        self._tasks, self._exact = len(tasks), self.tireless and self._limit < math.inf
        self.trials = (
            self._limit
            if self._exact and tasks
            else min(self._limit, costs.trials_a_task * len(tasks))
        )
        each = [self.by_workload[task.workload] for task in tasks]
        seconds = [trial.build_s + trial.run_s + trial.wait_s for trial in each]
        # As the survey sizes its batches.
        worth = [
            math.sqrt(task.weight * (task.flops / _FLOPS + task.moved_bytes / _BYTES) / trial_s)
            for task, trial_s in zip(tasks, seconds, strict=True)
        ]
        usual = sum(worth) / (len(worth) or 1) or 1
        batches = [max(1, min(2 * BATCH, BATCH * value / usual)) for value in worth]
        even = min(1.0, _EVEN_TRIALS * len(tasks) / (self.trials or 1))
        self.trial_s = 0.0
        if tasks:
            self.trial_s = even * statistics.fmean(seconds) + (1 - even) * statistics.fmean(
                seconds, batches
            )

    def trials_left(self, done: int, active: int) -> float:
        if self._exact:
            return max(0.0, self._limit - done)
        usual = self.costs.trials_a_task
        each = max(usual - done / (self._tasks or 1), usual / 3)
        return max(0.0, min(self._limit - done, active * each))

    def work(
        self,
        done: int = 0,
        active: int | None = None,
        *,
        prepared: bool = False,
        seen: tuple[float, float] = (0, 0),
    ) -> Work:
        """What is left. `seen` has the seconds that its trials took, and their forecast."""
        costs, active = self.costs, self._tasks if active is None else active
        trials, prior_s = (
            self.trials_left(done, active) * bool(active),
            _PRIOR_TRIALS * self.trial_s or 1,
        )
        trials_s = trials * self.trial_s * (seen[0] + prior_s) / (seen[1] + prior_s)
        serial_s = costs.phase_s(DELIVERING, self.size) + (
            0 if prepared else costs.phase_s(PREPARING, self.size)
        )
        if trials:
            serial_s += costs.phase_s(MEASURING, self.size, trials, trials_s)
        doubt = math.hypot(costs.spread, 0 if self._exact or not trials else _STOPPING_SPREAD)
        return Work(serial_s, trials_s, max(1, min(math.ceil(trials), BATCH * active // 2)), doubt)
