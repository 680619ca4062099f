"""Carries a colocating job out: measures arrangements, places the models, and confirms that."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from trimfleet.core.errors import BadInputError, NotFoundError, TrimfleetError
from trimfleet.core.serving import Arrangement, Colocated, ColocateSpec, Placed, Share
from trimfleet.core.text.units import counted
from trimfleet.core.wording.advice import shares_in_words
from trimfleet.core.wording.serve_command import serve_command
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.serving.advising import SpentError, runs_engine, variants_for
from trimfleet.scheduler.jobs.serving.load_testing import CONFIRMING_S, EXPLORING_S, LoadTestingJob
from trimfleet.scheduler.policy.placement.deadlines import engine_scale
from trimfleet.scheduler.policy.placement.packing import (
    HEADROOM,
    Layout,
    Option,
    cheapest,
    groups_of,
    ways_to_share,
)
from trimfleet.scheduler.policy.placement.queueing import Stream, simulated_scale

# Up to so many models, every pair is measured. Beyond, only what might be part of the cheapest.
_ALL_PAIRS = 4
_MOST_ROUNDS, _GUESSING_CALLS = 6, 3000
# Fewer threads lose less to each other. A guess should be hopeful, or it would never be measured.
_NARROW_GAIN = 0.8
# The engine spends at least this long in Python on each call, one call at a time.
_ENGINE_CALL_MS = 0.05


def _layout(arrangement: Arrangement) -> Layout:
    return Layout(arrangement.device_class, arrangement.shares)


class Colocating(LoadTestingJob):
    """The runner of a colocating job."""

    def __init__(self, journal: Journal, fleet: Fleet, spec: ColocateSpec) -> None:
        super().__init__(journal, fleet, spec)
        self._classes, self._names = spec.device_classes, [model.name for model in spec.models]
        self._found = self._job.colocated or Colocated()
        self._guesses: dict[Layout, float] = {}
        self._engine_classes: set[str] = set()

    def _left(self) -> tuple[int, float]:
        models = len(self._names)
        classes = len({a.device_class for a in self._found.arrangements}) or 1
        pairs = models * (models - 1) // 2 if models <= _ALL_PAIRS else models
        exploring = max(0, classes * (models + pairs + 1) - len(self._found.arrangements))
        confirming = max(1, sum(p.measured_scale is None for p in self._found.placement))
        return 5 * (exploring + confirming), self._sampling.seconds * (
            exploring * EXPLORING_S + confirming * CONFIRMING_S
        )

    def _option(self, layout: Layout, scale: float) -> Option:
        prices = {a.device_class: a.price_per_hour for a in self._found.arrangements}
        return Option(
            layout, scale, (prices[layout.device_class] or 0.0) if self._found.priced else 1.0
        )

    def _measured(self) -> dict[Layout, Arrangement]:
        return {_layout(each): each for each in self._found.arrangements}

    def _options(self) -> list[Option]:
        return [self._option(layout, each.scale) for layout, each in self._measured().items()]

    def _keep(self, arrangement: Arrangement) -> None:
        """Records the arrangement, and places the models anew on what has been measured."""
        arrangements = self._measured() | {_layout(arrangement): arrangement}
        priced = all(each.price_per_hour for each in arrangements.values())
        self._found = replace(self._found, arrangements=(*arrangements.values(),), priced=priced)
        options = self._options()
        before = {(_layout(p.arrangement), p.devices): p for p in self._found.placement}
        best = cheapest(self._names, options)
        apart = cheapest(self._names, [o for o in options if len(o.layout.models) == 1])
        placement = (
            before.get((o.layout, o.devices)) or Placed(arrangements[o.layout], o.devices)
            for o in best
        )
        cost, apart_cost = (sum(o.cost for o in each) if each else None for each in (best, apart))
        self._place(placement, cost=cost, apart_cost=apart_cost)

    def _place(self, placement: Iterable[Placed], **costs: float | None) -> None:
        placement = tuple(
            replace(p, command=serve_command([self._named[n] for n in p.arrangement.models]))
            for p in placement
        )
        confirmed = bool(placement) and all(
            p.confirmation and p.confirmation.meets_slo for p in placement
        )
        self._job.colocated = self._found = replace(
            self._found, placement=placement, confirmed=confirmed, **costs
        )

    def _note(self, note: str) -> None:
        self._job.colocated = self._found = replace(
            self._found, notes=(*dict.fromkeys((*self._found.notes, note)),)
        )

    def _give_up(self, layout: Layout) -> None:
        """An engine that cannot run some models cannot run them beside others either."""
        self._guesses.pop(layout, None)
        for other in list(self._guesses) if layout.engine else ():
            is_alike = other.engine and other.device_class == layout.device_class
            if is_alike and other.models >= layout.models:
                del self._guesses[other]

    async def _explore(self, layout: Layout, guess: float | None) -> None:
        """Measures a layout. One that cannot run, as for want of memory, is noted and skipped."""
        if layout in self._measured():
            return
        words = shares_in_words(layout.shares)
        try:
            found = await self._arrangement(layout, guess)
        except NotFoundError:  # A lost file says nothing about the layout.
            raise
        except TrimfleetError as error:
            if isinstance(error, BadInputError) and not layout.engine:
                raise
            self._give_up(layout)
            self._note(f"{words} does not run on {layout.device_class}: {error}")
            return
        self._keep(found)
        await self._journal.note(
            "arranged",
            f"{words}: sustains {found.scale:.3g} times the given rates",
            {"scale": found.scale},
        )

    async def _alone(self) -> None:
        """Measures each model alone in a queue, on each device class."""
        links = [link for name in self._classes or [""] for link in await self._links(name)]
        self._engine_classes = {link.device_class for link in links if runs_engine(link)}
        for link in {link.device_class: link for link in links}.values():
            if not link.device.gpu and link.device_class not in self._engine_classes:
                self._note(
                    f"the agents of {link.device_class} are too old to measure the server. "
                    "Upgrade them."
                )
            for model in (each for each in self._models if variants_for(each, link)):
                await self._explore(
                    Layout(link.device_class, (Share((model.name,), link.device.threads),)), None
                )
        prices = {each.device_class: each.price_per_hour for each in self._found.arrangements}
        if len(prices) > 1 and (unpriced := [name for name, price in prices.items() if not price]):
            self._note(
                f"the agents of {unpriced[0]} have no price, so all devices are taken to "
                "cost the same"
            )

    def _guess_on(self, device_class: str, alone: Sequence[Arrangement]) -> None:
        """Estimates every way to share, from each model's time alone and with Poisson arrivals."""
        models, threads = self._named, alone[0].shares[0].threads
        times = {name: ms for each in alone for name, ms in each.service_ms.items()}

        def stream(name: str, width: int) -> Stream:
            slower = max(1, _NARROW_GAIN * threads / width)
            return Stream(models[name].rate, models[name].slo_ms, [slower * times[name]])

        def in_engine(name: str) -> Stream:
            busy_ms = max(_ENGINE_CALL_MS, times[name] * (_NARROW_GAIN if threads > 1 else 1))
            service_ms = [times[name] + _ENGINE_CALL_MS]
            return Stream(models[name].rate, models[name].slo_ms, service_ms, busy_ms=busy_ms)

        for group in groups_of(sorted(times)):
            for shares in ways_to_share({n: models[n].rate * times[n] for n in group}, threads):
                lanes = [[stream(name, each.threads) for name in each.models] for each in shares]
                scale = simulated_scale(lanes, self._sampling.percentile, _GUESSING_CALLS)
                self._guesses[Layout(device_class, shares)] = scale
        if device_class not in self._engine_classes:
            return
        for group in (*((name,) for name in times), *groups_of(sorted(times))):
            streams = list(map(in_engine, group))
            scale = engine_scale(streams, self._sampling.percentile, _GUESSING_CALLS)
            self._guesses[Layout(device_class, (Share(group, threads, engine=True),))] = scale

    def _guess(self) -> None:
        queues = (each for each in self._found.arrangements if not each.engine)
        alone = [each for each in queues if len(each.models) == 1 and each.scale]
        for name in dict.fromkeys(each.device_class for each in alone):
            self._guess_on(name, [each for each in alone if each.device_class == name])

    def _hoped(self, most_models: int) -> list[Option]:
        """The estimates in the cheapest placement that has at most so many models on a device."""
        measured = self._measured()
        guessed = [
            self._option(x, scale) for x, scale in self._guesses.items() if x not in measured
        ]
        options = [o for o in self._options() + guessed if len(o.layout.models) <= most_models]
        return [o for o in cheapest(self._names, options) if o.layout not in measured]

    async def _share(self) -> None:
        """Picks the cheapest placement, and measures an estimate in it, until none is left."""
        while hoped := self._hoped(len(self._names)):
            await self._explore(hoped[0].layout, hoped[0].scale)

    async def _apart(self) -> None:
        """Measures a model alone in the engine if that may cost less, so the saving is fair."""
        for option in self._hoped(1):
            rivals = (o for o in self._options() if o.layout.models == option.layout.models)
            if all(option.cost < rival.cost for rival in rivals if rival.scale):
                await self._explore(option.layout, option.scale)

    async def _pairs(self) -> None:
        """Measures the most promising layout of each pair of models that has none measured."""
        known = {(x.device_class, x.models) for x in self._measured()}
        pairs = sorted(
            (x for x in self._guesses if len(x.models) == 2),
            key=lambda x: (x.device_class, sorted(x.models)),
        )
        for pair, ways in itertools.groupby(pairs, lambda x: (x.device_class, x.models)):
            best = max(ways, key=lambda x: self._guesses.get(x, 0))
            if pair not in known and self._guesses.get(best):
                await self._explore(best, self._guesses[best])

    async def _confirm_one(self, number: int, placed: Placed) -> bool:
        """Checks one part of the placement in a long run, and returns whether it met the SLOs.

        If not, its arrangement is taken to carry less, and the models are placed anew.
        """
        layout, scale = _layout(placed.arrangement), 1 / placed.devices
        run = placed.confirmation or await self._confirmation(layout, scale)
        verdict = "meets" if run.meets_slo else "misses"
        placement = list(self._found.placement)
        placement[number] = replace(placed, confirmation=run)
        self._place(placement)
        if not placed.confirmation:
            await self._journal.note(
                "confirmed", f"confirming {shares_in_words(layout.shares)}: it {verdict} the SLOs"
            )
        rare = [
            n
            for n, s in zip(run.models, run.served, strict=True)
            if s.calls < self._sampling.least_calls
        ]
        if run.meets_slo and rare:
            self._note(
                f"at the given rate, the longer run had too few calls of {', '.join(rare)} for "
                "that percentile. Raise --sample-time to confirm it."
            )
        if not run.meets_slo:
            self._keep(
                replace(placed.arrangement, scale=HEADROOM * min(scale, placed.arrangement.scale))
            )
        return run.meets_slo

    async def _confirm(self) -> None:
        for _ in range(_MOST_ROUNDS):
            for number, placed in enumerate(self._found.placement):
                if not await self._confirm_one(number, placed):
                    break
            else:
                break
            with contextlib.suppress(SpentError):
                await self._share()  # An estimate that had lost a tie may be the cheapest now.
        if not self._found.confirmed:
            return
        placement = list(self._found.placement)
        for number, placed in enumerate(placement):
            if placed.measured_scale is None:
                most = await self._limit(_layout(placed.arrangement), placed.arrangement.scale)
                placement[number] = replace(placed, measured_scale=max(most, 1 / placed.devices))
                self._place(placement)

    async def _advise(self) -> str:
        try:
            await self._alone()
            await asyncio.to_thread(self._guess)
            await self._share()
            await self._apart()
            if len(self._names) <= _ALL_PAIRS:
                await self._pairs()
        except SpentError as spent:
            self._note(f"the {spent} was spent before every arrangement was measured")
        measured = {name for each in self._found.arrangements for name in each.models}
        if unmeasured := [name for name in self._names if name not in measured]:
            why = "; ".join(self._found.notes) or "no connected device can run it"
            raise BadInputError(f"{unmeasured[0]} was not measured: {why}")
        with contextlib.suppress(SpentError):
            await self._confirm()
        if not (placement := self._found.placement):
            placeable = {
                name for each in self._found.arrangements if each.scale for name in each.models
            }
            said = (
                "no device was found to serve "
                f"{', '.join(n for n in self._names if n not in placeable)} within the SLO"
            )
            self._note(said)
            return said
        devices = sum(each.devices for each in placement)
        said = f"placed on {counted(devices, 'device')}"
        return said if self._found.confirmed else f"{said}, unconfirmed"
