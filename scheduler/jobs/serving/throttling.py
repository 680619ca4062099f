"""Carries a throttling job out: samples settings, then confirms the best."""

import asyncio
import contextlib
import importlib
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from trimfleet.core.cost import EnergySource
from trimfleet.core.device import hardware_of
from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.load import BATCH, CLOCKS, THREADS, Control, Lane, Load, Tenant
from trimfleet.core.serving import Point, Throttled, ThrottleSpec, Variant
from trimfleet.core.wording.advice import setting_in_words
from trimfleet.proto.convert import parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.data.tags import METER_TAG
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.serving.advising import AdviceJob, SpentError, variants_for
from trimfleet.scheduler.policy.throttling.verdict import by_merit, judged, latest

SAMPLES = 15
# A confirmation is so many times as long as a sample. So many settings may fail theirs.
_LONGER, _MOST_CONFIRMED = 5, 4


class _Offered(Struct):
    """An agent's answer to `ListControls`."""

    controls: tuple[Control, ...]
    left_out: dict[str, str]
    energy_source: EnergySource
    energy_note: str


def _thread_counts(most: int, tuned: int) -> tuple[int, ...]:
    """The thread counts to try: up to `most`, spaced about evenly by ratio, and `tuned`."""
    steps = (n for power in range(most.bit_length()) for n in (2**power, 3 * 2**power))
    return tuple(sorted({n for n in steps if n < most} | {most, tuned}))


