"""Brings an allocation up to date with what Slurm says of it. Pure."""

from trimfleet.scheduler.data.allocation import Allocation, Ending
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.pools.listing import SlurmJob

# How long a job may be missing whose submission had no answer, and an agent may take to connect.
_UNSEEN_S, _CONNECTING_S = 60, 300
_TAKEN_BACK = ("PREEMPTED", "NODE_FAIL", "SUSPENDED")


def _ending(allocation: Allocation, job: SlurmJob) -> Ending:
    if allocation.released_at is not None:
        return Ending.LEFT
    if job.preempted or job.state in _TAKEN_BACK:
        return Ending.REVOKED
    worked = allocation.ready_at is not None and job.state in ("COMPLETED", "TIMEOUT", "CANCELLED")
    return Ending.LEFT if worked else Ending.FAILED


def _end(
    allocation: Allocation, pool: Pool | None, now: float, ending: Ending, reason: str = ""
) -> None:
    """Ends the allocation. If no scheduler saw it end, it still ran only up to its time limit."""
    if pool and allocation.started_at is not None:
        now = min(now, allocation.started_at + pool.time)
    allocation.end(now, ending, reason)


def track(
    allocation: Allocation,
    pool: Pool | None,
    job: SlurmJob | None,
    now: float,
    problem: str = "",
    silent_s: float = 0.0,
) -> None:
    """Updates the allocation from its Slurm `job`, which is None if Slurm does not list it.

    `problem` is why the scheduler cannot use its agent, which has been so for `silent_s`.
    """
    if job is None:
        if allocation.ready_at or allocation.released_at:
            _end(allocation, pool, now, Ending.LEFT)
        elif allocation.slurm_id or now - allocation.submitted_at > _UNSEEN_S:
            _end(
                allocation,
                pool,
                now,
                Ending.FAILED,
                allocation.reason or "Slurm has no trace of its job",
            )
        return
    # An unreadable job is taken to be as it was last seen, or as its agent shows it to be.
    waiting = allocation.started_at is None if job.unreadable else job.waiting
    allocation.slurm_id, allocation.reason = job.id, str(job) if waiting or job.unreadable else ""
    if not (waiting or job.ended) and allocation.started_at is None:
        allocation.started_at = now
    if job.ended or job.state in _TAKEN_BACK:
        why = ""
        if job.state == "COMPLETED" and allocation.ready_at is None:
            why = f", and its agent never connected ({problem or 'check `schedulers`'})"
        _end(allocation, pool, now, _ending(allocation, job), f"{job}{why}")
    elif job.unreadable and allocation.released_at is not None:
        _end(allocation, pool, now, Ending.LEFT)  # Its job is cancelled as a stray.
    elif pool is None or (waiting and now - allocation.submitted_at > pool.queue_time):
        allocation.released_at = allocation.released_at or now  # Its certificate would expire.
    elif min(silent_s, allocation.ran_s(now)) > _CONNECTING_S:
        why = problem or "it has not registered"
        _end(allocation, pool, now, Ending.FAILED, f"{job}, but its agent does not connect ({why})")
