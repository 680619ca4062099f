"""What the jobs on serving share: finding a device, running loads on it, and keeping the budget."""

import math
import time
from abc import abstractmethod
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from trimfleet.core.cost import Cost
from trimfleet.core.device import hardware_of
from trimfleet.core.errors import UnavailableError, UnsuitableHostError
from trimfleet.core.forecast import Forecast
from trimfleet.core.job import JobState, Selector, StopReason
from trimfleet.core.load import Load, Loaded
from trimfleet.core.serving import ColocateSpec, ServedModel, ThrottleSpec, Variant
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.data.tags import asked_tags
from trimfleet.scheduler.dispatch.calling import DeviceQuery
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.runner import PausedError, Runner
from trimfleet.scheduler.jobs.waiting import JobCaller
from trimfleet.scheduler.policy.autoscaling.market import Need, Want, due_in
from trimfleet.scheduler.policy.forecast.work import Work, around, rates_of
from trimfleet.scheduler.policy.ranking.accounts import account_of, require_figures
from trimfleet.scheduler.policy.ranking.budget import Status, limits_of

T = TypeVar("T")
# What loading the models adds to a run, until that has been seen.
_LOADING_S = 0.7
# At most this share of a limit is kept for confirming.
_MOST_RESERVED = 0.5
_SPREAD = 0.3


class SpentError(Exception):
    """The budget does not cover the next run."""


def variants_for(model: ServedModel, link: Link) -> list[Variant]:
    """The model's variants that were tuned on such hardware, or else all for its kind of device."""
    device = link.device
    usable = [each for each in model.variants if each.gpu == bool(device.gpu)]
    own = {hardware_of(device.device_class(each.threads)) for each in usable}
    return [each for each in usable if hardware_of(each.device_class) in own] or usable


def runs_engine(link: Link) -> bool:
    """An older agent would measure a queue in the engine's place."""
    return link.description.runs_engine and not link.device.gpu


class AdviceJob(Runner):
    """A job that gives advice on serving.

    What it has found is in the job after every run, so it can stop and go on at any time.
    """

    def __init__(self, journal: Journal, fleet: Fleet, spec: ThrottleSpec | ColocateSpec) -> None:
        super().__init__(journal)
        self._fleet, self._caller = fleet, JobCaller(fleet, journal)
        self._models, self._budget, self._sampling = spec.models, spec.budget, spec.sampling
        self._loading_s = _LOADING_S

    @abstractmethod
    async def _advise(self) -> str:
        """Returns what it found, in words."""

    @abstractmethod
    def _left(self) -> tuple[int, float]:
        """About how many runs are still to come, and their seconds under load."""

    async def _work(self) -> tuple[JobState, str]:
        if self._job.pausing or (said := await self._unless_stopped(self._advise())) is None:
            raise PausedError
        return JobState.DONE, said

    # Its part in forecasts and plans.

    def _left_s(self) -> float:
        runs, seconds = self._left()
        time_s = (self._budget.time_s or math.inf) - self._journal.elapsed_s
        return max(1.0, min(time_s, seconds + runs * self._loading_s))

    def forecast(self) -> Forecast | None:
        usage, time_s = self._job.usage, around(self._left_s(), _SPREAD)
        if not usage.agents.device_s:
            return None
        energy_j, money = (time_s.times(rate) if rate else None for rate in rates_of(usage))
        return Forecast(self._left()[0], time_s, energy_j, money)

    def need(self) -> Need:
        selector, gpu = self._job.selector, self._models[0].variants[0].gpu
        tags = asked_tags(selector.labels, target="cuda" if gpu else "cpu")
        work = Work(self._left_s(), spread=_SPREAD)
        deadline_s, due_s = self._budget.deadline_s, float(self._fleet.config.usual_deadline)
        due_s = due_in(deadline_s, time.time() - self._job.created_at) if deadline_s else due_s
        return Need(Want(tags, 0, selector.device_class, gpu), work, due_s)

    # Devices.

    async def _links(self, device_class: str = "", *, engine: bool = False) -> list[Link]:
        """The devices that could run one of the job's models, the least busy first.

        It waits until there is one. With `engine`, they must also run the server's engine.
        """
        fleet, labels = self._fleet, self._job.selector.labels
        wanted = str(Selector(device_class, labels))
        what = "the server's engine" if engine else "the model"
        kind = f" that can run {what}{wanted and f', with {wanted}'}"

        def find(_: float) -> list[Link]:
            if fleet.stopping:
                return []
            return [
                link
                for link in fleet.usable(asked_tags(labels))
                if device_class in ("", link.device_class)
                and (runs_engine(link) or not engine)
                and any(variants_for(model, link) for model in self._models)
            ]

        def require_hope(_: float) -> None:
            if fleet.closed and not fleet.connecting and not fleet.stopping:
                raise UnsuitableHostError(f"this host has no device{kind} ({fleet.summary()})")

        self._caller.renew_patience()
        links = await self._caller.wait(DeviceQuery(find, require_hope, lambda: kind))
        return sorted(links, key=fleet.load_of)

    def _require_time(self) -> None:
        if self._journal.elapsed_s > (self._budget.time_s or math.inf):
            raise SpentError(StopReason.TIME.value)

    async def _on(self, link: Link, call: Awaitable[T]) -> T:
        """Awaits the call, but gives up if the device backs off, which would spoil the figures."""
        return await self._caller.unless_lost(link, call, self._require_time)

    def _require_room(self, seconds: float, reserve_s: float) -> None:
        account = account_of(self._job, Status.TUNING, trial_s=1.0)
        spent = account.spent | {StopReason.TIME: self._journal.elapsed_s}
        for kind, limit in limits_of(self._budget).items():
            rate = account.trial[kind]
            kept = min(reserve_s * rate, _MOST_RESERVED * limit)
            if kind is not StopReason.TRIALS and spent[kind] + seconds * rate + kept > limit:
                raise SpentError(kind.value)

    async def _serve(self, link: Link, load: Load, reserve_s: float = 0.0) -> Loaded:
        """Runs the load, provided that the budget then still covers runs of `reserve_s`."""
        self._require_room(load.seconds + self._loading_s, reserve_s)
        if not link.usable or self._fleet.stopping:
            raise UnavailableError(f"{link.agent.name} takes no more work")
        digests: Sequence[str] = [
            d for lane in load.lanes for t in lane.tenants for d in t.files.values()
        ]

        async def call() -> pb.ServeResponse:
            payer = self._fleet.bills.of_job(self._job.id)
            request = message(pb.ServeRequest, device=link.device.id, load=load, payer=payer)
            answer: pb.ServeResponse = await link.with_blobs(
                self._fleet.blobs, digests, lambda: link.stub.Serve(request)
            )
            return answer

        async with self._caller.turn(link):
            answer = await self._on(link, call())
            self._job.usage.add(cost := parse(answer.cost, Cost))
        self._loading_s = max(0.0, cost.wall_s - load.seconds)
        require_figures(self._job)
        return parse(answer.loaded, Loaded)
