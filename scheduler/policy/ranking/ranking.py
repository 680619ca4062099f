"""Decides which jobs tune now, and which have plateaued. Pure: the time is passed in."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import KeysView, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from trimfleet.core.job import StopReason
from trimfleet.core.ranking import Form, Stage
from trimfleet.core.tune_spec import Search, StopRule, Strategy
from trimfleet.scheduler.policy.survey import Interval, Stop

WARM_UP = 3
"""Intervals that a job gets before it is ranked. The first only times its tasks."""
PLATEAU, TRAILING = 3, 1
"""Flat intervals that end a job by default, and a racer that is behind."""
_NOISE = 0.002
# A racer that trails counts only the gain beyond what would catch up within so many intervals.
_CATCHING_UP = 3
PATIENCE = 4
"""A job that was passed over this many times for each of its rivals goes next."""
OVERTIME_S = 60.0
"""A job that has held its slot for so long no longer keeps another from starting."""

Devices = frozenset[str]


def plateau_of(search: Search) -> int | None:
    """The `plateau` of a `RankedJob` with this search.

    A job that asked for another way to stop takes its turns, but is never ended by them.
    """
    judged = search.strategy is Strategy.SURVEY and search.stop is StopRule.AUTO
    return search.plateau or (None if judged else 0)


@dataclass(frozen=True)
class RankedJob:
    """A job as the ranking sees it.

    `plateau` None is the default, and 0 is never. Jobs with the same `race` tune one model.
    """

    job: str
    priority: float = 1.0
    inferences: int | None = None
    plateau: int | None = None
    race: str = ""


@dataclass
class _Entry:
    """The ranking's state for one job."""

    ranked: RankedJob
    form: Form
    stage: Stage = Stage.WAITING
    since: float = 0.0
    passed_over: int = 0
    jumped_queue: bool = False
    devices: Devices = field(default_factory=frozenset)


