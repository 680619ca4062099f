"""Times two builds of a model call by call and in turns, to see what each new kernel does there."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimfleet.compiler.check.checking import Check
from trimfleet.runtime import Model

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.3, 6, 60


@dataclass(frozen=True)
class Duel:
    """`ratio` is the challenger's time over the incumbent's, which is `incumbent_s`. `changes` has
    the share of that time which each of the challenger's kernels adds, by its symbol.
    """

    ratio: float
    incumbent_s: float
    changes: dict[str, float]


def charged(calls: Sequence[tuple[str, float]], changed: Sequence[str]) -> dict[str, float]:
    """Seconds by changed kernel, and under "" those of the rest.

    A kernel also answers for the call after it, which finds its inputs in whichever core's cache
    the kernel left them.
    """
    seconds, before = defaultdict[str, float](float), ""
    for symbol, took in calls:
        own = symbol if symbol in changed else ""
        seconds[own or before] += took
        before = own
    return seconds


def _turn(
    models: Mapping[str, Model], checks: Mapping[str, Check], changed: Sequence[str]
) -> dict[str, float]:
    """Of the second of two runs, which finds the caches as a model in service would."""
    seconds = dict.fromkeys(("", *changed), 0.0)
    for name, model in models.items():
        for feed, weight in checks[name].usual:
            model.run(feed)
            for symbol, took in charged(model.timed_calls(feed), changed).items():
                seconds[symbol] += weight * took
    return seconds


def duel(
    challenger: Mapping[str, Model],
    incumbent: Mapping[str, Model],
    checks: Mapping[str, Check],
    changed: Sequence[str],
) -> Duel:
    """The builds are given as their entries. The order flips, since going first matters."""
    rounds: list[tuple[dict[str, float], dict[str, float]]] = []
    end = time.monotonic() + _SECONDS
    while len(rounds) < _FEWEST_ROUNDS or (time.monotonic() < end and len(rounds) < _MOST_ROUNDS):
        rounds.append((_turn(challenger, checks, changed), _turn(incumbent, checks, changed)))
        old = _turn(incumbent, checks, changed)
        rounds.append((_turn(challenger, checks, changed), old))
    return Duel(
        statistics.median(sum(new.values()) / sum(old.values()) for new, old in rounds),
        statistics.median(sum(old.values()) for _, old in rounds),
        {
            symbol: statistics.median(
                (new[symbol] - old[symbol]) / sum(old.values()) for new, old in rounds
            )
            for symbol in changed
        },
    )
