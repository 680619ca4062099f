"""Times a job's delivered model beside ONNX Runtime again, on a device like the job's."""

import contextlib

from msgspec.structs import replace

from trimfleet.core.cost import Cost, Payer
from trimfleet.core.errors import NotFoundError, TrimfleetError, UnavailableError, WrongStateError
from trimfleet.core.job import Job
from trimfleet.core.model import Evaluation, Selection
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.dispatch.exercise import MeasureCall, ready_links
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.services.history.kernels import delivered
from trimfleet.scheduler.store.analyses import tasks_of


def _selection(fleet: Fleet, job: Job) -> Selection:
    tasks = tasks_of(fleet.blobs, job).values()
    candidates = delivered(fleet.blobs, job, tasks)
    if len(candidates) < len(tasks) or not fleet.blobs.has(job.analysis):
        raise WrongStateError(f"the scheduler no longer has the model of job {job.id}")
    return Selection(tuple(candidates))


async def retime(fleet: Fleet, job: Job, payer: Payer) -> Evaluation:
    """The agent builds the model from the same kernels, and times it as it does on delivery."""
    if job.result is None or job.result.evaluation.unchecked:
        raise WrongStateError(f"job {job.id} has no model that a device has run")
    spec, threads, selection = job.tuning, job.result.threads, _selection(fleet, job)
    selector = replace(job.selector, device_class=job.device_class)
    link, *_ = await ready_links(fleet, MeasureCall({}, threads, "", selector, spec.options.target))
    request = message(
        pb.EvaluateRequest,
        device=link.device.id,
        threads=threads,
        source=spec.source,
        options=spec.options,
        narrowing=job.narrowed and job.narrowed.narrowing,
        selections=[selection],
        deliver=True,
        limits=spec.limits,
        payer=payer,
    )
    # Not raised as such, since the client would take it for the scheduler's absence, and wait.
    with contextlib.suppress(UnavailableError):
        async with fleet.calling_for(payer, link):
            digests = spec.source.blobs
            try:
                answer = await link.with_blobs(
                    fleet.blobs, digests, lambda: link.stub.Evaluate(request)
                )
            except NotFoundError:
                raise WrongStateError(
                    f"neither the scheduler nor the agent still has the source of job {job.id}. "
                    "`trimfleet tune --require-speedup` uploads it, and reuses the trials"
                ) from None
            fleet.bills.add(payer, parse(answer.cost, Cost))
            found = parse(answer.evaluation, Evaluation)
            if found.problem:
                raise TrimfleetError(f"on {link.agent.name}, the model had a {found.problem}")
            if job.result.evaluation.by_size and not found.by_size:
                raise TrimfleetError(f"the agent {link.agent.name} is too old for ranges of sizes")
            return replace(found, files={})
    raise TrimfleetError(f"the agent {link.agent.name} was lost while it timed the model")
