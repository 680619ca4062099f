"""The work of one job, from its tasks and the costs of its family. Pure."""

import math
import statistics
from collections.abc import Collection, Sequence

from trimfleet.core.model import Analysis
from trimfleet.core.space import Task
from trimfleet.core.tune_spec import StopRule, TuneSpec
from trimfleet.scheduler.data.timing import DELIVERING, MEASURING, Size
from trimfleet.scheduler.policy.forecast.costs import Costs
from trimfleet.scheduler.policy.forecast.work import Work
from trimfleet.scheduler.policy.survey.search import BATCH

# How much more a job's length is in doubt when it runs until its gains end.
_STOPPING_SPREAD = 0.35
# A job's own trials outweigh the forecast once there are this many.
_PRIOR_TRIALS = 24
# The first epochs give every task about this many trials, whatever its worth.
_EVEN_TRIALS = 3
# A typical CPU's rates. They only weigh the tasks against each other.
_FLOPS, _BYTES = 1e11, 2e10


class Estimate:
    """Predicts one job's trials and device time.

    The job is one of `members` that share a budget. `known` workloads have had trials.
    """

    def __init__(
        self,
        costs: Costs,
        spec: TuneSpec,
        analysis: Analysis,
        members: int,
        known: Collection[str] = (),
    ) -> None:
        self.costs, self.size = costs, Size.of_model(analysis)
        self.sizes = {task.workload: Size.of_task(task) for task in analysis.tasks}
        self.tireless = spec.search.stop is StopRule.BUDGET
        self._limit = math.inf if spec.budget.trials is None else spec.budget.trials / members
        tasks = [task for task in analysis.tasks if self.tireless or task.workload not in known]
        self._tasks, self._exact = len(tasks), self.tireless and self._limit < math.inf
        self.trials = self.trials_left(0, len(tasks))
        new = [self.sizes[task.workload] for task in tasks if task.workload not in known]
        self._firsts = len(new)
        self._first_s = sum(costs.trial(size, first=True).seconds for size in new) / (len(new) or 1)
        # Known tasks that were cut short turn out to be active once the job runs.
        self._later_s = self._usual_trial_s(tasks or analysis.tasks) if analysis.tasks else 0.0

    def _usual_trial_s(self, tasks: Sequence[Task]) -> float:
        """The mean time of a trial, with the tasks weighted as the survey sizes their batches."""
        seconds = [self.costs.trial(self.sizes[task.workload]).seconds for task in tasks]
        worth = [
            math.sqrt(
                task.scaled_weight * (task.flops / _FLOPS + task.moved_bytes / _BYTES) / trial_s
            )
            for task, trial_s in zip(tasks, seconds, strict=True)
        ]
        usual = statistics.fmean(worth) or 1
        batches = [max(1, min(2 * BATCH, BATCH * value / usual)) for value in worth]
        even = min(1.0, _EVEN_TRIALS * len(tasks) / (self.trials or 1))
        return even * statistics.fmean(seconds) + (1 - even) * statistics.fmean(seconds, batches)

    def trials_left(self, done: int, active: int) -> float:
        if self._exact:
            return max(0.0, self._limit - done) if active else 0.0
        usual = self.costs.trials_a_task
        each = max(usual - done / (self._tasks or 1), usual / 3)
        return max(0.0, min(self._limit - done, active * each))

    def work(
        self,
        phases: Collection[str],
        done: int = 0,
        active: int | None = None,
        seen: tuple[float, float] = (0, 0),
    ) -> Work:
        """The work of these `phases`, the trials that are left, and the delivery.

        `seen` has the seconds that the job's trials took so far, and their forecast.
        """
        costs, active = self.costs, self._tasks if active is None else active
        trials, prior_s = self.trials_left(done, active), _PRIOR_TRIALS * self._later_s or 1
        firsts = min(trials, max(0, self._firsts - done))
        trials_s = firsts * self._first_s + (trials - firsts) * self._later_s
        trials_s *= (seen[0] + prior_s) / (seen[1] + prior_s)
        phases = [*phases, DELIVERING]
        if trials > firsts:
            phases.append(MEASURING)
        serial_s = sum(costs.phase_s(name, self.size, trials, trials_s) for name in phases)
        doubt = math.hypot(costs.spread, 0 if self._exact or not trials else _STOPPING_SPREAD)
        return Work(serial_s, trials_s, max(1, min(math.ceil(trials), BATCH * active // 2)), doubt)
