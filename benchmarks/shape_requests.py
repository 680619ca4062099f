"""The ranges of `make bench-shapes`, and real inputs of any size in them.

It needs only numpy, since a process whose memory is measured imports it.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Feed = dict[str, Any]
Sizes = dict[str, int]
Stock = Mapping[str, Any]
"""Real data of the largest size, from which the inputs of every size are cut."""

SAMPLE_RATE_HZ = 16_000
NEW, PAST = "sequence_length", "past_sequence_length"
CACHE = "past_key_values"
_SEED = 2026


def _text(stock: Stock, batch_size: int, sequence_length: int) -> Feed:
    """The first passage fills its row. The others are up to half as short, and masked."""
    lengths = np.ceil(np.linspace(sequence_length, sequence_length / 2, batch_size))
    mask = (np.arange(sequence_length) < lengths[:, None]).astype(np.int64)
    ids = stock["ids"][:batch_size, :sequence_length] * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _images(stock: Stock, batch: int, height: int, width: int) -> Feed:
    return {"x": stock["x"][:batch, :, :height, :width].copy()}


def _speech(stock: Stock, samples: int) -> Feed:
    return {"input_values": stock["speech"][None, :samples].copy()}


def _phonemes(stock: Stock, phonemes: int) -> Feed:
    """The first and last scales are the noise. At zero, two runs can be compared."""
    return {
        "input": stock["ids"][None, :phonemes].copy(),
        "input_lengths": np.array([phonemes]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def decoder_feed(ids: Any, cache: Mapping[str, Any]) -> Feed:
    """For the new tokens `ids`, which follow those in `cache`."""
    past = next(iter(cache.values())).shape[2]
    return {
        "input_ids": np.array([ids], np.int64),
        "attention_mask": np.ones((1, past + len(ids)), np.int64),
        "position_ids": np.arange(past, past + len(ids))[None],
        **cache,
    }


def cache_of(stock: Stock, past: int) -> Feed:
    return {name: stock[name][:, :, :past].copy() for name in stock if name.startswith(CACHE)}


def _tokens(stock: Stock, sequence_length: int, past_sequence_length: int) -> Feed:
    ids = stock["ids"][past_sequence_length:][:sequence_length]
    return decoder_feed(ids, cache_of(stock, past_sequence_length))


def work_of(sizes: Sizes) -> tuple[int, int]:
    """Orders requests by the elements that they compute, and then by a decoder's past."""
    return math.prod(size for name, size in sizes.items() if name != PAST), sizes.get(PAST, 0)


@dataclass(frozen=True)
class Family:
    """A model's requests. `cut` takes a stock, and a size for each of the `ranges` by name.

    With `shape`, the ranges are given as that `--shape`, and otherwise each as a `--dim`.
    A slow model's many requests are each the smallest of `draws` random ones, to save time.
    """

    ranges: dict[str, tuple[int, int]]
    sample: Sizes
    cut: Callable[..., Feed]
    shape: str = ""
    usual: tuple[str, ...] = ()
    draws: int = 1

    @property
    def highest(self) -> Sizes:
        return {name: high for name, (_, high) in self.ranges.items()}

    @property
    def flags(self) -> list[str]:
        spans = {name: f"{low}..{high}" for name, (low, high) in self.ranges.items()}
        if self.shape:
            return ["--shape", self.shape.format(**spans)]
        flags = [word for name, span in spans.items() for word in ("--dim", f"{name}={span}")]
        return flags + [word for sizes in self.usual for word in ("--usual", sizes)]

    def _at(self, quantiles: Any) -> Sizes:
        """Of a log-uniform distribution over each range, which is shifted by 1 if it has 0."""
        sizes = {}
        for (name, (low, high)), quantile in zip(self.ranges.items(), quantiles, strict=True):
            shift = int(low == 0)
            sizes[name] = int((low + shift) * ((high + shift + 1) / (low + shift)) ** quantile)
            sizes[name] -= shift
        return sizes

    def _draw(self, random: np.random.Generator) -> Sizes:
        return self._at(random.random(len(self.ranges)))

    def unseen(self, count: int, seen: Collection[Sizes]) -> list[Sizes]:
        """Distinct random sizes, by rising work. Half of a decoder's have one new token.

        They are a Latin hypercube, so that a few cover each range. One that was `seen` is drawn
        again, which does not change the others.
        """
        random = np.random.default_rng(_SEED)
        strata = np.stack([random.permutation(count) for _ in self.ranges], axis=1)
        points = (strata + random.random(strata.shape)) / count
        chosen: list[Sizes] = []
        for number, point in enumerate(points[points[:, -1].argsort()]):
            sizes, one_token = self._at(point), number % 2 == 1
            while True:
                if PAST in sizes:
                    sizes[NEW] = 1 if one_token else max(2, sizes[NEW])
                if sizes not in (*seen, *chosen, self.sample):
                    break
                sizes = self._draw(random)
            chosen.append(sizes)
        return sorted(chosen, key=work_of)

    def requests(self, count: int) -> list[Sizes]:
        """Random sizes, with the highest of all halfway through."""
        random = np.random.default_rng(_SEED)
        sizes = [
            min((self._draw(random) for _ in range(self.draws)), key=work_of)
            for _ in range(count - 1)
        ]
        sizes.insert(count // 2, self.highest)
        return sizes


_MINILM = Family(
    {"batch_size": (1, 32), "sequence_length": (1, 256)},
    {"batch_size": 4, "sequence_length": 40},
    _text,
)
FAMILIES = {
    "minilm": _MINILM,
    "minilm_int8": _MINILM,
    "resnet18": Family(
        {"batch": (1, 8), "height": (96, 448), "width": (96, 448)},
        {"batch": 2, "height": 192, "width": 224},
        _images,
        shape="x={batch}x3x{height}x{width}",
    ),
    "wav2vec2": Family(
        {"samples": (SAMPLE_RATE_HZ // 2, 10 * SAMPLE_RATE_HZ)},
        {"samples": 36_000},
        _speech,
        draws=6,
    ),
    "piper": Family({"phonemes": (10, 200)}, {"phonemes": 45}, _phonemes, draws=2),
    "distilgpt2": Family(
        {NEW: (1, 128), PAST: (0, 512)},
        {NEW: 11, PAST: 23},
        _tokens,
        usual=(f"{NEW}=1,{PAST}=100:20", f"{NEW}=40,{PAST}=0"),
    ),
}
