"""The ways to put models on one device, and the cheapest placement on many. Pure."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trimfleet.core.serving import Share

# A device is planned to carry this much of what it can.
HEADROOM = 0.9
_MOST_LANES = 4


@dataclass(frozen=True)
class Layout:
    """Which models share which threads of one device."""

    device_class: str
    shares: tuple[Share, ...]

    @property
    def models(self) -> frozenset[str]:
        return frozenset(name for share in self.shares for name in share.models)

    @property
    def engine(self) -> bool:
        return any(share.engine for share in self.shares)


@dataclass(frozen=True)
class Option:
    """A layout that a placement may use.

    One device carries `scale` times the models' rates, and costs `price`.
    """

    layout: Layout
    scale: float
    price: float

    @property
    def devices(self) -> int:
        return math.ceil(1 / (HEADROOM * self.scale))

    @property
    def cost(self) -> float:
        return self.devices * self.price


def ways_to_share(loads: Mapping[str, float], threads: int) -> Iterator[tuple[Share, ...]]:
    """Ways to put the models on one device: all in one queue, then in ever more lanes.

    The loads and the threads are spread evenly over the lanes.
    """
    for count in range(1, min(len(loads), threads, _MOST_LANES) + 1):
        lanes: list[list[str]] = [[] for _ in range(count)]

        def load(lane: Sequence[str]) -> float:
            return sum(loads[name] for name in lane)

        for name in sorted(loads, key=lambda name: (-loads[name], name)):
            min(lanes, key=load).append(name)
        widths = [1] * count
        for _ in range(threads - count):
            widths[max(range(count), key=lambda n: load(lanes[n]) / widths[n])] += 1
        yield tuple(
            Share(tuple(sorted(lane)), width) for lane, width in zip(lanes, widths, strict=True)
        )


def cheapest(models: Sequence[str], options: Sequence[Option]) -> tuple[Option, ...]:
    """The cheapest options that together serve each model once. Empty if there are none.

    A tie goes to the placement with the fewest devices, then the fewest models outside the server's
    engine, since one command runs that, and then the most spare capacity.
    """

    def merit(placement: tuple[Option, ...]) -> tuple[float, int, int, float]:
        room = min((each.devices * each.scale for each in placement), default=0)
        return (
            round(sum(each.cost for each in placement), 9),
            sum(each.devices for each in placement),
            sum(len(each.layout.models) for each in placement if not each.layout.engine),
            -room,
        )

    best: dict[frozenset[str], Option] = {}
    for option in sorted(
        (o for o in options if o.scale > 0), key=lambda o: merit((o,)), reverse=True
    ):
        best[option.layout.models] = option

    @functools.cache
    def place(rest: frozenset[str]) -> tuple[Option, ...] | None:
        if not rest:
            return ()
        groups = (group for group in best if min(rest) in group and group <= rest)
        ways = (
            (best[group], *others)
            for group in groups
            if (others := place(rest - group)) is not None
        )
        return min(ways, key=merit, default=None)

    return place(frozenset(models)) or ()


def groups_of(models: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Every subset of two or more models."""
    sizes = range(2, len(models) + 1)
    return itertools.chain.from_iterable(itertools.combinations(models, size) for size in sizes)
