"""Chooses the layers that a job narrows: from an agent's offers, and by measurement."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.job import Narrowed
from trimfleet.core.model import Analysis, Evaluation, Selection
from trimfleet.core.precision import Narrowing, Offer, Precision
from trimfleet.core.text.units import counted, format_share
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.tuning import accuracy, sketches
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel

# A narrow model costs accuracy, so it must take less than this share of float32's time.
_CLEARLY_FASTER = 0.97


@dataclass(frozen=True)
class _Contender:
    """One of the models that `auto` compares. Without an `offer` it is the float32 model."""

    offer: Offer | None
    latency_ms: float | None = None
    why_not: str = ""

    def __str__(self) -> str:
        precision = self.offer.precision if self.offer else Precision.FLOAT32
        return f"{precision} {self.why_not or f'took {self.latency_ms:.3g} ms'}"


def _fastest(contenders: Sequence[_Contender]) -> Offer | None:
    scores = [
        (each.latency_ms * (1 if each.offer else _CLEARLY_FASTER), each.offer)
        for each in contenders
        if each.latency_ms is not None
    ]
    return min(scores, key=lambda score: score[0])[1] if scores else None


class Narrower:
    """Narrows the model, and keeps the choice in `job.narrowed`, for a job that resumes."""

    def __init__(
        self,
        journal: Journal,
        model: RemoteModel,
        first_build: Callable[[Analysis], Awaitable[Selection]],
    ) -> None:
        self._first_build = first_build
        self._journal, self._model, self._job = journal, model, journal.job
        self._spec, self._max_error = journal.job.tuning, journal.job.tuning.options.max_error

    @property
    def notes(self) -> list[str]:
        """What the result says of the choice."""
        if (narrowed := self._job.narrowed) is None:
            return []
        offer = narrowed.offer
        widened = accuracy.what_was_widened(offer, self._max_error) if offer else ""
        return [*narrowed.notes, *filter(None, [widened])]

    async def choose(self) -> None:
        precision = self._spec.options.precision
        if not precision.narrows or self._spec.options.target != "cpu":  # A GPU narrows them all.
            return
        if self._job.narrowed is None:
            offers = await self._offers()
            auto = precision is Precision.AUTO
            self._job.narrowed = await self._compare(offers) if auto else Narrowed(offers[0])
        self._model.narrow(self._job.narrowed.narrowing)

    async def widen(self, evaluation: Evaluation) -> bool:
        """Whether the assessed model broke the bound. If so, it now has fewer narrow layers."""
        narrowed, progress = self._job.narrowed, self._job.progress
        error = accuracy.excess(evaluation, self._model.narrowing, self._max_error)
        if error is None or narrowed is None or narrowed.offer is None:
            return False
        offer = await self._widened(narrowed.offer, error)
        self._job.narrowed = replace(narrowed, offer=offer)
        self._model.narrow(offer.narrowing)
        progress.first_ms = progress.latency_ms = None  # They were those of another model.
        return True

    async def _widened(self, offer: Offer, error: float) -> Offer:
        wider = accuracy.widened(offer, error)
        left = len({*wider.narrowing.int8, *wider.narrowing.bfloat16})
        said = (
            f"in {offer.precision} the error is {format_share(error)}, above "
            f"{format_share(self._max_error)}; trying again with {counted(left, 'narrow layer')}"
        )
        await self._journal.note("precision", said, {"relative_error": error})
        return wider

    async def _offers(self) -> list[Offer]:
        await self._journal.doing("calibrating")
        self._model.narrow(Narrowing())
        analysis, precision = await self._model.calibrate(), self._spec.options.precision
        if analysis.tasks or not (analysis.offers or precision is Precision.AUTO):
            raise UnsuitableHostError(
                f"the agent is too old for --precision {precision}. Upgrade it, or drop the flag."
            )
        return list(map(accuracy.storable, analysis.offers))

    async def _assess_starts(self, narrowing: Narrowing) -> Evaluation:
        """Slow operators are left out first, as the first check would leave them out."""
        model = self._model
        model.narrow(narrowing)
        while True:
            analysis = sketches.without(await model.analyze(), self._spec.search.exclude_sketches)
            found = await model.assess(await self._first_build(analysis))
            if found.problem:  # The network's choices may be at fault.
                starts = Selection(tuple(task.space.first for task in analysis.tasks))
                found = await model.assess(starts)
            if found.problem or not model.leave_out_slow(found):
                return found

    async def _timed(self, offer: Offer | None) -> _Contender:
        """An offer is widened until it keeps the bound, since only then does its time count."""
        await self._journal.doing(f"timing the model in {offer.precision if offer else 'float32'}")
        while offer is None or offer.narrowing:
            narrowing = offer.narrowing if offer else Narrowing()
            found = await self._assess_starts(narrowing)
            if found.problem:
                return _Contender(offer, why_not=f"had a {found.problem}")
            error = accuracy.excess(found, narrowing, self._max_error)
            if offer is None or error is None:
                return _Contender(offer, found.latency_ms)
            offer = await self._widened(offer, error)
        return _Contender(offer, why_not="exceeded --max-error with any narrow layer")

    async def _compare(self, offers: Sequence[Offer]) -> Narrowed:
        notes = []
        if not self._spec.source.calibration:
            notes.append("--precision auto did not try int8, which needs --calibration")
        if not offers:
            notes.append(
                "the model keeps its own types: bfloat16 needs a CPU that has it, and float32 "
                "convolutions or matmuls"
            )
            return Narrowed(None, tuple(notes))
        if not any(offer.narrowing for offer in offers):
            return Narrowed(min(offers, key=lambda offer: offer.error_of_all), tuple(notes))
        contenders = [await self._timed(offer) for offer in (None, *offers)]
        chosen = _fastest(contenders)
        choice = (
            f"--precision auto chose {chosen.precision}"
            if chosen
            else "the model stayed float32, since no narrow type was clearly faster"
        )
        said = f"{choice}. Before tuning, {'; '.join(map(str, contenders))}"
        await self._journal.note("precision", said)
        return Narrowed(chosen, (said, *notes))
