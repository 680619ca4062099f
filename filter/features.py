"""From a subject and its candidates to the network's inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trimfleet.core.space import Candidate
from trimfleet.core.subject import History, Subject
from trimfleet.filter.labels import Floats, Mask
from trimfleet.filter.mechanics import Columns, Each, mechanics_of

Tokens = NDArray[np.int64]
Example = tuple[Subject, History]
# They bound the network's size, whatever sketches a site adds.
_MOST_SLOTS, _MOST_TOKENS, _MOST_NUMBERS = 48, 2048, 160
_SPREAD, _FARTHEST = 2.0, 4.0


@dataclass(frozen=True)
class Inputs:
    """The network's inputs, with a row for each candidate.

    `estimate` is the logarithm of a rough count of cycles, which the network corrects.
    """

    tokens: Tokens
    numbers: Floats
    estimate: Floats
    declined: Mask

    def rows(self, which: Mask | Tokens) -> "Inputs":
        return Inputs(*(each[which] for each in vars(self).values()))

    @staticmethod
    def joined(parts: Iterable["Inputs"]) -> "Inputs":
        return Inputs(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))


def _categories(subject: Subject, sketch: str, version: int) -> dict[str, str]:
    return {"@sketch": f"{sketch}.v{version}", "@kind": subject.kind, "@isa": subject.isa}


def _knob_numbers(knobs: Columns) -> dict[str, Each]:
    """As `core.subject.scaled` has them."""
    return {
        f"knob {name}": np.where(values > 0, 1 + np.log2(values.clip(min=1)), values.clip(min=-4))
        for name, values in knobs.items()
    }


def _by_sketch(candidates: Sequence[Candidate]) -> Iterator[tuple[list[int], Candidate, Columns]]:
    """Those with the same knobs together: their places, the first of them, and their columns."""
    places = defaultdict(list)
    for at, candidate in enumerate(candidates):
        places[candidate.sketch, candidate.version, *sorted(candidate.knobs)].append(at)
    for alike in places.values():
        first = candidates[alike[0]]
        columns = {name: [candidates[at].knobs[name] for at in alike] for name in first.knobs}
        yield alike, first, {name: np.array(values, np.int64) for name, values in columns.items()}


def _appended(known: Sequence[str], counts: Counter[str], most: int) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*known, *(name for name, _ in counts.most_common())]))[:most]


class Vocabulary(Struct, frozen=True):
    """The names of the network's inputs.

    A slot is a knob or a categorical feature, and a token one of its choices, as "rows=4". The
    vocabulary only ever grows at its ends, so that a trained network stays valid when it does.
    """

    slots: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    centres: tuple[float, ...] = ()

    def grown(self, examples: Iterable[Example], *, of_candidates: bool) -> "Vocabulary":
        """Its numbers describe subjects, and with `of_candidates` their candidates too."""
        slots, tokens = Counter[str](), Counter[str]()
        values: dict[str, list[float]] = defaultdict(list)
        for subject, history in examples:
            candidates = [candidate for candidate, _ in history]
            for c in candidates:
                categories = _categories(subject, c.sketch, c.version) | c.knobs
                slots.update(categories.keys())
                tokens.update(f"{slot}={choice}" for slot, choice in categories.items())
            numbers: list[Mapping[str, Each]] = [subject.numbers]
            for _, first, knobs in _by_sketch(candidates if of_candidates else ()):
                numbers += _knob_numbers(knobs), mechanics_of(subject, first.sketch, knobs).features
            for name, each in (item for row in numbers for item in row.items()):
                values[name] += np.nan_to_num(np.ravel(each), posinf=0, neginf=0).tolist()
        seen = Counter({name: len(each) for name, each in values.items()})
        names = _appended(self.numbers, seen, _MOST_NUMBERS)
        centres = (float(np.median(values[name])) for name in names[len(self.numbers) :])
        return Vocabulary(
            _appended(self.slots, slots, _MOST_SLOTS),
            _appended(self.tokens, tokens, _MOST_TOKENS),
            names,
            (*self.centres, *centres),
        )


class Encoder:
    """Turns candidates into the network's inputs.

    Token 0 and the number 0 stand for whatever is absent or was never seen.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._slots = {name: at for at, name in enumerate(vocabulary.slots)}
        self._tokens = {name: at for at, name in enumerate(vocabulary.tokens, 1)}
        self._numbers = {name: at for at, name in enumerate(vocabulary.numbers)}
        self._centres = np.array(vocabulary.centres, np.float32)

    def knows(self, subject: Subject, candidate: Candidate) -> bool:
        """Whether the network was trained on this sketch and this instruction set.

        Others have other limits, of which nothing was learnt.
        """
        categories = _categories(subject, candidate.sketch, candidate.version)
        return all(f"{slot}={categories[slot]}" in self._tokens for slot in ("@sketch", "@isa"))

    def encode_columns(
        self, subject: Subject, sketch: str, version: int, knobs: Columns, count: int
    ) -> Inputs:
        """For `count` candidates of one sketch."""
        tokens = np.zeros((count, len(self._slots)), np.int64)
        for slot, choice in _categories(subject, sketch, version).items():
            if (at := self._slots.get(slot)) is not None:
                tokens[:, at] = self._tokens.get(f"{slot}={choice}", 0)
        for slot in knobs.keys() & self._slots.keys():
            choices, which = np.unique(knobs[slot], return_inverse=True)
            known = [self._tokens.get(f"{slot}={choice}", 0) for choice in choices]
            tokens[:, self._slots[slot]] = np.array(known, np.int64)[which]
        mechanics = mechanics_of(subject, sketch, knobs)
        numbers = np.zeros((len(self._numbers), count), np.float32)
        for name, values in (subject.numbers | _knob_numbers(knobs) | mechanics.features).items():
            if (at := self._numbers.get(name)) is not None:
                centred = (values - self._centres[at]) / _SPREAD
                numbers[at] = np.fmin(np.fmax(centred, -_FARTHEST), _FARTHEST)
        estimate = np.log(np.fmin(np.fmax(mechanics.cycles, 1), 1e15)) + np.zeros(count)
        declined = mechanics.declined | np.zeros(count, bool)
        return Inputs(tokens, numbers.T, estimate.astype(np.float32), declined)

    def encode(self, subject: Subject, candidates: Sequence[Candidate]) -> Inputs:
        parts, order = [], []
        for places, first, knobs in _by_sketch(candidates):
            parts.append(
                self.encode_columns(subject, first.sketch, first.version, knobs, len(places))
            )
            order += places
        return Inputs.joined(parts).rows(np.argsort(order))
