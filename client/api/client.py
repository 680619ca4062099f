"""The scheduler's API in Python."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trimfleet.client.api.history import HistoryCalls
from trimfleet.client.api.knowledge import KnowledgeCalls
from trimfleet.client.api.older_schedulers import too_old_for_ranges
from trimfleet.client.api.serving import ServingCalls
from trimfleet.client.delivery import destination
from trimfleet.core.errors import TrimfleetError, UnavailableError
from trimfleet.core.fleet import AgentStatus
from trimfleet.core.job import Event, Job, JobState, Selector
from trimfleet.core.manifest import read_manifest
from trimfleet.core.model import Performance
from trimfleet.core.ranking import Place
from trimfleet.core.run_sizes import sizes_for
from trimfleet.core.system.blobs import verified_write
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import scheduler_pb2 as pb


class Client(ServingCalls, KnowledgeCalls, HistoryCalls):
    """The scheduler's API, as methods.

    Errors are `trimfleet.core.errors`. Several threads may share a client.

    `address` may be several, as a list or with commas: calls go to the one that leads. `tls` is a
    folder as `trimfleet certs issue` writes it, or the three files. Once the scheduler has
    answered, calls ride out its absence for `patience_s`, and tell `say` that they do.
    """

    def get(self, job_id: str) -> Job:
        return parse(self._call(self._jobs.GetJob, pb.GetJobRequest(id=job_id)).job, Job)

    def jobs(
        self, *, owner: str = "", state: JobState | None = None, team: str = ""
    ) -> Iterator[Job]:
        """Newest first; pages are fetched as they are needed."""
        pages = self._pages(
            self._jobs.ListJobs, message(pb.ListJobsRequest, owner=owner, state=state, team=team)
        )
        jobs = (parse(job, Job) for page in pages for job in page.jobs)
        return (job for job in jobs if team in ("", job.team_or_own))  # 0.1.0 ignores `team`.

    def ranking(self, device_class: str = "") -> list[Place]:
        """The running jobs by device class, best first."""
        request = pb.ListRankingRequest(device_class=device_class)
        pages = self._pages(self._jobs.ListRanking, request)
        return [parse(place, Place) for page in pages for place in page.places]

    def pause(self, job_id: str) -> Job:
        """Returns at once; the job is paused when it has delivered its best model so far."""
        return parse(self._call(self._jobs.PauseJob, pb.PauseJobRequest(id=job_id)).job, Job)

    def resume(self, job_id: str) -> Job:
        return parse(self._call(self._jobs.ResumeJob, pb.ResumeJobRequest(id=job_id)).job, Job)

    def cancel(self, job_id: str) -> Job:
        return parse(self._call(self._jobs.CancelJob, pb.CancelJobRequest(id=job_id)).job, Job)

    def delete(self, job_id: str) -> Job:
        """Deletes an ended job with its files, and returns it. Its usage and its trials stay."""
        return parse(self._call(self._jobs.DeleteJob, pb.DeleteJobRequest(id=job_id)).job, Job)

    def watch(self, job_id: str, after_event: int = 0) -> Iterator[tuple[Job, list[Event]]]:
        """The job at each change, with the events since the last, until it is not running."""
        changes = None

        def next_change() -> Any:
            nonlocal changes
            call, changes = changes, None  # A call that fails is not used again.
            call = call or self._jobs.WatchJob(
                pb.WatchJobRequest(id=job_id, after_event=after_event)
            )
            change = next(call, None)
            if change is None:
                raise UnavailableError("the scheduler ended the watch early")
            changes = call
            return change

        try:
            while True:
                change = self._patiently(next_change)
                job, events = parse(change.job, Job), [parse(e, Event) for e in change.events]
                after_event = events[-1].number if events else after_event
                yield job, events
                if job.state is not JobState.RUNNING:
                    return
        finally:
            if changes is not None:
                changes.cancel()

    def wait(self, job_id: str) -> Job:
        """The job, once it is no longer running."""
        return deque(self.watch(job_id), maxlen=1)[0][0]

    def download(
        self,
        job_id: str,
        folder: str | os.PathLike[str],
        *,
        check: Callable[[Path], None] | None = None,
    ) -> None:
        """Writes the job's best model so far to `folder`, whole or not at all.

        `check` gets the model in a folder of its own first. If it raises, `folder` stays as it was.
        """

        def fetch(stage: Path) -> None:
            parts = self._jobs.DownloadResult(pb.DownloadResultRequest(id=job_id))
            for (name, digest), file in itertools.groupby(parts, lambda p: (p.name, p.digest)):
                if name in destination.DELIVERED:
                    with verified_write(stage / name, digest) as write:
                        for part in file:
                            write(part.chunk)

        try:
            with destination.staging(Path(folder)) as stage:
                self._patiently(lambda: fetch(stage))
                if check:
                    check(stage)
        except OSError as error:
            raise TrimfleetError(
                f"cannot write to {folder}: {error.strerror}. The trials are kept, so trying "
                "again is quick."
            ) from None

    def measure(
        self,
        folder: str | os.PathLike[str],
        *,
        threads: int = 0,
        labels: Mapping[str, str] | None = None,
        device_class: str = "",
        profile: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> Performance:
        """Runs a tuned model for a few seconds, by default with the threads it was tuned for.

        `profile` also times each kernel inside the model. A model with ranges runs at the `sizes`,
        and at its heaviest usual size for those that are left out.
        """
        manifest = read_manifest(Path(folder))
        sizes = sizes_for(manifest, sizes, str(folder))
        request = message(
            pb.MeasureModelRequest,
            files=self._upload_tuned(Path(folder)),
            threads=threads or manifest.threads,
            target="cuda" if manifest.gpu else "cpu",
            profile=profile,
            sizes=sizes,
            preferred_class=manifest.device_class,
            selector=Selector(device_class, dict(labels or {})),
        )
        found = parse(
            self._patiently(lambda: self._jobs.MeasureModel(request)).performance, Performance
        )
        if found.sizes != sizes:  # An older scheduler drops them.
            raise too_old_for_ranges()
        return replace(found, sizes=sizes)  # In the order of the model's ranges.

    def agents(self) -> list[AgentStatus]:
        pages = self._pages(self._jobs.ListAgents, pb.ListAgentsRequest())
        return [parse(agent, AgentStatus) for page in pages for agent in page.agents]

    def drain(self, agent: str, *, undo: bool = False) -> AgentStatus:
        """Sends the agent, given by name or address, no more work."""
        request = pb.DrainAgentRequest(agent=agent, undo=undo)
        return parse(self._call(self._jobs.DrainAgent, request).agent, AgentStatus)
