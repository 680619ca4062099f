"""Has the kernels that won their trials timed inside the model, in turns with those that it has."""

from trimfleet.core.text.units import counted
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel
from trimfleet.scheduler.policy.survey import Survey


async def challenge(
    journal: Journal, model: RemoteModel, survey: Survey
) -> tuple[str, float | None]:
    """What was found in words, and the model's latency unless there was a problem."""
    job, progress = journal.job, journal.job.progress
    await journal.doing("measuring the model")
    challenger, before_s = survey.selection(), job.usage.agents.cpu_s
    found = await model.compare(challenger, survey.incumbent.selection)
    progress.measuring_s += job.usage.agents.cpu_s - before_s
    if found.problem:
        return found.problem, None
    losers = survey.judge(challenger, found)
    progress.overruled = progress.overruled | {e.loser.workload: e.loser.key for e in losers}
    progress.upheld = progress.upheld | {e.loser.workload: e.upheld.key for e in losers}
    progress.latency_ms = survey.incumbent.latency_ms
    said = f"{progress.latency_ms:.3g} ms"
    if losers:
        said += f"; {counted(len(losers), 'new kernel')} gained nothing inside the model"
    return said, progress.latency_ms
