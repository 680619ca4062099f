"""Delivers a job's model a second time, with the versions of its kernels that win somewhere."""

import asyncio
import json

import structlog
from msgspec.structs import replace

from trimfleet.core.comparison import payback
from trimfleet.core.errors import as_expected, brief
from trimfleet.core.job import Job, Result
from trimfleet.core.manifest import MANIFEST, PLAN
from trimfleet.core.model import Selection
from trimfleet.core.system.blobs import Blobs
from trimfleet.scheduler.jobs.runner import PausedError
from trimfleet.scheduler.jobs.tuning.delivery import Delivery
from trimfleet.scheduler.jobs.tuning.devices import UpgradedError
from trimfleet.scheduler.jobs.tuning.preparation import PreparedJob
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel
from trimfleet.scheduler.policy.versions import offer_for

# For both stages of the timing, and to build the candidates for one version of one task.
_TURNS_S, _BUILDS_S = 9.0, 0.15
# The fewest rounds take about this many times the model's latency, for each version.
_LATENCIES = 200
_MOST_OF_THE_TIME = 0.5

log = structlog.get_logger()


def without_versions(result: Result, why: str) -> Result:
    return replace(result, notes=(*result.notes, f"no versions were kept: {why}"))


class Versioning:
    """The last step of a job with `--versions`. The model without them is already delivered, and
    stays the result unless this step ends well.
    """

    def __init__(self, job: Job, model: RemoteModel, delivery: Delivery, blobs: Blobs) -> None:
        self._job, self._model, self._delivery, self._blobs = job, model, delivery, blobs

    @property
    def wanted(self) -> bool:
        return self._job.tuning.search.versions > 1

    @property
    def expected_s(self) -> float:
        versions = self._job.tuning.search.versions
        turns_s = max(_TURNS_S, _LATENCIES * versions * self._model.latency_s)
        return turns_s + _BUILDS_S * versions * self._job.progress.tasks + self._delivery.expected_s

    def reserved_s(self, jobs: int) -> float:
        """Nothing, where versions would take most of the time that so many `jobs` share."""
        time_s = self._job.tuning.budget.time_s
        crowds_out = time_s is not None and jobs * self.expected_s > _MOST_OF_THE_TIME * time_s
        return self.expected_s if self.wanted and not crowds_out else 0.0

    def _is_one_plan(self, result: Result) -> bool:
        manifest = json.loads(self._blobs.existing(result.evaluation.files[MANIFEST]).read_bytes())
        return manifest.get("whole") == PLAN and not manifest.get("partitioned")

    async def add(self, prepared: PreparedJob, selection: Selection, result: Result) -> Result:
        """`result` is the delivery of `selection`."""
        try:
            return await self._added(prepared, selection, result)
        except (PausedError, UpgradedError):
            raise
        except Exception as error:  # Whatever went wrong, the model is worth more than versions.
            log.warning("no versions", job=self._job.id, exc_info=not as_expected(error))
            return without_versions(result, brief(error))

    async def _added(self, prepared: PreparedJob, selection: Selection, result: Result) -> Result:
        if not await asyncio.to_thread(self._is_one_plan, result):
            return without_versions(result, "they need a model that compiles whole, as one plan")
        known = prepared.analysis.tasks, prepared.subjects, prepared.survey.histories()
        most = self._job.tuning.search.versions
        offer = await asyncio.to_thread(offer_for, selection, *known, most)
        if not offer.candidates:
            return without_versions(result, "no kernel has another good candidate")
        found = await self._model.deliver_versions(selection, offer)
        if found.problem:
            return without_versions(result, f"their build had a {found.problem}")
        if found.versions is None:
            return without_versions(result, "the agent is too old for --versions. Upgrade it")
        shown = found if found.versions.kept else result.evaluation
        evaluation = replace(shown, chosen=result.evaluation.chosen, versions=found.versions)
        repaid = payback(self._job.usage, evaluation, result.threads)
        return replace(result, evaluation=evaluation, payback=repaid)
