"""Which of a tuner's proposals to drop, given the network and the task's trials so far."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trimfleet.core.knowledge import FilterMode
from trimfleet.core.space import Candidate
from trimfleet.core.subject import History, Subject
from trimfleet.filter.labels import Floats, Mask, cold_labels, costs_of
from trimfleet.filter.network import Network, Prediction

_NEIGHBOURS, _EPSILON_DECAY = 3, 0.95
_LIKELY_FAILURE, _KEPT_SHARE, _MARGIN = 0.5, 0.25, 0.05


@dataclass(frozen=True)
class Verdicts:
    """Whether to drop each proposal.

    Where too few are left, the one with the least `doubt` is taken back first.
    """

    drop: Mask
    doubt: Floats


def _as_published(
    found: Prediction, history: History, updates: int, chance: random.Random
) -> Verdicts:
    """The paper's Algorithm 1: with probability ε, drop one whose nearest trials are all cold."""
    measured, proposed = np.split(found.direction, [len(history)])
    nearest = np.argsort(-proposed @ measured.T, axis=1)[:, :_NEIGHBOURS]
    all_cold = cold_labels(history)[nearest].all(1) & (len(history) >= _NEIGHBOURS)
    looked = np.array([chance.random() < _EPSILON_DECAY**updates for _ in proposed])
    return Verdicts(all_cold & looked, np.zeros(len(proposed)))


def _by_prediction(found: Prediction, history: History) -> Verdicts:
    """Drops what is likely to fail, or to lose both to the task's best and to most proposals."""
    measured, proposed = np.split(found.cost, [len(history)])
    failure, costs = found.failure[len(history) :], costs_of(history)
    fails = failure > _LIKELY_FAILURE
    bar = np.quantile(proposed[~fails], _KEPT_SHARE) if not fails.all() else np.inf
    if not np.isnan(costs).all():
        bar = max(bar, measured[np.nanargmin(costs)] + _MARGIN)
    return Verdicts(fails | (proposed > bar), proposed + failure)


def judge(
    network: Network,
    subject: Subject,
    history: History,
    proposals: Sequence[Candidate],
    updates: int,
    chance: random.Random,
) -> Verdicts:
    """Decides which proposals to drop. `updates` counts the batches that the tuner has seen."""
    found = network.predict(subject, [*(candidate for candidate, _ in history), *proposals])
    if network.mode is FilterMode.PUBLISHED:
        verdicts = _as_published(found, history, updates, chance)
    else:
        verdicts = _by_prediction(found, history)
    known = np.array([network.encoder.knows(subject, proposal) for proposal in proposals])
    return Verdicts(verdicts.drop & known, verdicts.doubt)
