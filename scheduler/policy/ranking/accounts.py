"""A job's usage, in the terms of its group's budget."""

from trimfleet.core.errors import BadInputError
from trimfleet.core.job import Job, StopReason
from trimfleet.scheduler.policy.ranking.budget import Account, Status


def _joules(job: Job) -> float:
    """The job's energy. Work on agents without a figure counts at the rate of those with one."""
    agents = job.usage.agents
    metered_s = agents.cpu_s - agents.unmetered_s
    return job.usage.energy_j or (agents.joules * agents.cpu_s / metered_s if metered_s > 0 else 0)


def require_figures(job: Job) -> None:
    """Refuses a limit on energy or money that nothing counts, and that would never hold.

    Call it after the job's first work on an agent.
    """
    if job.spec.budget.energy_j and not _joules(job):
        raise BadInputError(
            "--energy needs an energy figure, and the agent has none. Give it a meter, or "
            "`watts_per_core` in its config (--agent-config) for an estimate."
        )
    if job.spec.budget.money and job.usage.agents.money is None:
        raise BadInputError(
            "--money needs a price, and the agent has none. Put `price_per_hour` or "
            "`price_per_kwh` in its config (--agent-config)."
        )


def account_of(
    job: Job, status: Status, out: int = 0, trial_s: float = 0.0, delivery_s: float = 0.0
) -> Account:
    """The job's account. What is still to come is priced at its own rates for a device second."""
    spent = {StopReason.ENERGY: _joules(job), StopReason.MONEY: job.usage.agents.money or 0.0}
    device_s = job.usage.agents.device_s or 1
    rates = {kind: amount / device_s for kind, amount in spent.items()} | {StopReason.TIME: 1.0}
    return Account(
        status=status,
        spent=spent | {StopReason.TRIALS: job.progress.trials},
        out=out,
        trial={kind: rate * trial_s for kind, rate in rates.items()} | {StopReason.TRIALS: 1},
        delivery={kind: rate * delivery_s for kind, rate in rates.items()},
        device_class=job.device_class,
    )
