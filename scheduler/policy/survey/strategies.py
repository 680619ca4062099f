"""Which tasks get how many trials next."""

import math
from collections.abc import Sequence

from trimfleet.scheduler.policy.survey.prospects import NEAR_ROOFLINE, Prospect
from trimfleet.scheduler.policy.survey.search import BATCH, TaskSearch

Allotment = list[tuple[Prospect, int]]
"""The active tasks, the most urgent first, each with the size of its next batch."""

# A task is suspended once a trial's worth is below this. The network's gains are those of the
# best trial that it can find, and fall much faster than those that are guessed without it.
_LEAST_WORTH, _LEAST_RANKED_WORTH = 1.5e-3, 1.2e-2
# Shares and the roofline come out a little different in every job. That must not be enough to
# take up again what another job has finished.
_TO_REOPEN = 2.5
# Each trial changes what the network would ask for next, so it asks for few at a time.
_RANKED_BATCH = 2
_MINOR = 0.25


def pays(prospect: Prospect, inferences: int | None, trials: int = 1) -> float:
    """The device seconds that trials are likely to save over the model's life, less their cost."""
    saved_s = (inferences or math.inf) * prospect.gain * prospect.time_us / 1e6
    return trials * (saved_s - prospect.trial_s) if inferences else math.inf


def _bar(search: TaskSearch) -> float:
    least = _LEAST_RANKED_WORTH if search.chances else _LEAST_WORTH
    return least * (_TO_REOPEN if search.inherited else 1)


def _promising(prospect: Prospect) -> bool:
    return prospect.worth >= _bar(prospect.search) and not prospect.search.worn_out


def _likely_trials(prospect: Prospect, worth: float) -> int:
    """How many of the network's next trials clear the bar, if the first has that `worth`."""
    chances, bar = prospect.search.chances, _bar(prospect.search)
    return sum(worth * chance.gain >= bar * chances[0].gain for chance in chances[:_RANKED_BATCH])


def by_worth(prospects: Sequence[Prospect], *, tireless: bool) -> Allotment:
    """A batch for every active task, the larger the more it is worth."""
    forced = [(p, count) for p in prospects if (count := p.search.forced())]
    forced.sort(key=lambda each: (-each[0].time_us, -each[0].search.task.flops))
    free = [p for p in prospects if p.search.forced() is None and (tireless or _promising(p))]
    free.sort(key=lambda prospect: -prospect.worth)
    usual = sum(math.sqrt(prospect.worth) for prospect in free) / max(1, len(free)) or 1

    def size(prospect: Prospect) -> int:
        if prospect.search.chances and not tireless:
            return _likely_trials(prospect, prospect.worth)
        return min(2 * BATCH, round(BATCH * math.sqrt(prospect.worth) / usual))

    return forced + [(prospect, max(1, size(prospect))) for prospect in free]


def one_by_one(
    prospects: Sequence[Prospect], patience: int, trials: int | None, *, tireless: bool
) -> Allotment:
    """The sequential strategy's batches, in the model's order of tasks.

    Of `trials`, each task may have an even part of what is left. Unless the user gave a `patience`,
    a task also ends once the network expects no gain, whatever its share of the model's time.
    """
    allotment = []
    for number, prospect in enumerate(prospects):
        search = prospect.search
        count = search.wanted(2**62 if tireless else patience)
        if search.chances and not (patience or tireless):
            count = min(count, _likely_trials(prospect, search.chances[0].gain))
        if trials is not None:
            part = math.ceil(max(0, trials) / (len(prospects) - number))
            count = min(count, part - search.own_trials)
            trials -= part if count > 0 else search.own_trials
        if count > 0:
            allotment.append((prospect, count))
    return allotment


def why_suspended(prospect: Prospect, tasks: int, inferences: int | None) -> str:
    search = prospect.search
    if search.forced() == 0:
        return "it has no candidate left" if search.standings.best else "no candidate works"
    if pays(prospect, inferences) < 0:
        return "another trial would cost more than it is likely to save"
    if search.worn_out:
        return "it has reached the limit on trials for one task"
    if prospect.share * tasks < _MINOR:
        return f"it takes only {prospect.share:.1%} of the model's time"
    if prospect.headroom <= NEAR_ROOFLINE:
        return f"it is within {NEAR_ROOFLINE:.0%} of the roofline"
    if search.chances:
        return f"the network expects its best trial to gain only {prospect.gain:.1%}"
    return f"{search.standings.since_progress} trials have gained nothing"
