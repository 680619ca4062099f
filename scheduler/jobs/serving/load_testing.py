"""Runs arrangements of models under open-loop load, to find how much each carries."""

import asyncio
import statistics
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from trimfleet.core.errors import BadInputError, UnavailableError
from trimfleet.core.load import Lane, Load, Loaded, Served, Tenant
from trimfleet.core.serving import Arrangement, ColocateSpec, Run, ServedModel
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.wording.advice import shares_in_words
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.serving.advising import AdviceJob, SpentError, variants_for
from trimfleet.scheduler.policy.placement.deadlines import engine_scale
from trimfleet.scheduler.policy.placement.packing import Layout
from trimfleet.scheduler.policy.placement.queueing import (
    Floats,
    Stream,
    busiest,
    next_scale,
    simulated_scale,
)

# A run is this many samples long at least and at most, and aims at so many calls beyond the SLO's
# percentile.
_SHORT, _LONG = (1, 3, 3), (5, 12, 10)
_SHORT_RUNS, _LONG_RUNS, _SHORT_PRECISION, _LONG_PRECISION = 5, 6, 1.15, 1.07
EXPLORING_S, CONFIRMING_S = 7, 30
"""In samples: about what it takes to measure an arrangement, and to confirm one."""
_BEYOND_RUNS = 1.3
_MOST_CALLS, _LONGEST_TRACE = 200_000, 1_000_000
_MJ_PER_KWH = 3.6e9


def read_trace(blobs: Blobs, digest: str) -> Floats:
    gaps = np.fromfile(blobs.existing(digest), "<f8", count=_LONGEST_TRACE + 1)
    if not (0 < len(gaps) <= _LONGEST_TRACE and gaps.min() >= 0 and abs(gaps.mean() - 1) < 0.01):
        raise BadInputError(
            f"a trace must have 1 to {_LONGEST_TRACE:,} gaps between arrivals, none negative, "
            "scaled to a mean of 1"
        )
    return gaps


def _money(loaded: Loaded) -> float | None:
    """The price of a million calls, or None if the device has no price."""
    calls_an_hour, charges = 3600 * sum(each.per_second for each in loaded.served), []
    if loaded.price_per_hour is not None and calls_an_hour:
        charges.append(loaded.price_per_hour / calls_an_hour)
    if loaded.price_per_kwh is not None and loaded.energy_mj:
        charges.append(loaded.price_per_kwh * loaded.energy_mj / _MJ_PER_KWH)
    return 1e6 * sum(charges) if charges else None


