"""Builds, checks and describes a job's best model."""

import asyncio
import copy
from collections.abc import Sequence

import structlog
from msgspec.structs import replace

from trimfleet.core.comparison import payback
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.history import trial_line
from trimfleet.core.job import Job, JobState, Result, StopReason
from trimfleet.core.manifest import REPORT, TRIALS
from trimfleet.core.model import Analysis, Evaluation, Selection
from trimfleet.core.precision import Precision
from trimfleet.core.space import sketch_failures
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.text.units import counted, format_share
from trimfleet.core.trial import SHARED, THROTTLED, Trial
from trimfleet.scheduler.jobs.tuning import accuracy, tensor_cores
from trimfleet.scheduler.jobs.tuning.context import ReportWriter
from trimfleet.scheduler.jobs.tuning.preparation import PreparedJob
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.analyses import numbered

# Delivery compares two selections, writes and loads one, and times ONNX Runtime beside it.
_EVALUATIONS, _EXTRA_S = 5, 3.0
_DISTURBANCES = {
    THROTTLED: "a GPU that was throttled by heat or by its power brake",
    SHARED: "a GPU that other processes were using",
}

log = structlog.get_logger()


def state_after(reason: StopReason) -> JobState:
    going_on = {StopReason.UNFINISHED: JobState.RUNNING, StopReason.INTERRUPTED: JobState.PAUSED}
    return going_on.get(reason, JobState.DONE)


def disturbance_notes(trials: Sequence[Trial]) -> list[str]:
    return [
        f"{count} of {counted(len(trials), 'trial')} ran on {where}. Other jobs will not reuse "
        "them, and the model's latency may be off too"
        for flag, where in _DISTURBANCES.items()
        if (count := sum(flag in trial.flags for trial in trials))
    ]


class Delivery:
    """Turns a job's best kernels into its result."""

    def __init__(
        self, job: Job, model: RemoteModel, store: Store, blobs: Blobs, write_report: ReportWriter
    ) -> None:
        self._job, self._model, self._store, self._blobs = job, model, store, blobs
        self._write_report = write_report

    @property
    def expected_s(self) -> float:
        return _EVALUATIONS * self._model.timing_s + _EXTRA_S

    def _excess(self, evaluation: Evaluation) -> float | None:
        max_error = self._job.tuning.options.max_error
        return accuracy.excess(evaluation, self._model.narrowing, max_error)

    async def _best_sound(
        self, selections: list[Selection], rivals: int, notes: list[str]
    ) -> Evaluation:
        """Drops finalists from `selections` until the chosen one is right and within the bound.

        The first `rivals` compete, and the others stand by.
        """
        bound = format_share(self._job.tuning.options.max_error)
        while True:
            evaluation = await self._model.deliver(selections[:rivals])
            if evaluation.problem:
                if len(selections) == 1:
                    raise TrimfleetError(f"the tuned model fails its check: {evaluation.problem}")
                notes.append(f"an earlier build is delivered: the last had a {evaluation.problem}")
                del selections[0]
            elif (error := self._excess(evaluation)) is not None:
                had = f"an error of {format_share(error)}, above the bound of {bound}"
                if len(selections) == 1:
                    raise TrimfleetError(
                        f"the tuned model has {had}; {accuracy.way_out(error)}. Or give more "
                        "calibration samples, or a wider --precision. The trials are kept."
                    )
                notes.append(f"a build was rejected: it had {had}")
                del selections[evaluation.chosen]
            elif refusal := tensor_cores.refusal(evaluation, self._job.tuning.options):
                if len(selections) == 1:
                    raise TrimfleetError(f"{refusal} The trials are kept.")
                notes.append(f"a build was rejected: its error was above the bound of {bound}")
                del selections[evaluation.chosen]
            else:
                return evaluation

    async def build(self, prepared: PreparedJob, reason: StopReason) -> tuple[Result, Selection]:
        """Also returns the selection that was delivered."""
        survey, analysis = prepared.survey, prepared.analysis
        selections, model, notes = survey.finalists(), self._model, list[str]()
        evaluation = await self._best_sound(selections, 2 if survey.changed else 1, notes)
        if evaluation.chosen and not notes:
            notes.append("an earlier build is delivered: the whole model ran faster with it")
        if evaluation.reference_note:
            notes.append(evaluation.reference_note)
        if model.narrowing:
            automatic = self._job.tuning.options.precision is Precision.AUTO
            notes += accuracy.caveats(evaluation, automatic=automatic)
        notes += tensor_cores.caveats(evaluation, self._job.tuning.options)
        result = Result(
            evaluation=evaluation,
            stop_reason=reason,
            threads=model.threads,
            untuned=survey.untuned(),
            fallbacks=survey.fallbacks(selections[evaluation.chosen]),
            plain_operators=analysis.plain_operators,
            notes=(*prepared.notes, *notes),
            payback=payback(self._job.usage, evaluation, model.threads),
            sketch_failures=sketch_failures(analysis.tasks),
        )
        return result, selections[evaluation.chosen]

    async def describe(self, result: Result, analysis: Analysis) -> Result:
        """Adds the trials, and a report of the job as it will be once it has this result."""
        job = copy.deepcopy(self._job)
        trials = await self._store.trials.by(job.id)
        result = replace(result, notes=(*result.notes, *disturbance_notes(trials)))
        job.result, job.state = result, state_after(result.stop_reason)
        lines = b"".join(map(trial_line, numbered(trials, analysis.tasks)))
        result.evaluation.files[TRIALS] = await asyncio.to_thread(self._blobs.add, lines, job.id)
        try:
            page = await self._write_report(job, self._store, self._blobs, trials=trials)
            result.evaluation.files[REPORT] = await asyncio.to_thread(self._blobs.add, page)
        except Exception as error:  # Whatever went wrong, the model is worth more than its report.
            log.exception("no report", job=job.id)
            note = f"{REPORT} could not be made ({error}). Try `trimfleet report {job.id}`."
            return replace(result, notes=(*result.notes, note))
        return result
