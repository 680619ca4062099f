"""One job's filter: applies the rule, checks it against trials, and steps back if it is wrong."""

import contextlib
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from trimfleet.core.job import Filtering
from trimfleet.core.space import Candidate, Task
from trimfleet.core.subject import History, Subject
from trimfleet.filter.belief import Belief
from trimfleet.filter.labels import cold_labels
from trimfleet.filter.network import Network
from trimfleet.filter.rules import judge

_POOL = 8
# The share of a batch that goes to would-be drops, to learn whether they are cold.
_AUDIT = 0.05
_RECENT_AUDITS, _FEWEST_AUDITS, _LEAST_PRECISION = 20, 6, 0.5
# A curve through fewer trials passes through them all.
_FEWEST_TO_LABEL = 6


class CandidateFilter:
    """Drops cold candidates. `network` may be replaced at any time; without one, all pass.

    `ranker` is the network that ranks whole spaces, if any does.
    """

    def __init__(self, subjects: Mapping[str, Subject], seed: int) -> None:
        self.network: Network | None = None
        self.ranker: Network | None = None
        self._news, self._seed = Filtering(), seed
        self.dropped: dict[str, set[str]] = defaultdict(set)
        """By workload, the keys of candidates that were passed over and never tried."""
        self._subjects, self._chance = subjects, random.Random(seed)
        self._batches: Counter[str] = Counter()
        self._auditing: dict[str, set[str]] = defaultdict(set)
        self._recent: deque[bool] = deque(maxlen=_RECENT_AUDITS)

    @property
    def stepped_back(self) -> bool:
        """Whether the filter has paused, since too many audited drops were not cold.

        It then drops nothing, but goes on judging, and returns once it is right again.
        """
        recent = self._recent
        return len(recent) >= _FEWEST_AUDITS and sum(recent) < _LEAST_PRECISION * len(recent)

    def take_news(self) -> Filtering:
        """What the filter has done since the last call."""
        news, self._news = self._news, Filtering()
        return news + Filtering(stepped_back=self.stepped_back)

    def _has_opinion(self, subject: Subject) -> bool:
        network = self.network
        return bool(network and any(network.encoder.knows(subject, s) for s in subject.starts))

    @property
    def ignorant(self) -> bool:
        """Whether the network knows nothing of this job's device or sketches."""
        return not any(map(self._has_opinion, self._subjects.values()))

    def belief_in(self, task: Task) -> Belief | None:
        """None unless the ranker knows this device, and each of the task's sketches."""
        ranker, subject, space = self.ranker, self._subjects[task.workload], task.space
        if ranker is None or not space.starts:
            return None
        if not all(sketch.traits and sketch.knobs for sketch in space.sketches):
            return None
        if not all(ranker.encoder.knows(subject, start) for start in space.starts):
            return None
        with self.billing():
            return Belief(ranker, subject, space, self._seed)

    @contextlib.contextmanager
    def billing(self) -> Iterator[None]:
        """Counts the CPU time of what is done inside as the filter's."""
        began = time.thread_time()
        yield
        self._news += Filtering(cpu_s=time.thread_time() - began)

    def pool_size(self, workload: str, count: int) -> int:
        """How many proposals it takes to replace what will be dropped."""
        return count * _POOL if self._has_opinion(self._subjects[workload]) else count

    def select(
        self,
        workload: str,
        history: History,
        pool: Sequence[Candidate],
        count: int,
        spared: Collection[Candidate] = (),
    ) -> list[Candidate]:
        """Picks `count` candidates of the pool, or all of a smaller one, so no task starves."""
        subject, began = self._subjects[workload], time.thread_time()
        if not pool or self.network is None or not self._has_opinion(subject):
            return list(pool[:count])
        self._audit(workload, history)
        updates = self._batches[workload]
        self._batches[workload] += 1
        verdicts = judge(self.network, subject, history, pool, updates, self._chance)
        drop = [bool(d) and c not in spared for c, d in zip(pool, verdicts.drop, strict=True)]
        audits = sum(self._chance.random() < _AUDIT for _ in range(count))
        audits = len(pool) if self.stepped_back else audits
        chosen: list[int] = []
        passed_over = []
        for at in range(len(pool)):
            if len(chosen) == count:
                break
            if drop[at] and not audits:
                passed_over.append(at)
                continue
            chosen.append(at)
            if drop[at]:
                audits -= 1
                self._auditing[workload].add(pool[at].key)
        least_doubted = np.argsort(verdicts.doubt[passed_over], kind="stable")
        chosen += [passed_over[at] for at in least_doubted[: count - len(chosen)]]
        dropped, before = self.dropped[workload], len(self.dropped[workload])
        dropped |= {pool[at].key for at in passed_over}
        dropped -= {pool[at].key for at in chosen}
        self._news += Filtering(dropped=len(dropped) - before, cpu_s=time.thread_time() - began)
        return [pool[at] for at in chosen]

    def _audit(self, workload: str, history: History) -> None:
        waiting = self._auditing[workload]
        if not waiting or len(history) < _FEWEST_TO_LABEL:
            return
        for (candidate, _), cold in zip(history, cold_labels(history).tolist(), strict=True):
            if candidate.key in waiting:
                waiting.remove(candidate.key)
                self._recent.append(cold)
                self._news += Filtering(audited=1, audited_cold=int(cold))