class LoadTestingJob(AdviceJob):
    """The part of a colocating job that runs models under load."""

    def __init__(self, journal: Journal, fleet: Fleet, spec: ColocateSpec) -> None:
        super().__init__(journal, fleet, spec)
        self._named = {model.name: model for model in spec.models}
        self._traces: dict[str, Floats] = {}

    def _gaps(self, model: ServedModel) -> Floats | None:
        if model.trace and model.trace not in self._traces:
            self._traces[model.trace] = read_trace(self._fleet.blobs, model.trace)
        return self._traces.get(model.trace)

    def _stream(self, model: ServedModel, served: Served) -> Stream:
        service_ms = served.service_ms or [2 * model.slo_ms]
        return Stream(model.rate, model.slo_ms, service_ms, self._gaps(model), served.busy_ms)

    def _seconds(self, layout: Layout, scale: float, length: tuple[int, int, int]) -> float:
        rates = [scale * self._named[name].rate for name in layout.models]
        sample_s = self._sampling.seconds
        if not scale:
            return sample_s / 2
        wanted_s = length[2] * 100 / (100 - self._sampling.percentile) / min(rates)
        return min(
            max(wanted_s, length[0] * sample_s), length[1] * sample_s, _MOST_CALLS / sum(rates)
        )

    async def _run(self, layout: Layout, scale: float, *, long: bool = False) -> tuple[Run, Loaded]:
        """Runs the layout at `scale` times the models' rates.

        At a scale of 0, calls follow each other. A long run has other random arrivals than a short
        one.
        """
        seconds = self._seconds(layout, scale, _LONG if long else _SHORT)
        names = [n for s in layout.shares for n in s.models]
        seed = 2 * len(self._named) * (self._sampling.seed % 2**48)
        if long:
            seed += len(self._named)

        async def least_busy(_: Sequence[Link]) -> Link:
            return (await self._links(layout.device_class, engine=layout.engine))[0]

        async def once(link: Link) -> Loaded:
            def tenant(model: ServedModel) -> Tenant:
                rate, gaps = scale * model.rate, self._gaps(model)
                part = busiest(gaps, rate * seconds) if rate and gaps is not None else ()
                variant, own_seed = variants_for(model, link)[0], seed + names.index(model.name)
                return Tenant(variant.files, rate, part, own_seed, variant.sizes, model.slo_ms)

            lanes = tuple(
                Lane(s.threads, tuple(tenant(self._named[n]) for n in s.models), s.engine)
                for s in layout.shares
            )
            reserve_s = 0 if long else 2 * _LONG[1] * self._sampling.seconds
            load = Load(lanes, seconds, self._sampling.percentile)
            loaded = await self._serve(link, load, reserve_s)
            if layout.engine and not all(each.busy_ms for each in loaded.served):
                raise UnavailableError(f"{link.agent.name} ran a queue in place of the engine")
            return loaded

        await self._journal.doing(
            f"{'confirming' if long else 'load-testing'} {shares_in_words(layout.shares)}"
        )
        loaded = await self._caller.call(least_busy, once)
        met = all(
            s.calls and s.tail_ms <= self._named[n].slo_ms
            for n, s in zip(names, loaded.served, strict=True)
        )
        served = tuple(replace(each, service_ms=()) for each in loaded.served)
        return Run(
            scale, tuple(names), served, met, loaded.energy_mj, loaded.energy_source, _money(loaded)
        ), loaded

    async def _simulated(self, layout: Layout, loads: Sequence[Loaded]) -> float:
        """The scale that a simulation finds, from the calls' own times in each of the `loads`.

        It takes the median over them, which passes over a slow spell.
        """

        def scale_in(loaded: Loaded) -> float:
            served = iter(loaded.served)
            lanes = [
                [self._stream(self._named[name], next(served)) for name in share.models]
                for share in layout.shares
            ]
            if layout.engine:
                return engine_scale(lanes[0], self._sampling.percentile)
            return simulated_scale(lanes, self._sampling.percentile)

        return await asyncio.to_thread(lambda: statistics.median(map(scale_in, loads)))

    async def _arrangement(self, layout: Layout, guess: float | None) -> Arrangement:
        """Measures how much load the layout carries.

        Real runs close in on the limit, led by a simulation of the queues. Short runs meet or miss
        bursts by luck, so the simulation has the last word, up to a point.
        """
        tried = [await self._run(layout, 0.85 * guess if guess else 0)]
        loaded_runs = tried[:] if guess else []
        while len(loaded_runs) < _SHORT_RUNS:
            guess = await self._simulated(layout, [loaded for _, loaded in loaded_runs or tried])
            if not (guess or loaded_runs):
                break
            scale = next_scale(
                [(run.scale, run.meets_slo) for run, _ in loaded_runs], guess, _SHORT_PRECISION
            )
            if scale is None:
                break
            try:
                loaded_runs.append(await self._run(layout, scale))
            except SpentError:
                if not any(run.meets_slo for run, _ in loaded_runs):
                    raise
                break
        runs = sorted(loaded_runs or tried, key=lambda each: each[0].scale)
        run, loaded = next((each for each in reversed(runs) if each[0].meets_slo), runs[0])
        simulated = await self._simulated(layout, [each for _, each in runs])
        scale = min(simulated or run.scale / 2, _BEYOND_RUNS * run.scale) if run.meets_slo else 0.0
        times = (statistics.median(each.service_ms or [each.median_ms]) for each in loaded.served)
        return Arrangement(
            layout.device_class,
            layout.shares,
            scale,
            run,
            dict(zip(run.models, times, strict=True)),
            loaded.price_per_hour,
        )

    async def _confirmation(self, layout: Layout, scale: float) -> Run:
        return (await self._run(layout, scale, long=True))[0]

    async def _limit(self, layout: Layout, expected: float) -> float:
        """The highest scale that a long run meets the SLOs at; 0 if none that was tried does."""
        runs: list[tuple[float, bool]] = []
        while len(runs) < _LONG_RUNS and (scale := next_scale(runs, expected, _LONG_PRECISION)):
            runs.append((scale, (await self._confirmation(layout, scale)).meets_slo))
        return max((scale for scale, met in runs if met), default=0.0)
