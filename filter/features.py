"""From a subject and its candidates to the network's inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trimfleet.core.space import Candidate
from trimfleet.core.subject import History, Subject, scaled
from trimfleet.filter.labels import Floats

Tokens = NDArray[np.int64]
Example = tuple[Subject, History]
# They bound the network's size, whatever sketches a site adds.
_MOST_SLOTS, _MOST_TOKENS, _MOST_NUMBERS = 48, 2048, 96
_SPREAD, _FARTHEST = 2.0, 4.0


def _categories(subject: Subject, candidate: Candidate) -> dict[str, object]:
    sketch = f"{candidate.sketch}.v{candidate.version}"
    return {"@sketch": sketch, "@kind": subject.kind, "@isa": subject.isa, **candidate.knobs}


def _knob_numbers(candidate: Candidate) -> dict[str, float]:
    return {f"knob {name}": scaled(value) for name, value in candidate.knobs.items()}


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

    def grown(self, examples: Iterable[Example], *, knob_numbers: bool) -> "Vocabulary":
        slots, tokens = Counter[str](), Counter[str]()
        values: dict[str, list[float]] = defaultdict(list)
        for subject, history in examples:
            rows = [subject.numbers]
            for candidate, _ in history:
                categories = _categories(subject, candidate)
                slots.update(categories.keys())
                tokens.update(f"{slot}={choice}" for slot, choice in categories.items())
                if knob_numbers:
                    rows.append(_knob_numbers(candidate))
            for name, value in (item for row in rows for item in row.items()):
                values[name].append(value)
        seen = Counter({name: len(each) for name, each in values.items()})
        numbers = _appended(self.numbers, seen, _MOST_NUMBERS)
        centres = (float(np.median(values[name])) for name in numbers[len(self.numbers) :])
        return Vocabulary(
            _appended(self.slots, slots, _MOST_SLOTS),
            _appended(self.tokens, tokens, _MOST_TOKENS),
            numbers,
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
        categories = _categories(subject, candidate)
        return all(f"{slot}={categories[slot]}" in self._tokens for slot in ("@sketch", "@isa"))

    def _placed(self, values: dict[str, float], row: list[float]) -> list[float]:
        for name, value in values.items():
            if (at := self._numbers.get(name)) is not None:
                row[at] = value
        return row

    def encode(self, subject: Subject, candidates: Sequence[Candidate]) -> tuple[Tokens, Floats]:
        shared = self._placed(subject.numbers, self._centres.tolist())
        tokens, numbers = [], []
        for candidate in candidates:
            row = [0] * len(self._slots)
            for slot, choice in _categories(subject, candidate).items():
                if (at := self._slots.get(slot)) is not None:
                    row[at] = self._tokens.get(f"{slot}={choice}", 0)
            tokens.append(row)
            numbers.append(self._placed(_knob_numbers(candidate), shared.copy()))
        centred = (np.array(numbers, np.float32) - self._centres) / _SPREAD
        return np.array(tokens, np.int64), centred.clip(-_FARTHEST, _FARTHEST)
