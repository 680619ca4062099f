"""All that a tuning job does before its first trial: it finds devices, imports and checks."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from trimfleet.core.budget import Budget
from trimfleet.core.model import Analysis, Selection
from trimfleet.core.subject import Subject
from trimfleet.scheduler.data.timeline import ModelChecked, ModelImported
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.tuning import sketches
from trimfleet.scheduler.jobs.tuning.checking import check_model
from trimfleet.scheduler.jobs.tuning.context import TuningContext
from trimfleet.scheduler.jobs.tuning.devices import JobDevices
from trimfleet.scheduler.jobs.tuning.filtering import JobFilter
from trimfleet.scheduler.jobs.tuning.narrowing import Narrower
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel
from trimfleet.scheduler.jobs.tuning.share import JobShare
from trimfleet.scheduler.jobs.tuning.warm_start import recall
from trimfleet.scheduler.policy.ranking.accounts import require_figures
from trimfleet.scheduler.policy.ranking.budget import Status
from trimfleet.scheduler.policy.survey import Stop, Survey
from trimfleet.scheduler.store.analyses import save_analysis
from trimfleet.scheduler.tuners import tuner_named


@dataclass(frozen=True)
class PreparedJob:
    """A job that is ready for trials.

    `subjects` are by workload, and `notes` go with every model that the job delivers. With a
    `stop`, the first check has found that tuning could gain nothing.
    """

    analysis: Analysis
    subjects: Mapping[str, Subject]
    survey: Survey
    filter: JobFilter
    notes: tuple[str, ...]
    stop: Stop | None


class Preparation:
    """Makes a `PreparedJob`: at the job's start, after a pause, and after its agents' upgrade."""

    def __init__(
        self,
        context: TuningContext,
        journal: Journal,
        devices: JobDevices,
        model: RemoteModel,
        share: JobShare,
    ) -> None:
        self._store, self._fleet, self._learner = context.store, context.fleet, context.learner
        self._journal, self._job, self._spec = journal, journal.job, journal.job.tuning
        self._devices, self._model, self._share = devices, model, share

    async def _import(self) -> tuple[Analysis, dict[str, Subject]]:
        await self._journal.doing("importing the model")
        whole = await self._model.analyze()
        analysis = sketches.without(whole, self._spec.search.exclude_sketches)
        await sketches.note_failures(self._journal, analysis)
        self._job.analysis = await asyncio.to_thread(
            save_analysis, self._fleet.blobs, analysis, self._job.id
        )
        require_figures(self._job)
        # Subjects are stored for every job to use, so they have the excluded sketches too.
        return analysis, {task.workload: self._devices.subject_of(task) for task in whole.tasks}

    async def _ranked(self, analysis: Analysis, budget: Budget, job_filter: JobFilter) -> Survey:
        """A survey without trials. Off the event loop, since the network ranks every space."""
        spec = self._spec
        await job_filter.refresh()
        tuner = await asyncio.to_thread(tuner_named, spec.search.tuner)
        return await asyncio.to_thread(
            Survey, analysis.tasks, budget, spec.seed, tuner, job_filter, spec.search
        )

    async def _first_build(self, analysis: Analysis) -> Selection:
        """The kernels that a job on an empty store would begin with."""
        subjects = {task.workload: self._devices.subject_of(task) for task in analysis.tasks}
        job_filter = JobFilter(self._job, self._learner, subjects, analysis.weight_bytes)
        return (await self._ranked(analysis, Budget(), job_filter)).selection()

    async def _survey(
        self, analysis: Analysis, subjects: Mapping[str, Subject], job_filter: JobFilter
    ) -> Survey:
        """One that has heard of all that the store knows, this job's earlier epochs included."""
        job, budget = self._job, self._spec.budget
        # Before the store is read, so that no trial falls between.
        self._share.offer(subjects, beyond_team=self._store.teams.shares_trials(job.team_or_own))
        known = await recall(self._store, job, list(subjects))
        if budget.trials:
            budget = replace(budget, trials=math.ceil(budget.trials / self._share.members))
        survey = await self._ranked(analysis, budget, job_filter)
        survey.recall(known.overruled)
        for trial, own in known.trials:
            survey.record(trial, own=own)
        await asyncio.to_thread(survey.consult_network)
        survey.end_interval()
        if job.progress.epoch:
            for event in await self._store.events(job.id, 0):
                if event.kind == "epoch" and "latency_ms" in event.figures:
                    survey.record_epoch(event.figures["latency_ms"], event.figures["cost_s"])
            survey.task_changes()  # Those were noted before the restart.
        job.progress.tasks, job.progress.active_tasks = len(analysis.tasks), survey.active
        return survey

    async def run(self) -> PreparedJob:
        job, journal, model = self._job, self._journal, self._model
        self._share.enter(Status.UNPLACED)
        await self._devices.settle()
        self._share.enter(Status.WARM_UP if job.progress.first_ms else Status.FIRST_BUILD)
        if not job.analysis:  # A job that has begun goes on, even if a plug-in is gone since.
            sketches.require_known(self._fleet, self._spec.search.exclude_sketches)
        narrower = Narrower(journal, model, self._first_build)
        await narrower.choose()
        while True:  # A check that changes the model also changes its tasks.
            analysis, subjects = await self._import()
            job_filter = JobFilter(job, self._learner, subjects, analysis.weight_bytes)
            survey = await self._survey(analysis, subjects, job_filter)
            await journal.reach(ModelImported(analysis, model.uploaded, self._share.members))
            if passed := await check_model(journal, model, survey, narrower):
                journal.emit(ModelChecked())
                notes = (*narrower.notes, *passed.notes)
                return PreparedJob(analysis, subjects, survey, job_filter, notes, passed.stop)
