"""The client's calls on what jobs have done. A job is given by its id, or by its name."""

import datetime
from collections.abc import Iterator
from typing import Any

from trimfleet.client.api.connection import SchedulerConnection
from trimfleet.client.api.older_schedulers import too_old_for_totals
from trimfleet.client.files import File, writing
from trimfleet.core.audit import AuditEntry
from trimfleet.core.errors import BadInputError
from trimfleet.core.history import Explanation, Grouping, JobTrial, UsageTotal, parse_grouping
from trimfleet.core.model import Evaluation
from trimfleet.core.trial import Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import history_pb2 as pb
from trimfleet.proto.v1 import history_pb2_grpc


class HistoryCalls(SchedulerConnection):
    """The part of `Client` that asks what jobs have done."""

    @property
    def _history(self) -> Any:
        return history_pb2_grpc.HistoryServiceStub(self._channel)

    def usage(
        self,
        *,
        since: datetime.datetime | None = None,
        until: datetime.datetime | None = None,
        by: Grouping | str = Grouping.OWNER,
    ) -> list[UsageTotal]:
        """Of the jobs submitted in the period, failed ones too.

        `by` may name one key of the tags or labels, as in "tag:project".
        """
        grouping, key = parse_grouping(by)
        period = {"since": since and since.timestamp(), "until": until and until.timestamp()}
        request = message(pb.ListUsageRequest, by=grouping, only_key=key, page_size=500, **period)
        try:
            pages = list(self._pages(self._history.ListUsage, request))
        except BadInputError as error:
            if "`by` is" in str(error):  # How a scheduler refuses a grouping that it lacks.
                raise too_old_for_totals(by) from None
            raise
        if pages[0].only_key != key:
            raise too_old_for_totals(by)
        return [parse(total, UsageTotal) for page in pages for total in page.totals]

    def audit(
        self,
        *,
        since: datetime.datetime | None = None,
        until: datetime.datetime | None = None,
        user: str = "",
        team: str = "",
        job: str = "",
        action: str = "",
    ) -> Iterator[AuditEntry]:
        """Newest first; pages are fetched as they are needed. `job` is an id."""
        period = {"since": since and since.timestamp(), "until": until and until.timestamp()}
        wanted = {"user": user, "team": team, "job": job, "action": action}
        request = message(pb.ListAuditRequest, page_size=500, **wanted, **period)
        pages = self._pages(self._history.ListAudit, request)
        return (parse(entry, AuditEntry) for page in pages for entry in page.entries)

    def trials(self, job: str) -> list[JobTrial]:
        request = pb.ExportTrialsRequest(job=job)
        pages = self._patiently(lambda: list(self._history.ExportTrials(request)))
        return [parse(trial, JobTrial) for page in pages for trial in page.trials]

    def explain(self, job: str, task: str) -> Explanation:
        request = pb.ExplainTaskRequest(job=job, task=task)
        answer = self._patiently(lambda: self._history.ExplainTask(request))
        return parse(answer.explanation, Explanation)

    def reproduce(
        self,
        job: str,
        number: int,
        *,
        timeout_s: float | None = None,
        memory_bytes: int | None = None,
    ) -> tuple[JobTrial, Trial]:
        """The trial as it is stored, and what its candidate does now. Nothing is stored."""
        request = pb.RepeatTrialRequest(
            job=job, number=number, timeout_s=timeout_s, memory_bytes=memory_bytes
        )
        answer = self._patiently(lambda: self._history.RepeatTrial(request))
        return parse(answer.before, JobTrial), parse(answer.now, Trial)

    def retime(self, job: str) -> Evaluation:
        """Times the job's model in turns with ONNX Runtime again. Nothing is stored."""
        request = pb.RetimeModelRequest(job=job)
        answer = self._patiently(lambda: self._history.RetimeModel(request))
        return parse(answer.evaluation, Evaluation)

    def report(self, job: str, file: File) -> None:
        """Writes the job's report as it is now, as one HTML file."""
        request = pb.ExportReportRequest(job=job)
        with writing(file) as out:
            parts = self._patiently(lambda: list(self._history.ExportReport(request)))
            out.writelines(part.chunk for part in parts)
