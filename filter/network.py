"""A trained network, as safetensors and as a function. It runs on numpy, so it loads at once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from trimfleet.core.errors import BadInputError
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.space import Candidate
from trimfleet.core.subject import Subject
from trimfleet.filter.features import Encoder, Inputs, Vocabulary
from trimfleet.filter.labels import Floats, Mask

FORMAT, EMBEDDING = 2, 10
"""A network of format 1 has no doubts, and so can drop candidates but not rank a space."""
NOISE, OWN_SHARE, FREEDOM = 0.018, 0.15, 5
"""A timing's noise; the share of a candidate's scatter that no other has; and the degrees of
freedom of the t distribution of errors, since the network misjudges some tasks more than others."""
_CAUSES, _PLACES = 10, 6
DOUBTS = 1 + _CAUSES + _PLACES
_USUAL_DOUBT = 0.1
MEMBERS = 4
"""A network that ranks is several side by side. The first gives the doubts and the failures. The
cost is the mean of so many others, whose chance errors then cancel."""


class _Format(msgspec.Struct):
    format: int


class _About(_Format):
    """The JSON that an exported filter carries in its `about` tensor."""

    mode: FilterMode
    vocabulary: Vocabulary
    hardware: tuple[str, ...] = ()


def shapes_of(vocabulary: Vocabulary, width: int, *, doubts: bool) -> dict[str, tuple[int, ...]]:
    """The shape of each weight.

    The first layer's weights are in two parts, so that each can grow at its end.
    """
    last: dict[str, tuple[int, ...]] = {"doubts": (width, DOUBTS), "doubts_bias": (DOUBTS,)}
    each, row = ((1 + MEMBERS,), (1,)) if doubts else ((), ())
    return (last if doubts else {}) | {
        "embedding": (len(vocabulary.tokens) + 1, EMBEDDING),
        "first_of_slots": (*each, len(vocabulary.slots) * EMBEDDING, width),
        "first_of_numbers": (*each, len(vocabulary.numbers), width),
        "first_bias": (*each, *row, width),
        "middle": (*each, width, width),
        "middle_bias": (*each, *row, width),
        "cost": (width,),
        "failure": (width,),
        "last_bias": (2,),
    }


def forward(weights: Mapping[str, Any], embedded: Any, numbers: Any) -> tuple[Any, Any, Any]:
    """The middle layer, the cost and the logit of failing, for numpy's arrays or torch's."""
    of_slots = weights["first_of_slots"]
    first = embedded.reshape(len(embedded), of_slots.shape[-2]) @ of_slots
    first = (first + numbers @ weights["first_of_numbers"] + weights["first_bias"]).clip(min=0)
    middle = (first @ weights["middle"] + weights["middle_bias"]).clip(min=0)
    cost, failure = middle @ weights["cost"], middle @ weights["failure"]
    return middle, cost + weights["last_bias"][0], failure + weights["last_bias"][1]


def doubts_of(weights: Mapping[str, Any], middle: Any) -> Any:
    """How each candidate's cost may differ from the prediction, as a row of three parts.

    The first number is its *scatter*. The next ones say how it answers to each of some unknown
    causes that a task's candidates have in common. The last are a place: candidates at near places
    scatter alike.
    """
    return _USUAL_DOUBT * (middle @ weights["doubts"] + weights["doubts_bias"])


def covariance(a: Any, b: Any, exp: Callable[[Any], Any]) -> Any:
    """Between two lists of doubts, without what each candidate has alone."""

    def products(part: slice) -> Any:
        return a[..., part] @ b[..., part].swapaxes(-1, -2)

    places = slice(1 + _CAUSES, None)
    lengths_a, lengths_b = ((each[..., places] ** 2).sum(-1) for each in (a, b))
    apart = lengths_a[..., :, None] + lengths_b[..., None, :] - 2 * products(places)
    scatter = abs(products(slice(1))) * exp(-apart / _USUAL_DOUBT**2)
    return products(slice(1, 1 + _CAUSES)) + (1 - OWN_SHARE) * scatter


@dataclass(frozen=True)
class Prediction:
    """The network's outputs, with a row for each candidate.

    `failure` is a probability. `middle` is that layer, in which like candidates point the same way.
    A network that ranks has `doubts` in its place.
    """

    cost: Floats
    failure: Floats
    middle: Floats
    doubts: Floats

    @property
    def variance(self) -> Floats:
        return np.asarray((self.doubts[:, : 1 + _CAUSES].astype(float) ** 2).sum(1))

    @property
    def direction(self) -> Floats:
        """Of unit length, so that a product of two is their cosine."""
        length = np.linalg.norm(self.middle, axis=1, keepdims=True)
        return np.asarray(self.middle / np.maximum(length, 1e-12))

    def rows(self, which: Mask) -> "Prediction":
        return Prediction(*(each[which] for each in vars(self).values()))

    @staticmethod
    def joined(parts: Iterable["Prediction"]) -> "Prediction":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Prediction(*map(np.concatenate, columns))


class Network:
    """A trained model that predicts a candidate's cost, and its chance of failing.

    `hardware` names the devices whose trials it has learnt from.
    """

    def __init__(
        self,
        mode: FilterMode,
        vocabulary: Vocabulary,
        weights: dict[str, Floats],
        hardware: tuple[str, ...] = (),
    ) -> None:
        self.mode, self.vocabulary, self.weights = mode, vocabulary, weights
        self.hardware, self.encoder = hardware, Encoder(vocabulary)

    @property
    def ranks(self) -> bool:
        """Whether it knows how unsure it is, which it must to choose a task's trials."""
        return "doubts" in self.weights

    def run(self, inputs: Inputs) -> Prediction:
        embedded = self.weights["embedding"].take(inputs.tokens, axis=0)
        middle, cost, logit = forward(self.weights, embedded, inputs.numbers)
        failure, nothing = 0.5 + 0.5 * np.tanh(logit / 2), np.empty((len(embedded), 0))
        if not self.ranks:
            return Prediction(cost, failure, middle, nothing)
        doubts = doubts_of(self.weights, middle[0])
        doubts[:, 0] = abs(doubts[:, 0])
        cost = inputs.estimate + cost[1:].mean(0)
        return Prediction(cost, np.where(inputs.declined, 1, failure[0]), nothing, doubts)

    def predict(self, subject: Subject, candidates: Sequence[Candidate]) -> Prediction:
        return self.run(self.encoder.encode(subject, candidates))

    def to_bytes(self) -> bytes:
        about = _About(FORMAT if self.ranks else 1, self.mode, self.vocabulary, self.hardware)
        tensors = {**self.weights, "about": np.frombuffer(msgspec.json.encode(about), np.uint8)}
        return bytes(safetensors.numpy.save(tensors))

    @staticmethod
    def from_bytes(data: bytes) -> "Network":
        refusal = "this is not a filter ({}). Give a file that `trimfleet filter export` wrote."
        try:
            weights = safetensors.numpy.load(data)
            text = weights.pop("about").tobytes()
            if msgspec.json.decode(text, type=_Format).format > FORMAT:
                raise BadInputError("a newer trimfleet wrote this filter. Upgrade trimfleet.")
            about, width = msgspec.json.decode(text, type=_About), weights["cost"].size
        except KeyError as error:
            raise BadInputError(refusal.format(f"it lacks {error}")) from None
        except (safetensors.SafetensorError, msgspec.DecodeError, ValueError, TypeError) as error:
            raise BadInputError(refusal.format(error)) from None
        vocabulary = about.vocabulary
        shapes = shapes_of(vocabulary, width, doubts=about.format > 1)
        if (
            {name: each.shape for name, each in weights.items()} != shapes
            or (about.format > 1 and about.mode is not FilterMode.ON)
            or len(vocabulary.centres) != len(vocabulary.numbers)
            or about.mode is FilterMode.OFF
        ):
            raise BadInputError(refusal.format("its parts do not fit together"))
        if not all(w.dtype == np.float32 and np.isfinite(w).all() for w in weights.values()):
            raise BadInputError(refusal.format("its weights are not all finite float32"))
        return Network(about.mode, vocabulary, weights, about.hardware)
