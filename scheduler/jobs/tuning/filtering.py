"""A tuning job's use of the filter: which network it applies, and what that costs the job."""

from collections import Counter
from collections.abc import Mapping

from trimfleet.core.cost import Objective
from trimfleet.core.job import Filtering, Job
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.subject import Subject
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.scheduler.filter_training.learner import Learner


class JobFilter(CandidateFilter):
    """A filter that keeps its network current, and its counts in the job's progress."""

    def __init__(
        self, job: Job, learner: Learner, subjects: Mapping[str, Subject], weight_bytes: int
    ) -> None:
        inside = {workload: each.inside(weight_bytes) for workload, each in subjects.items()}
        super().__init__(inside, job.tuning.seed)
        self._job, self._learner = job, learner
        self._dropped_before = Counter(job.progress.dropped)

    async def refresh(self) -> None:
        """Takes the newest network, and lets the learner train the next one."""
        mode = self._job.tuning.search.filter
        if mode is FilterMode.OFF:
            return
        self.network = await self._learner.network(mode)
        if mode is FilterMode.ON and self._job.tuning.objective is Objective.LATENCY:
            self.ranker = await self._learner.ranker()
        if self._job.progress.epoch:  # The first batch waits for no training.
            self._learner.consider_training(mode, ignorant=self.ignorant)

    def account(self) -> None:
        """Adds to the job what filtering and training have done and cost since the last call."""
        (trainer_s, reading_s), progress = self._learner.settle(), self._job.progress
        self._job.usage.add(search_s=trainer_s)
        progress.filtering += Filtering(cpu_s=trainer_s + reading_s) + self.take_news()
        dropped = Counter({workload: len(keys) for workload, keys in self.dropped.items()})
        progress.dropped = dict(self._dropped_before + dropped)
