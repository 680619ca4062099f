"""Samples at other sizes than the first's, for a model with ranges."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trimfleet.compiler.check.runtimes import Reference
from trimfleet.compiler.check.samples import Origin, Sized, numeric, save_sample
from trimfleet.compiler.live import choosing
from trimfleet.compiler.live.formulas import is_live, shape_at
from trimfleet.compiler.live.inputs import Live, Values
from trimfleet.compiler.live.resizing import resized
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.ranges import Usual, format_sizes
from trimfleet.runtime.tensors import Array

SUM_ADVICE = "If one size is the sum of others, say so, as in --dim total=past+new."


class SizeSamples:
    """Adds to the samples of an `entry` in `folder`, of which `feed` is the first."""

    def __init__(
        self,
        reference: Reference,
        feed: dict[str, Array],
        live: Live,
        folder: Path,
        entry: str = "",
    ) -> None:
        self._reference, self._feed, self._live = reference, feed, live
        self._folder, self._entry = folder, entry
        self._origin, self._first = Origin.read(folder, entry), live.values_of(feed.values())
        known = self._origin.sizes or (Sized(0, live.sizes(self._first)),)
        self._sized = {tuple(each.sizes.values()): each for each in known}
        self._failures: dict[Values, str] = {}

    def _add(self, values: Values) -> bool:
        """Whether the source takes these sizes."""
        if values in self._sized or values in self._failures:
            return values in self._sized
        shapes = dict(
            zip(self._feed, (shape_at(s, values) for s in self._live.inputs), strict=True)
        )
        feed = resized(self._feed, shapes, list(zip(self._first, values, strict=True)))
        try:
            outputs = self._reference.run(feed, may_fall_back=False)
        except MemoryError:
            raise
        except Exception as error:  # Its errors share no base.
            self._failures[values] = brief(error)
            return False
        sizes = self._live.sizes(values)
        described = (*self._origin.variations, format_sizes(sizes))
        self._origin = replace(self._origin, variations=described)
        self._sized[values] = Sized(len(described), sizes)
        save_sample(self._folder, len(described), feed, numeric(outputs), self._entry)
        return True

    def add_near(self, wanted: Values) -> Values | None:
        """The sizes that were taken; None if the source takes none like these."""
        return next(
            filter(self._add, choosing.stand_ins(self._live.symbols, self._first, wanted)), None
        )

    def _refusal(self, values: Values, advice: str) -> BadInputError:
        sizes = format_sizes(self._live.sizes(values))
        name, failure = self._reference.name, self._failures[values]
        return BadInputError(f"{name} cannot run the model at {sizes}: {failure}. {advice}")

    def _add_ends(self) -> None:
        """The other ranges are at their low ends meanwhile, if they can be, which is quick."""
        for number, symbol in enumerate(self._live.symbols):
            for end in (symbol.low, symbol.high):
                if not any(map(self._add, self._with_size(number, end))):
                    raise self._refusal(
                        choosing.with_one(self._first, number, end),
                        f"Narrow the range of {self._live.names[number]}. {SUM_ADVICE}",
                    )

    def _with_size(self, number: int, size: int) -> Iterator[Values]:
        """Sizes to try, each of which gives that symbol this very size."""
        symbols, first = self._live.symbols, self._first
        own = symbols[number]
        for others in (tuple(symbol.low for symbol in symbols), first):
            yield choosing.with_one(others, number, size)
            yield tuple(  # Sizes that are alike in the sample may have to be equal.
                size if (s.low, s.high, n) == (own.low, own.high, first[number]) else other
                for s, n, other in zip(symbols, first, others, strict=True)
            )

    def _elements(self, values: Values) -> int:
        shapes = (shape for shape in self._live.inputs if is_live(*shape))
        return sum(math.prod(shape_at(shape, values)) for shape in shapes)

    def _add_timed(self, usual: Sequence[Usual]) -> None:
        """Without `usual` sizes, each of the others is weighted to bring as many input values."""
        spread = list(filter(None, map(self.add_near, choosing.spread(self._live.symbols))))
        spread = list(filter(self._elements, spread)) or [self._first]  # Not an empty request.
        weights = {v: 0.0 if usual else 1 / max(1, self._elements(v)) for v in spread}
        for each in usual:
            if not self._add(values := tuple(each.sizes[name] for name in self._live.names)):
                raise self._refusal(values, "Give --usual sizes that the model takes.")
            weights[values] = weights.get(values, 0.0) + each.weight
        for values, weight in weights.items():
            self._sized[values] = replace(
                self._sized[values], weight=weight / sum(weights.values())
            )

    def add_whole_ranges(self, usual: Sequence[Usual]) -> None:
        self._add_ends()
        self._add_timed(usual)
        for values in choosing.primes(self._live.symbols):
            self.add_near(values)

    def save(self) -> None:
        replace(self._origin, sizes=tuple(self._sized.values())).save(self._folder, self._entry)
