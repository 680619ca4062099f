"""Matches jobs with the devices and pools that could do them, and plans for each match. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from trimfleet.core.device import Device, hardware_of
from trimfleet.core.fleet import Description
from trimfleet.core.forecast import Mix
from trimfleet.core.job import Selector
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.data.tags import asked_tags, tags_of
from trimfleet.scheduler.policy.autoscaling.planner import Planner, PoolOffer, ranked
from trimfleet.scheduler.policy.forecast.work import Work

_UNSEEN = "unseen "
# Jobs are planned for by so many deadlines at most.
_HORIZONS = 6
# Planning again and again would use up all slack, and the last mishap would then be one too many.
_AIM = 0.97


def due_in(deadline_s: float, elapsed_s: float) -> float:
    """The seconds to plan for: those left until a little before the deadline."""
    return _AIM * deadline_s - elapsed_s


@dataclass(frozen=True)
class Want:
    """What decides which devices can do a job."""

    tags: frozenset[str]
    threads: int
    device_class: str
    gpu: bool

    @staticmethod
    def of(spec: TuneSpec, selector: Selector, placed_on: str = "") -> "Want":
        target = spec.options.target
        if spec.options.arch and spec.budget.trials == 0:  # Any CPU can build for that GPU.
            return Want(asked_tags(selector.labels, target="cpu"), 0, "", False)
        tags = asked_tags(selector.labels, spec.objective, target)
        return Want(tags, spec.threads, placed_on or selector.device_class, target != "cpu")

    def class_on(self, device: Device, tags: frozenset[str]) -> str:
        """The class that the job would have on the device, or "" if it does not fit there.

        Another compiler will do, as a job begins again on that.
        """
        if not self.tags <= tags or self.threads > device.threads:
            return ""
        if not self.device_class:
            return device.device_class(self.threads)
        classes = map(
            device.device_class, [self.threads] if self.threads else range(1, device.threads + 1)
        )
        fits = hardware_of(self.device_class) in map(hardware_of, classes)
        return self.device_class if fits else ""


@dataclass(frozen=True)
class Supply:
    """A pool as a source of devices. `seen` are the kinds of agents that it has given so far."""

    pool: Pool
    seen: Sequence[Description]
    offer: Callable[[int], PoolOffer]

    def fit(self, want: Want) -> tuple[str, int] | None:
        """The class that the pool's agents would give the job, and how many such devices each has.

        None if they do not fit. A pool that has given no agent yet is judged by its settings.
        """
        pool = self.pool
        if pool.has_gpus != want.gpu:
            return None
        for agent in self.seen:
            agent = replace(agent, labels=agent.labels | pool.all_labels)
            classes = Counter(
                want.class_on(device, tags_of(agent, device)) for device in agent.devices
            )
            if fitting := [(name, count) for name, count in classes.items() if name]:
                return fitting[0]
        labels = {tag for tag in want.tags if tag.startswith("label")}
        if self.seen or not labels <= asked_tags(pool.all_labels) or 0 < pool.cores < want.threads:
            return None
        return want.device_class or f"{_UNSEEN}{pool.cores} {pool.gres}", 1


@dataclass(frozen=True)
class Choice:
    """A class on which jobs could run, with its devices outside pools and the pools' offers."""

    device_class: str
    fixed: int
    offers: tuple[PoolOffer, ...]


@dataclass(frozen=True)
class Need:
    """A job's remaining work, the devices that can do it, and the seconds until it is due."""

    want: Want
    work: Work
    due_s: float


class Market:
    """The devices and the pools that jobs could run on.

    `fixed` are the usable devices outside any pool, each with its tags.
    """

    def __init__(
        self, fixed: Sequence[tuple[Device, frozenset[str]]], supplies: Sequence[Supply]
    ) -> None:
        self._fixed, self._supplies = fixed, supplies

    def choices(self, want: Want) -> tuple[Choice, ...]:
        fixed, offers = Counter(want.class_on(*each) for each in self._fixed), defaultdict(list)
        fits = [(supply, fit) for supply in self._supplies if (fit := supply.fit(want))]
        # Pools that ask for alike machines are taken to get one class, until they are seen.
        known = {f"{_UNSEEN}{s.pool.cores} {s.pool.gres}": name for s, (name, _) in fits if s.seen}
        for supply, (name, devices) in fits:
            offers[known.get(name, name)].append(supply.offer(devices))
        return tuple(
            Choice("" if name.startswith(_UNSEEN) else name, fixed[name], tuple(offers[name]))
            for name in sorted({*fixed, *offers} - {""})
        )

    def sizes(self, needs: Iterable[Need]) -> Counter[str]:
        """How many agents each pool should have, for every job to be done when it is due."""
        wants, sizes = defaultdict(list), Counter[str]()
        sharing: dict[tuple[Choice, ...], list[Need]] = defaultdict(list)
        for need in needs:
            wants[need.want].append(need)
        for want, alike in wants.items():
            sharing[self.choices(want)] += alike
        for choices, alike in sharing.items():
            alike.sort(key=lambda need: need.due_s)
            step, most = -(-len(alike) // _HORIZONS), Counter[str]()
            # Each batch of jobs is due with its first, and so is all the work before it.
            ends = {alike[first].due_s: first + step for first in range(0, len(alike), step)}
            for due_s, end in ends.items():
                works = [need.work for need in alike[:end]]
                mixes = [m for c in choices for m in mixes_for(c, works, due_s)]
                most |= Counter(ranked(mixes)[0].agents if mixes else {})
            sizes += most
        return sizes


def mixes_for(
    choice: Choice, works: Sequence[Work], deadline_s: float, backlog_s: float = 0.0
) -> list[Mix]:
    mixes = Planner(works, choice.fixed, backlog_s).mixes(choice.offers, deadline_s)
    return [replace(mix, device_class=choice.device_class) for mix in mixes]
