"""A trained network, as safetensors and as a function. It runs on numpy, so it loads at once."""

from collections.abc import Mapping, Sequence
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
from trimfleet.filter.features import Encoder, Vocabulary
from trimfleet.filter.labels import Floats

FORMAT, EMBEDDING = 1, 10


class _Format(msgspec.Struct):
    format: int


class _About(_Format):
    """The JSON that an exported filter carries in its `about` tensor."""

    mode: FilterMode
    vocabulary: Vocabulary


def shapes_of(vocabulary: Vocabulary, width: int) -> dict[str, tuple[int, ...]]:
    """The shape of each weight.

    The first layer's weights are in two parts, so that each can grow at its end.
    """
    return {
        "embedding": (len(vocabulary.tokens) + 1, EMBEDDING),
        "first_of_slots": (len(vocabulary.slots) * EMBEDDING, width),
        "first_of_numbers": (len(vocabulary.numbers), width),
        "first_bias": (width,),
        "middle": (width, width),
        "middle_bias": (width,),
        "cost": (width,),
        "failure": (width,),
        "last_bias": (2,),
    }


def forward(weights: Mapping[str, Any], embedded: Any, numbers: Any) -> tuple[Any, Any, Any]:
    """The middle layer, the cost and the logit of failing, for numpy's arrays or torch's."""
    first = embedded.reshape(len(embedded), -1) @ weights["first_of_slots"]
    first = (first + numbers @ weights["first_of_numbers"] + weights["first_bias"]).clip(min=0)
    middle = (first @ weights["middle"] + weights["middle_bias"]).clip(min=0)
    cost, failure = middle @ weights["cost"], middle @ weights["failure"]
    return middle, cost + weights["last_bias"][0], failure + weights["last_bias"][1]


@dataclass(frozen=True)
class Prediction:
    """The network's outputs, with a row for each candidate.

    `failure` is a probability. `direction` is the middle layer at unit length, so a product of two
    is their cosine.
    """

    direction: Floats
    cost: Floats
    failure: Floats


class Network:
    """A trained model that predicts a candidate's cost, and its chance of failing."""

    def __init__(
        self, mode: FilterMode, vocabulary: Vocabulary, weights: dict[str, Floats]
    ) -> None:
        self.mode, self.vocabulary, self.weights = mode, vocabulary, weights
        self.encoder = Encoder(vocabulary)

    def predict(self, subject: Subject, candidates: Sequence[Candidate]) -> Prediction:
        tokens, numbers = self.encoder.encode(subject, candidates)
        middle, cost, logit = forward(self.weights, self.weights["embedding"][tokens], numbers)
        length = np.maximum(np.linalg.norm(middle, axis=1, keepdims=True), 1e-12)
        return Prediction(middle / length, cost, 0.5 + 0.5 * np.tanh(logit / 2))

    def to_bytes(self) -> bytes:
        about = msgspec.json.encode(_About(FORMAT, self.mode, self.vocabulary))
        tensors = {**self.weights, "about": np.frombuffer(about, np.uint8)}
        return bytes(safetensors.numpy.save(tensors))

    @staticmethod
    def from_bytes(data: bytes) -> "Network":
        refusal = "this is no filter ({}). Give a file that `trimfleet filter export` wrote."
        try:
            weights = safetensors.numpy.load(data)
            text = weights.pop("about").tobytes()
            if msgspec.json.decode(text, type=_Format).format > FORMAT:
                raise BadInputError("a newer trimfleet wrote this filter. Upgrade this one.")
            about, width = msgspec.json.decode(text, type=_About), weights["first_bias"].size
        except KeyError as error:
            raise BadInputError(refusal.format(f"it lacks {error}")) from None
        except (safetensors.SafetensorError, msgspec.DecodeError, ValueError, TypeError) as error:
            raise BadInputError(refusal.format(error)) from None
        vocabulary = about.vocabulary
        if (
            {name: each.shape for name, each in weights.items()} != shapes_of(vocabulary, width)
            or len(vocabulary.centres) != len(vocabulary.numbers)
            or about.mode is FilterMode.OFF
        ):
            raise BadInputError(refusal.format("its parts do not fit together"))
        if not all(w.dtype == np.float32 and np.isfinite(w).all() for w in weights.values()):
            raise BadInputError(refusal.format("its weights are not all finite float32"))
        return Network(about.mode, vocabulary, weights)