class Ranking:
    """Gives out slots. Each device adds one, though a job's batch may spread over all devices.

    A job keeps its slot for an interval, and then asks again. None waits for another's interval
    to be ranked: each counts with its own latest.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._races: dict[str, dict[str, float]] = {}

    @property
    def jobs(self) -> KeysView[str]:
        return self._entries.keys()

    def join(self, ranked: RankedJob, form: Form) -> None:
        self._entries[ranked.job] = _Entry(ranked, form)

    def leave(self, job: str, *, delivered: bool = True) -> None:
        race = self._entries.pop(job).ranked.race
        if not delivered:  # Nobody should give up for a model that will never come.
            self._races.get(race, {}).pop(job, None)
        if all(entry.ranked.race != race for entry in self._entries.values()):
            self._races.pop(race, None)

    def form_of(self, job: str) -> Form:
        return self._entries[job].form

    def stage_of(self, job: str) -> Stage:
        return self._entries[job].stage

    def move(self, job: str, stage: Stage, now: float) -> None:
        """Sets a job's stage.

        To ask for a turn, a job moves to `SUSPENDED`. Only `decide` gives it one.
        """
        entry = self._entries[job]
        entry.stage, entry.since, entry.jumped_queue = stage, now, stage is Stage.BUILDING

    def _behind(self, ranked: RankedJob) -> float:
        """The share of its time by which a racer trails the leader."""
        times = self._races.get(ranked.race, {})
        behind = 1 - min(times.values()) / times[ranked.job] if ranked.job in times else 0.0
        return behind if behind > _NOISE else 0.0

    def report(self, job: str, interval: Interval) -> None:
        entry = self._entries[job]
        ranked, form = entry.ranked, entry.form
        if ranked.race and interval.tasks_us:
            self._races.setdefault(ranked.race, {})[job] = interval.tasks_us
        gain = interval.gain - self._behind(ranked) / _CATCHING_UP
        gain = gain if gain >= _NOISE else 0.0
        flat = not gain and form.intervals > 0 and interval.tasks_us is not None
        entry.form = replace(
            form,
            intervals=form.intervals + 1,
            gain=gain,
            cost_s=interval.cost_s,
            plateaus=form.plateaus + 1 if flat else 0,
        )

    def stop(self, job: str) -> Stop | None:
        """Why the job should end, if it has plateaued or lost its race.

        A job that has had the devices to itself is left to its own stopping rule.
        """
        ranked, form = self._entries[job].ranked, self._entries[job].form
        judged = (form.competed or ranked.race) and form.intervals >= WARM_UP
        behind = self._behind(ranked)
        usual = TRAILING if behind else PLATEAU
        if (
            not judged
            or not 0 < (usual if ranked.plateau is None else ranked.plateau) <= form.plateaus
        ):
            return None
        figures = {"plateaus": form.plateaus, "intervals": form.intervals, "noise": _NOISE}
        if behind:
            why = f"it trails the race's leader by {behind:.1%}, and gains too slowly to catch up"
            return Stop(StopReason.OUTRACED, why, figures | {"behind": behind})
        why = f"{form.plateaus} intervals in a row each gained under {_NOISE:.1%}"
        return Stop(StopReason.PLATEAU, why, figures)

    def weights(self) -> dict[str, float]:
        """Each job's priority, scaled by its traffic.

        A job's `inferences` count relative to the geometric mean of the jobs that state theirs.
        """
        jobs = [entry.ranked for entry in self._entries.values()]
        usual = statistics.geometric_mean([e.inferences for e in jobs if e.inferences] or [1])
        return {e.job: e.priority * (e.inferences or usual) / usual for e in jobs}

    def scores(self) -> dict[str, float | None]:
        """Each job's weighted gain per device second, or None during its warm-up.

        The best come first: jobs that only build, then those in their warm-up, then the rest.
        """
        weights, scores = self.weights(), dict[str, float | None]()
        for job, entry in self._entries.items():
            score = weights[job] * entry.form.gain / max(entry.form.cost_s, 1e-9)
            scores[job] = score if entry.form.intervals >= WARM_UP else None

        def order(job: str) -> tuple[bool, float, int, float]:
            entry, score = self._entries[job], scores[job]
            best = math.inf if score is None else score
            return entry.stage is not Stage.BUILDING, -best, -entry.passed_over, -weights[job]

        return {job: scores[job] for job in sorted(scores, key=order)}

    def _pass_over(self, chosen: _Entry) -> None:
        for entry in self._entries.values():
            if entry.stage is Stage.SUSPENDED and not entry.devices.isdisjoint(chosen.devices):
                entry.passed_over += 1

    def decide(self, now: float, devices: Mapping[str, Devices]) -> list[str]:
        """The jobs that get a turn now, given the devices that each could use."""
        for job, entry in self._entries.items():
            entry.devices = devices.get(job, frozenset())
        entries = [self._entries[job] for job in self.scores()]
        present = Counter(e.devices for e in entries if e.stage is not Stage.WAITING)
        holding: dict[Stage, Counter[Devices]] = {
            Stage.BUILDING: Counter(),
            Stage.TUNING: Counter(),
        }
        for entry in entries:
            if entry.stage in holding and now - entry.since < OVERTIME_S:
                holding[entry.stage][entry.devices] += 1

        def beside(entry: _Entry, *counts: Counter[Devices]) -> int:
            pairs = itertools.chain.from_iterable(each.items() for each in counts)
            return sum(count for others, count in pairs if not others.isdisjoint(entry.devices))

        chosen = []
        for entry in (each for each in entries if each.stage is Stage.SUSPENDED):
            rivals, slots = beside(entry, present) - 1, len(entry.devices) or 1
            entry.form = replace(entry.form, competed=entry.form.competed or rivals >= slots)
            warming_up = entry.form.intervals < WARM_UP
            ahead = [holding[Stage.BUILDING]] if warming_up else holding.values()
            if beside(entry, *ahead) < slots or entry.passed_over >= PATIENCE * max(1, rivals):
                entry.stage, entry.since, entry.passed_over = Stage.TUNING, now, 0
                holding[Stage.TUNING][entry.devices] += 1
                chosen.append(entry)
        for entry in (*chosen, *(each for each in entries if each.jumped_queue)):
            entry.jumped_queue = False
            self._pass_over(entry)
        return [entry.ranked.job for entry in chosen]