class Throttling(AdviceJob):
    """The runner of a throttling job."""

    def __init__(self, journal: Journal, fleet: Fleet, spec: ThrottleSpec) -> None:
        super().__init__(journal, fleet, spec)
        self._model, self._samples = spec.model, spec.budget.trials or SAMPLES
        self._link: Link
        self._variants: dict[int, Variant]

    @property
    def _points(self) -> tuple[Point, ...]:
        return self._job.throttled.points if self._job.throttled else ()

    def _left(self) -> tuple[int, float]:
        confirmed = sum(point.confirmed for point in self._points)
        samples = 0 if confirmed else max(0, self._samples - len(self._points))
        longer = max(1, 2 - confirmed)
        return samples + longer, self._sampling.seconds * (samples + _LONGER * longer)

    def _preference(self, link: Link) -> tuple[bool, ...]:
        tuned_on = {hardware_of(each.device_class) for each in self._model.variants}
        own = any(
            hardware_of(link.device.device_class(v.threads)) in tuned_on
            for v in self._model.variants
        )
        before = self._job.throttled and self._job.throttled.agent
        figures = link.description.energy_source is not EnergySource.ABSENT
        return (
            link.agent.name == before,
            own,
            METER_TAG in link.tags,
            link.description.allows_clocks,
            figures,
        )

    async def _best_link(self, _: Sequence[Link]) -> Link:
        job = self._job
        links = await self._links(job.device_class if self._points else job.selector.device_class)
        return max(links, key=self._preference)

    async def _choose_controls(self, link: Link) -> dict[str, int]:
        """Chooses the device's controls. Returns the default setting."""
        job, self._link = self._job, link
        request = pb.ListControlsRequest(device=link.device.id)
        offered = parse(await self._on(link, link.stub.ListControls(request)), _Offered)
        if offered.energy_source is EnergySource.ABSENT:
            key = "watts_per_gpu" if link.device.gpu else "watts_per_core"
            raise BadInputError(
                f"throttling needs an energy figure, and {link.agent.name} has none "
                f"({offered.energy_note}). "
                f"Give it a meter, or `{key}` in its config (--agent-config) for an estimate."
            )
        self._variants = {each.batch: each for each in reversed(variants_for(self._model, link))}
        smallest = self._variants[min(self._variants)]
        clocks = offered.controls
        left_out = offered.left_out
        if offered.energy_source is EnergySource.ESTIMATED:
            left_out |= dict.fromkeys(
                (c.name for c in clocks),
                "energy is only estimated here, and the estimate ignores clock speeds",
            )
            clocks = ()
        threads = min(smallest.threads, link.device.threads)
        controls = (
            *clocks,
            Control(THREADS, _thread_counts(link.device.threads, threads)),
            Control(BATCH, tuple(sorted(self._variants))),
        )
        if link.device.threads == 1:
            left_out[THREADS] = (
                "the model is for a GPU" if link.device.gpu else "the device has only one thread"
            )
        if len(self._variants) == 1:
            left_out[BATCH] = (
                "one size was given. To search a range, name it with --batch and not in --sizes"
                if smallest.sizes
                else "one size was given. Tune the model for a range of them, or give more folders"
            )
        found = Throttled(link.agent.name, controls, left_out, offered.energy_source)
        before = job.throttled
        alike = before and (before.controls, before.energy_source, job.device_class) == (
            controls,
            found.energy_source,
            link.device_class,
        )
        if before and alike:
            # Another host's meter may read otherwise, so both sides of the saving are taken anew.
            kept = tuple(p for p in before.points if not p.confirmed or before.agent == found.agent)
            found = replace(found, points=kept)
        if found.points:
            found = judged(found, self._model.slo_ms, self._variants, link.device)
        job.throttled, job.device_class = found, link.device_class
        return {c.name: c.values[-1] for c in clocks} | {THREADS: threads, BATCH: smallest.batch}

    async def _measure(self, setting: Mapping[str, int], *, confirming: bool = False) -> None:
        job, batch, seconds = self._job, setting[BATCH], self._sampling.seconds
        assert job.throttled is not None
        words = setting_in_words(setting, job.throttled.controls)
        await self._journal.doing(f"{'confirming' if confirming else 'sampling'} {words}")
        variant = self._variants[batch]
        lane = Lane(setting[THREADS], (Tenant(variant.files, sizes=variant.sizes),))
        clocks = {n: v for n, v in setting.items() if n in CLOCKS}
        load = Load(
            (lane,), seconds * (_LONGER if confirming else 1), self._sampling.percentile, clocks
        )
        reserve_s = (
            0 if confirming or not self._points else 2 * (_LONGER * seconds + self._loading_s)
        )
        loaded = await self._serve(self._link, load, reserve_s)
        if not loaded.energy_mj or loaded.energy_source is not job.throttled.energy_source:
            raise TrimfleetError(
                f"the meter of {job.throttled.agent} gave no figure for a run of {load.seconds:g} "
                "s. Raise --sample-time, or see `trimfleet doctor`."
            )
        (served,) = loaded.served
        point = Point(
            dict(setting),
            served.median_ms,
            served.tail_ms,
            served.per_second * batch,
            loaded.energy_mj / batch,
            served.calls,
            confirming,
        )
        found = replace(job.throttled, points=(*self._points, point))
        job.throttled = judged(found, self._model.slo_ms, self._variants, self._link.device)
        said = f"{words}: {point.tail_ms:.3g} ms, {point.energy_mj:.3g} mJ"
        figures = {"tail_ms": point.tail_ms, "energy_mj": point.energy_mj}
        if confirming:
            await self._journal.note("confirmed", f"confirming {said}", figures)
        else:
            await self._journal.note("sampled", said, figures)

    async def _search(self, default: Mapping[str, int]) -> None:
        assert self._job.throttled is not None
        controls, slo_ms = self._job.throttled.controls, self._model.slo_ms
        # Loaded here, so that a scheduler which never throttles spares the memory.
        settings = await asyncio.to_thread(
            importlib.import_module, "trimfleet.scheduler.policy.throttling.settings"
        )
        if not self._points:
            await self._measure(default)
        while len(self._points) < self._samples and not any(p.confirmed for p in self._points):
            setting = await asyncio.to_thread(
                settings.next_setting,
                controls,
                self._points,
                slo_ms,
                self._samples,
                self._sampling.seed,
            )
            if setting is None:
                return
            await self._measure(setting)

    async def _confirm(self) -> None:
        """Measures the best setting and the default again, in longer runs.

        The best sample may have been lucky, and its saving needs as good a figure of the default.
        """
        while sum(point.confirmed for point in self._points) < _MOST_CONFIRMED:
            if (best := by_merit(self._points, self._model.slo_ms)[0]).confirmed:
                break
            await self._measure(best.setting, confirming=True)
        if not (default := latest(self._points)[0]).confirmed:
            await self._measure(default.setting, confirming=True)

    async def _try(self, link: Link) -> None:
        with contextlib.suppress(SpentError):
            default = await self._choose_controls(link)
            with contextlib.suppress(SpentError):  # A part of the budget is kept for what follows.
                await self._search(default)
            if self._points:
                await self._confirm()
        if not self._points:
            raise BadInputError(
                "the budget does not cover one sample. Raise it, or lower --sample-time."
            )

    async def _advise(self) -> str:
        await self._caller.call(self._best_link, self._try, progress=lambda: len(self._points))
        found = self._job.throttled
        assert found is not None and found.best is not None
        words = setting_in_words(found.best.setting, found.controls)
        if not found.best.confirmed:
            words += ", unconfirmed"
        return (
            f"the least energy is at {words}"
            if found.meets_slo
            else f"no setting meets the SLO; the closest is {words}"
        )
