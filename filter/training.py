"""Trains a network with torch: as published, or to rank candidates and to know its own errors."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trimfleet.core.device import hardware_of
from trimfleet.core.errors import WrongStateError
from trimfleet.core.knowledge import FilterMode
from trimfleet.filter import network
from trimfleet.filter.features import Encoder, Example, Inputs, Vocabulary
from trimfleet.filter.labels import costs_of
from trimfleet.filter.network import FREEDOM, MEMBERS, NOISE, OWN_SHARE, Network, forward, shapes_of

Weights = dict[str, Any]
FEWEST_TRIALS = 100
_WIDTH = {FilterMode.PUBLISHED: 32, FilterMode.ON: 64}
_PUBLISHED_BATCH, _PUBLISHED_EPOCHS = 1024, 10
# A step takes so many tasks, and at most so many trials of each.
_TASKS, _TRIALS = 16, 32
_STEPS_A_TASK, _FEWEST_STEPS, _MOST_STEPS, _FURTHER_STEPS = 5, 400, 4000, 200
# The lower rate is for sketches and instruction sets that the network knows already.
_RATE, _FAMILIAR_RATE = 6e-3, 5e-4
# Each step moves the weights this far, times the rate, back to where they began. A site's trials
# are mostly of good candidates, and must not erase what was learnt of bad ones.
_PULL = 0.4
_FAILURE_WEIGHT = 1.0
# A step hides this share of the tokens, and shifts each number by about so much. The network then
# cannot know a task by heart, and the numbers serve for a knob's value that was never seen.
_FORGET, _JITTER = 0.25, 0.35


@dataclass(frozen=True)
class Trained:
    """A network that training has made.

    The losses are on trials that were set aside: `before` is the earlier network's, if any.
    """

    network: Network
    trials: int
    loss: float
    before: float | None


def _tenth(name: str) -> int:
    """A hash splits the trials, so that no later training is judged on what an earlier one saw."""
    return zlib.crc32(name.encode()) % 10


def is_set_aside(workload: str) -> bool:
    """Whether a network that ranks is judged on that workload, and never trained on it."""
    return _tenth(workload) == 0


class _Data:
    """The trials as tensors, with a row for each. `tasks` has each task's rows."""

    def __init__(self, encoder: Encoder, examples: Sequence[Example]) -> None:
        inputs = Inputs.joined(encoder.encode(s, [c for c, _ in each]) for s, each in examples)
        self.tokens, self.numbers, self.estimate = (
            torch.tensor(each) for each in (inputs.tokens, inputs.numbers, inputs.estimate)
        )
        costs_us = np.concatenate([costs_of(history) for _, history in examples])
        self.failed = torch.from_numpy(np.isnan(costs_us))
        self.costs_us = torch.from_numpy(np.nan_to_num(costs_us, nan=1.0)).float()
        members = [
            zlib.crc32(s.workload.encode()) // 10 % MEMBERS for s, each in examples for _ in each
        ]
        self.blind_member = torch.tensor(members)
        """The member that never learns from a trial's task."""
        self.tasks = torch.arange(len(costs_us)).split([len(history) for _, history in examples])

    def outputs(self, weights: Weights, rows: Any, *, noisy: bool = False) -> tuple[Any, Any, Any]:
        tokens, numbers = self.tokens[rows], self.numbers[rows]
        if noisy:
            tokens = tokens * (torch.rand(tokens.shape) > _FORGET)
            numbers = numbers + _JITTER * torch.randn(numbers.shape[1])
        embedded = functional.embedding(tokens, weights["embedding"], padding_idx=0)
        return forward(weights, embedded, numbers)


def _published_loss(weights: Weights, data: _Data, rows: Any) -> Any:
    _, cost, _ = data.outputs(weights, rows)
    timed = ~data.failed[rows]
    return (timed * (cost - data.costs_us[rows] / 1e3) ** 2).sum() / timed.sum().clip(min=1)


