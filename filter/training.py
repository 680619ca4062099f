"""Trains a network with torch, as published or as it measures best."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trimfleet.core.errors import WrongStateError
from trimfleet.core.knowledge import FilterMode
from trimfleet.filter.features import Encoder, Example, Vocabulary
from trimfleet.filter.labels import Floats, costs_of
from trimfleet.filter.network import Network, forward, shapes_of

Weights = dict[str, Any]
FEWEST_TRIALS = 100
_WIDTH = {FilterMode.PUBLISHED: 32, FilterMode.ON: 64}
_PUBLISHED_BATCH, _PUBLISHED_EPOCHS = 1024, 10
_BATCH, _FRESH_STEPS, _FURTHER_STEPS, _RATE = 256, 2000, 600, 5e-3
# Each step moves the weights this far, times the rate, back to where they began. A site's trials
# are mostly of good candidates, and must not erase what was learnt of bad ones.
_PULL = 0.3
_SLOWEST, _FAILURE_WEIGHT, _FORGET = 2.0, 0.1, 0.15


@dataclass(frozen=True)
class Trained:
    """A network that training has made.

    The losses are on trials that were set aside: `before` is the earlier network's, if any.
    """

    network: Network
    trials: int
    loss: float
    before: float | None


def _targets(mode: FilterMode, costs: Floats) -> Floats:
    if mode is FilterMode.PUBLISHED or np.isnan(costs).all():
        return costs / 1e3
    targets: Floats = np.minimum(np.log(costs / np.nanmin(costs)), _SLOWEST)
    return targets


class _Data:
    """The trials as tensors, split 7:1:2 into training, validation and test rows.

    A hash makes the split, so that no later training is judged on what an earlier one saw.
    """

    def __init__(self, mode: FilterMode, encoder: Encoder, examples: Sequence[Example]) -> None:
        inputs = [encoder.encode(s, [c for c, _ in history]) for s, history in examples]
        self.tokens, self.numbers = (
            torch.from_numpy(np.concatenate(part)) for part in zip(*inputs, strict=True)
        )
        targets = np.concatenate([_targets(mode, costs_of(history)) for _, history in examples])
        self.failed = torch.from_numpy(np.isnan(targets))
        self.targets = torch.from_numpy(np.nan_to_num(targets)).float()
        names = (f"{c.workload}{c.key}" for _, history in examples for c, _ in history)
        tenths = torch.tensor([zlib.crc32(name.encode()) % 10 for name in names])
        self.training, self.validation, self.test = (
            torch.nonzero(part)[:, 0] for part in (tenths < 7, tenths == 7, tenths > 7)
        )


def _loss(mode: FilterMode, weights: Weights, data: _Data, rows: Any, forget: float = 0) -> Any:
    tokens, failed, targets = data.tokens[rows], data.failed[rows], data.targets[rows]
    if forget:  # So that the numbers alone serve for a knob's value that was never seen.
        tokens = tokens * (torch.rand(tokens.shape) > forget)
    embedded = functional.embedding(tokens, weights["embedding"], padding_idx=0)
    _, cost, logit = forward(weights, embedded, data.numbers[rows])
    timed = ~failed / (~failed).sum().clip(min=1)
    if mode is FilterMode.PUBLISHED:
        return (timed * (cost - targets) ** 2).sum()
    misses = functional.smooth_l1_loss(cost, targets, reduction="none", beta=0.1)
    failures = functional.binary_cross_entropy_with_logits(logit, failed.float())
    return (timed * misses).sum() + _FAILURE_WEIGHT * failures


def _first_weights(mode: FilterMode, vocabulary: Vocabulary, earlier: Network | None) -> Weights:
    """The weights that training starts from.

    What the vocabulary gained since `earlier` changes no prediction until it is trained.
    """
    width = len(earlier.weights["first_bias"]) if earlier else _WIDTH[mode]
    weights = {}
    for name, shape in shapes_of(vocabulary, width).items():
        inputs = width if name in ("middle", "cost", "failure") else 10 * len(vocabulary.slots)
        weight = (2 * torch.rand(shape) - 1) / math.sqrt(inputs)
        if mode is FilterMode.PUBLISHED and name == "embedding":
            weight = torch.randn(shape)
        elif mode is FilterMode.ON and name in ("embedding", "first_of_numbers"):
            weight.zero_()
        if earlier:
            weight[: len(earlier.weights[name])] = torch.tensor(earlier.weights[name])
        weights[name] = weight
    weights["embedding"][0] = 0
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def _step(optimiser: Any, loss: Any) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def _fit_as_published(weights: Weights, data: _Data) -> Iterator[None]:
    loss = functools.partial(_loss, FilterMode.PUBLISHED, weights, data)
    optimiser = torch.optim.Adam(weights.values(), lr=1e-3)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=1, min_lr=1e-9)
    for _ in range(_PUBLISHED_EPOCHS):
        for rows in data.training[torch.randperm(len(data.training))].split(_PUBLISHED_BATCH):
            _step(optimiser, loss(rows))
        plateau.step(loss(data.validation).item())
        yield


def _fit_by_steps(weights: Weights, data: _Data, steps: int) -> Iterator[None]:
    origins = [weight.detach().clone() for weight in weights.values()]
    optimiser = torch.optim.Adam(weights.values(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, steps, cycle_momentum=False)
    rows = torch.cat([data.training, data.validation])
    for step in range(steps):
        batch = rows[torch.randint(len(rows), (_BATCH,))]
        _step(optimiser, _loss(FilterMode.ON, weights, data, batch, _FORGET))
        with torch.no_grad():
            for weight, origin in zip(weights.values(), origins, strict=True):
                weight.lerp_(origin, _PULL * schedule.get_last_lr()[0])
        schedule.step()
        if step % 100 == 0:
            yield


def train(
    mode: FilterMode,
    examples: Sequence[Example],
    earlier: Network | None = None,
    give_way: Callable[[], None] = lambda: None,
) -> Trained:
    """Trains a network. In the mode `ON`, training goes on from `earlier`.

    `give_way` is called often, and may wait for timed runs.
    """
    examples = [(subject, history) for subject, history in examples if history]
    trials = sum(len(history) for _, history in examples)
    if trials < FEWEST_TRIALS:
        raise WrongStateError(
            f"there are {trials} trials to learn from, and it takes {FEWEST_TRIALS}. Tune a model "
            "first, or import records."
        )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    earlier = earlier if mode is FilterMode.ON else None
    known = earlier.vocabulary if earlier else Vocabulary()
    vocabulary = known.grown(examples, knob_numbers=mode is FilterMode.ON)
    data = _Data(mode, Encoder(vocabulary), examples)
    weights = _first_weights(mode, vocabulary, earlier)
    before = _loss(mode, weights, data, data.test).item() if earlier else None
    if mode is FilterMode.PUBLISHED:
        rounds = _fit_as_published(weights, data)
    else:
        rounds = _fit_by_steps(weights, data, _FURTHER_STEPS if earlier else _FRESH_STEPS)
    for _ in rounds:
        give_way()
    arrays = {name: weight.detach().numpy() for name, weight in weights.items()}
    loss = _loss(mode, weights, data, data.test).item()
    return Trained(Network(mode, vocabulary, arrays), trials, loss, before)
