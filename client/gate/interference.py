"""A non-negative least-squares model of inference latency beside training. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from trimfleet.core.errors import BadInputError


@dataclass(frozen=True)
class Weight:
    """The arithmetic and the memory traffic of one inference call, or of one training step."""

    flops: float = 0.0
    moved_bytes: float = 0.0
    batch: int = 0

    @property
    def intensity(self) -> float:
        return self.flops / self.moved_bytes if self.moved_bytes else 0.0


@dataclass(frozen=True)
class CoRun:
    """The tail latency that inference had beside one size of training step.

    A `training` of no weight is inference alone.
    """

    inference: Weight
    training: Weight
    tail_ms: float


def _features(inference: Weight, training: Weight) -> list[float]:
    """A step delays a call only while both run, so its square root stands for the saturation."""
    sides = [
        (each.flops, each.moved_bytes, each.intensity, each.batch) for each in (inference, training)
    ]
    return [1.0, *sides[0], *sides[1], float(training.batch > 0), training.flops**0.5]


class Interference:
    """Predicts the tail latency of inference beside a training step, from co-runs.

    No coefficient is negative, so a larger step is never predicted to cost less.
    """

    def __init__(self, runs: Sequence[CoRun]) -> None:
        if not runs or not all(run.tail_ms > 0 for run in runs):
            raise BadInputError(
                "an interference model needs co-runs, each with a latency above zero"
            )
        self.runs = tuple(runs)
        design = np.array([_features(run.inference, run.training) for run in runs])
        tails = np.array([run.tail_ms for run in runs])
        scales = np.maximum(design.max(axis=0), 1e-30)
        # Errors count relative to the latency, or the largest steps would decide everything.
        self._line = nnls(design / scales / tails[:, None], np.ones(len(runs)))[0] / scales
        self.error = float(np.sqrt(np.mean((design @ self._line / tails - 1) ** 2)))
        """The root mean square of its relative errors on those runs."""

    def tail_ms(self, inference: Weight, training: Weight) -> float:
        return float(self._line @ _features(inference, training))

    def fits(self, inference: Weight, training: Weight, slo_ms: float) -> bool:
        """Never if a pair that is no heavier was seen to miss it, whatever the fit says."""
        missed = (run for run in self.runs if run.tail_ms > slo_ms)
        if any(
            r.inference.flops <= inference.flops and r.training.flops <= training.flops
            for r in missed
        ):
            return False
        return self.tail_ms(inference, training) * (1 + self.error) <= slo_ms