def _unlikeliness(root: Any, misses: Any, counts: Any) -> Any:
    """For each member and task: by the t distribution whose covariance has that Cholesky `root`."""
    whitened = torch.linalg.solve_triangular(root, misses.permute(1, 2, 0), upper=False)
    surprise = torch.log1p(whitened.square().sum(1).T / FREEDOM)
    return (FREEDOM + counts - 1) / 2 * surprise + root.diagonal(dim1=1, dim2=2).log().sum(1)


def _ranking_loss(weights: Weights, data: _Data, tasks: Sequence[Any], *, learning: bool) -> Any:
    """How unlikely the tasks' costs are, for each trial, if the network and its doubts are right.

    Only a task's ratios were measured, so its scale is free. A member's errors are too small on
    tasks that it has learnt, so the doubts learn from the member that is blind to the task.
    """
    rows = torch.nn.utils.rnn.pad_sequence(list(tasks), batch_first=True, padding_value=-1)
    middle, costs, logits = data.outputs(weights, rows.flatten(), noisy=learning)
    failed, there = data.failed[rows], rows >= 0
    failures = functional.binary_cross_entropy_with_logits(
        logits[0].view(rows.shape)[there], failed[there].float()
    )
    timed = there & ~failed
    counts = timed.sum(1).clip(min=1)
    measured = data.costs_us[rows].log() - data.estimate[rows]
    misses = timed * (measured - costs[1:].view(MEMBERS, *rows.shape)).double()
    misses = timed * (misses - (misses.sum(2) / counts)[..., None])
    doubts = network.doubts_of(weights, middle[0]).view(*rows.shape, -1).double()
    shared = (1 + network.covariance(doubts, doubts, torch.exp)) * timed[:, None] * timed[..., None]
    alone = torch.where(timed, OWN_SHARE * doubts[..., 0] ** 2 + NOISE**2, 1)
    root = torch.linalg.cholesky(shared + torch.diag_embed(alone))
    if learning:
        blind = torch.arange(MEMBERS)[:, None] == data.blind_member[rows[:, 0]]
        of_doubts = _unlikeliness(root, misses.detach(), counts)
        unlikely = torch.where(blind, of_doubts, _unlikeliness(root.detach(), misses, counts))
    else:
        unlikely = _unlikeliness(root, misses.mean(0, keepdim=True), counts)
    return unlikely.sum() / counts.sum() + _FAILURE_WEIGHT * failures


def _first_weights(mode: FilterMode, vocabulary: Vocabulary, earlier: Network | None) -> Weights:
    """The weights that training starts from.

    What the vocabulary gained since `earlier` changes no prediction until it is trained.
    """
    width, ranks = (
        len(earlier.weights["cost"]) if earlier else _WIDTH[mode],
        mode is FilterMode.ON,
    )
    weights = {}
    for name, shape in shapes_of(vocabulary, width, doubts=ranks).items():
        inputs = 10 * len(vocabulary.slots) if name.startswith("first") else width
        weight = (2 * torch.rand(shape) - 1) / math.sqrt(inputs)
        if not ranks and name == "embedding":
            weight = torch.randn(shape)
        elif ranks and name in ("embedding", "first_of_numbers"):
            weight.zero_()
        elif name == "doubts_bias":
            weight[0] = 1
        if earlier:
            learnt = earlier.weights[name]
            weight[tuple(map(slice, learnt.shape))] = torch.tensor(learnt)
        weights[name] = weight
    weights["embedding"][0] = 0
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def _step(optimiser: Any, loss: Any) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


