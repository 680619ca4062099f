"""Carries a tuning job out: prepares it, runs its epochs, and delivers its best model."""

from msgspec.structs import replace

from trimfleet.core.job import JobState, Result, StopReason
from trimfleet.core.model import Selection
from trimfleet.scheduler.data.timeline import ModelDelivered
from trimfleet.scheduler.data.timing import DELIVERING
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.runner import PausedError, Runner
from trimfleet.scheduler.jobs.tuning.challenges import challenge
from trimfleet.scheduler.jobs.tuning.context import TuningContext
from trimfleet.scheduler.jobs.tuning.delivery import Delivery, state_after
from trimfleet.scheduler.jobs.tuning.devices import JobDevices, UpgradedError
from trimfleet.scheduler.jobs.tuning.epochs import Epochs
from trimfleet.scheduler.jobs.tuning.preparation import Preparation, PreparedJob
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel
from trimfleet.scheduler.jobs.tuning.share import JobShare
from trimfleet.scheduler.jobs.tuning.snapshots import Snapshots
from trimfleet.scheduler.jobs.tuning.versioning import Versioning, without_versions
from trimfleet.scheduler.policy.ranking.budget import Status, amount_in_words
from trimfleet.scheduler.policy.survey import Stop

# With less than this share of their expected time left, versions are not begun.
_WORTH_BEGINNING = 0.6


class Tuning(Runner):
    """A job that tunes one model for one device class."""

    pausing_note, paused_note = "pausing, with the best model so far", "paused without a new model"

    def __init__(self, journal: Journal, context: TuningContext) -> None:
        super().__init__(journal)
        fleet = context.fleet
        self._devices = JobDevices(fleet, journal)
        self._share = JobShare(context.arbiter, journal)
        self._model = RemoteModel(fleet, journal, self._devices)
        self._preparation = Preparation(context, journal, self._devices, self._model, self._share)
        self._delivery = Delivery(
            self._job, self._model, context.store, fleet.blobs, context.write_report
        )
        self._versioning = Versioning(self._job, self._model, self._delivery, fleet.blobs)
        self._snapshots: Snapshots | None = None
        self._delivering = False

    @property
    def delivers_soon(self) -> bool:
        """Whether it is building its final model, and has a device for that."""
        return self._delivering and self._devices.any_ready

    async def snapshot(self) -> None:
        """Makes the best model so far the job's result, if the job is tuning and has a device."""
        if self._snapshots and self._devices.any_ready:
            await self._snapshots.take()

    def _release(self) -> None:
        self._devices.leave()
        self._share.leave()
        super()._release()

    async def _work(self) -> tuple[JobState, str]:
        while True:
            try:
                prepared = await self._unless_stopped(self._preparation.run())
                if prepared is None:
                    raise PausedError
                stop = await self._tune(prepared)
                with self._journal.phase(DELIVERING):
                    self._job.result = await self._deliver(prepared, stop)
            except UpgradedError:
                await self._journal.note(
                    "upgraded", "the agents were upgraded; importing the model again"
                )
                continue
            found, reason = self._job.result.evaluation, self._job.result.stop_reason
            await self._journal.reach(ModelDelivered(reason))
            how = "unchecked" if found.unchecked else f"at {found.latency_ms:.3g} ms"
            return state_after(reason), f"delivered {how} ({reason})"

    @property
    def _reserved_s(self) -> float:
        """For what follows the last trial."""
        return self._delivery.expected_s + self._versioning.reserved_s(self._share.members)

    async def _tune(self, prepared: PreparedJob) -> Stop:
        journal, delivery, share = self._journal, self._delivery, self._share
        epochs = Epochs(prepared, journal, self._devices, self._model, share)
        self._snapshots = snapshots = Snapshots(prepared, journal, delivery, share)
        share.expect(prepared.survey.trial_s, self._reserved_s)
        share.enter(Status.WARM_UP)
        try:
            while not self._job.pausing:
                if stop := epochs.stop(self._reserved_s):
                    return stop
                await self._unless_stopped(epochs.step(), lambda: share.time_left_s)
            return Stop(StopReason.INTERRUPTED, self._job.pause_reason or "it was asked to pause")
        finally:
            self._snapshots = None
            snapshots.cancel()

    def _shortfall(self, prepared: PreparedJob, reason: StopReason) -> tuple[str, ...]:
        """What to tell of a budget that allowed no trial."""
        if self._job.progress.trials or not self._share.is_limited_by(reason):
            return ()
        which = (
            "the untuned model" if prepared.survey.untuned() else "built from earlier jobs' winners"
        )
        said = f"the budget left no room for a trial, so this is {which}"
        if reason is not StopReason.TRIALS:
            spent = amount_in_words(self._share.spent(reason), reason, self._job.currency)
            said += f". {spent} went before tuning could begin. Raise --{reason} to tune it"
        return (said,)

    async def _last_challenge(self, prepared: PreparedJob) -> None:
        if prepared.survey.changed:
            said, latency_ms = await challenge(self._journal, self._model, prepared.survey)
            figures = {"latency_ms": latency_ms} if latency_ms else {}
            await self._journal.note(
                "compared",
                f"the model with the latest kernels: {said}",
                figures | self._journal.totals,
            )

    async def _with_versions(
        self, prepared: PreparedJob, selection: Selection, result: Result
    ) -> Result:
        """A pause leaves the job to be resumed, since it is not done without its versions."""
        share, versioning = self._share, self._versioning
        share.expect(prepared.survey.trial_s, 0.0)  # What was reserved is now there to be spent.
        share.account()
        if not self._job.pausing and share.time_left_s > _WORTH_BEGINNING * versioning.expected_s:
            if not share.affords_delivery(0.0):
                return without_versions(result, "--money or --energy ran out. Raise that budget")
            await self._journal.doing("timing versions of the kernels")
            adding = versioning.add(prepared, selection, result)
            if added := await self._unless_stopped(adding, lambda: share.time_left_s):
                return added
        if self._job.pausing:
            paused = replace(result, stop_reason=StopReason.INTERRUPTED)
            return without_versions(paused, "they are timed once the job is resumed")
        needed = f"they take about {versioning.expected_s:.0f} s"
        return without_versions(result, f"--time ran out, and {needed}. Raise --time")

    async def _deliver(self, prepared: PreparedJob, stop: Stop) -> Result:
        self._share.begin_delivery()
        self._delivering = True
        try:
            said = f"stopped ({stop.reason.replace('_', ' ')}): {stop.why}"
            await self._journal.note("stopped", said, stop.figures | self._journal.totals)
            await self._last_challenge(prepared)
            self._job.activity = "building and checking the result"
            result, selection = await self._delivery.build(prepared, stop.reason)
            if self._versioning.wanted:
                result = await self._with_versions(prepared, selection, result)
            prepared.filter.account()
            self._share.account()
            result = replace(result, notes=result.notes + self._shortfall(prepared, stop.reason))
            self._journal.account()
            return await self._delivery.describe(result, prepared.analysis)
        finally:
            self._delivering = False
