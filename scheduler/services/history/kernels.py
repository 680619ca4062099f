"""Explains a task's winner, and repeats a trial, on an agent of the job's class."""

import contextlib
import uuid
from collections.abc import Iterable

import grpc
import msgspec
from msgspec.structs import replace

from trimfleet.core.cost import Cost, Payer
from trimfleet.core.device import absent_gpu
from trimfleet.core.errors import NotFoundError, TrimfleetError, UnavailableError
from trimfleet.core.history import Code, Explanation
from trimfleet.core.job import Job, Selector
from trimfleet.core.manifest import MANIFEST
from trimfleet.core.space import Candidate, Task
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Attempt, Conditions, Limits, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.dispatch.exercise import MeasureCall, ready_links
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.tuners.standings import Standings


def task_named(tasks: Iterable[Task], name: str) -> Task:
    known = {task.name: task for task in tasks}
    for each, task in known.items():
        if name.strip().lower() in (each, each.partition("_")[0]):
            return task
    listed = ", ".join(known) or "none, since its model was never imported"
    raise NotFoundError(f"the job has no task {name!r}. Its tasks: {listed}")


def delivered(blobs: Blobs, job: Job, tasks: Iterable[Task]) -> list[Candidate]:
    """The candidates of these tasks in the job's model. There are none if it has no model."""
    digest = job.result.evaluation.files.get(MANIFEST) if job.result else None
    if not (digest and blobs.has(digest)):  # `store gc` deletes models, and keeps their trials.
        return []
    manifest = msgspec.json.decode(blobs.existing(digest).read_bytes())
    keys = {kernel["task"]: kernel["candidate"] for kernel in manifest["kernels"]}
    return [Candidate.of_key(t.workload, keys[t.name]) for t in tasks if t.name in keys]


def _for_absent_gpu(job: Job) -> bool:
    return job.device_class.startswith("absent")


async def _link(fleet: Fleet, job: Job, threads: int) -> Link:
    call = MeasureCall({}, threads, "", Selector(job.device_class), job.tuning.options.target)
    return (await ready_links(fleet, MeasureCall({}) if _for_absent_gpu(job) else call))[0]


async def _code(
    fleet: Fleet, job: Job, task: Task, winner: Candidate, threads: int, payer: Payer
) -> Code:
    link = await _link(fleet, job, threads)
    request = message(
        pb.ShowCodeRequest,
        device=link.device.id,
        attempt=Attempt("", winner, task.definition, Conditions(threads), payer=payer),
        gpu=absent_gpu(job.tuning.options.arch) if _for_absent_gpu(job) else None,
    )
    async with fleet.calling_for(payer, link):
        answer = await link.stub.ShowCode(request)
    fleet.bills.add(payer, parse(answer.cost, Cost))
    return parse(answer.code, Code)


async def explain(fleet: Fleet, store: Store, job: Job, task: Task, payer: Payer) -> Explanation:
    pooled = store.teams.pooled_with(job.team_or_own)
    stored = await store.trials.of(job.device_class, [task.workload], job.id, pooled)
    usable = (t for by, t in stored if by == job.id or not t.is_doubtful)
    trials = [t for t in usable if t.conditions.objective is job.tuning.objective]
    standings = Standings.of(t for t in trials if task.space.sketch_of(t.candidate))
    winner = next(iter(delivered(fleet.blobs, job, [task])), standings.best)
    winner = winner or task.space.first
    costs = {candidate.key: cost for candidate, cost in reversed(standings.history) if cost}
    first_us = next((us for _, us in standings.history if us), None)
    latency_us = costs.get(winner.key)
    over_first = latency_us / first_us if latency_us and first_us else None
    known = (task.name, task.weight, task.arguments, winner, len(trials), latency_us, over_first)
    threads = job.result.threads if job.result else trials[0].conditions.threads if trials else 0
    try:
        return Explanation(
            *known, code=await _code(fleet, job, task, winner, threads or job.tuning.threads, payer)
        )
    except TrimfleetError as error:
        return Explanation(*known, problem=str(error))


async def repeat(
    fleet: Fleet, job: Job, task: Task, trial: Trial, limits: Limits, payer: Payer
) -> Trial:
    """Measures a trial's candidate again.

    A failure is repeated without its rival, which could only hide the cause.
    """
    link = await _link(fleet, job, trial.conditions.threads)
    attempt = Attempt(uuid.uuid4().hex, trial.candidate, task.definition, trial.conditions, limits)
    attempt = replace(attempt, rival=trial.rival if trial.measurements else None, payer=payer)
    request = message(pb.MeasureRequest, device=link.device.id, batch=[attempt])
    # Not raised as such, since the client would send the candidate to the next agent too.
    with contextlib.suppress(UnavailableError):
        async with fleet.calling_for(payer, link):
            call = link.stub.Measure(iter([request]))
            try:
                while (response := await call.read()) is not grpc.aio.EOF:
                    if response.HasField("trial"):
                        now = parse(response.trial, Trial)
                        fleet.bills.add(payer, now.cost)
                        return now
            finally:
                call.cancel()
    raise TrimfleetError(f"the agent {link.agent.name} was lost while it ran the candidate")