class _AsPublished:
    """The paper's training, on trials that are split 7:1:2."""

    def __init__(self, weights: Weights, data: _Data, examples: Sequence[Example]) -> None:
        self._weights, self._data = weights, data
        tenths = torch.tensor([_tenth(c.workload + c.key) for _, each in examples for c, _ in each])
        self._training, self._validation, self._test = (
            torch.nonzero(part)[:, 0] for part in (tenths < 7, tenths == 7, tenths > 7)
        )

    def test_loss(self) -> float:
        return float(_published_loss(self._weights, self._data, self._test).item())

    def fit(self) -> Iterator[None]:
        weights, data, training = self._weights, self._data, self._training
        optimiser = torch.optim.Adam(weights.values(), lr=1e-3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=1, min_lr=1e-9)
        for _ in range(_PUBLISHED_EPOCHS):
            for rows in training[torch.randperm(len(training))].split(_PUBLISHED_BATCH):
                _step(optimiser, _published_loss(weights, data, rows))
            plateau.step(_published_loss(weights, data, self._validation).item())
            yield


class _ToRank:
    """Training on whole tasks, of which a tenth is set aside if there are enough."""

    def __init__(self, weights: Weights, data: _Data, examples: Sequence[Example]) -> None:
        self._weights, self._data = weights, data
        tasks = list(zip(data.tasks, examples, strict=True))
        tasks = [(rows, e) for rows, e in tasks if len(rows) > 1] or tasks  # One has no ratio.
        self._training = [rows for rows, (about, _) in tasks if not is_set_aside(about.workload)]
        self._test = [rows for rows, (about, _) in tasks if is_set_aside(about.workload)]
        if not (self._training and self._test):
            self._training = self._test = [rows for rows, _ in tasks]

    def test_loss(self) -> float:
        tasks = [part for rows in self._test for part in rows.split(_TRIALS)]
        return float(_ranking_loss(self._weights, self._data, tasks, learning=False).item())

    def _batch(self) -> list[Any]:
        tasks = (self._training[at] for at in torch.randint(len(self._training), (_TASKS,)))
        return [rows[torch.randperm(len(rows))[:_TRIALS]] for rows in tasks]

    def fit(self, steps: int = 0, rate: float = _RATE) -> Iterator[None]:
        weights = list(self._weights.values())
        steps = steps or min(_MOST_STEPS, max(_FEWEST_STEPS, _STEPS_A_TASK * len(self._training)))
        origins = [weight.detach().clone() for weight in weights]
        optimiser = torch.optim.Adam(weights, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, cycle_momentum=False)
        for step in range(steps):
            _step(optimiser, _ranking_loss(self._weights, self._data, self._batch(), learning=True))
            with torch.no_grad():
                for weight, origin in zip(weights, origins, strict=True):
                    weight.lerp_(origin, _PULL * schedule.get_last_lr()[0])
            schedule.step()
            if step % 25 == 0:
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
            f"there are {trials} trials to learn from, and training needs {FEWEST_TRIALS}. Tune a "
            "model first, or import records."
        )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    earlier = earlier if earlier and earlier.ranks and mode is FilterMode.ON else None
    known = earlier.vocabulary if earlier else Vocabulary()
    vocabulary = known.grown(examples, of_candidates=mode is FilterMode.ON)
    weights = _first_weights(mode, vocabulary, earlier)
    data, before = _Data(Encoder(vocabulary), examples), None
    training: _AsPublished | _ToRank
    if earlier:
        training = _ToRank(weights, data, examples)
        before, knows = training.test_loss(), earlier.encoder.knows
        is_familiar = all(knows(subject, history[0][0]) for subject, history in examples)
        rounds = training.fit(_FURTHER_STEPS, _FAMILIAR_RATE if is_familiar else _RATE)
    else:
        training = (_ToRank if mode is FilterMode.ON else _AsPublished)(weights, data, examples)
        rounds = training.fit()
    for _ in rounds:
        give_way()
    arrays = {name: weight.detach().numpy() for name, weight in weights.items()}
    hardware = {hardware_of(subject.device_class) for subject, _ in examples}
    hardware.update(earlier.hardware if earlier else ())
    made = Network(mode, vocabulary, arrays, tuple(sorted(hardware)))
    return Trained(made, trials, training.test_loss(), before)
