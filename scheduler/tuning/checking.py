"""The first check: the model must build, run and be right before any trial is spent on it."""

import contextlib
import math

from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.model import Selection
from trimfleet.core.units import counted
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.survey import Survey
from trimfleet.scheduler.tuning.calls import Calls


async def _first_difference(calls: Calls) -> str:
    with contextlib.suppress(TrimfleetError):
        tasks = (await calls.analyze(exposed=True)).tasks
        plain = Selection(tuple(task.space.fallback for task in tasks))
        if (found := await calls.evaluate([plain], exposed=True)).wrong:
            first = found.problem.partition(": ")[2]
            return f"The first node that differs: {first}. Export the model without it."
    return "No single node was found to differ. Please report the model as a fault."


async def check_model(journal: Journal, calls: Calls, survey: Survey) -> list[str]:
    """Gives the survey its first measurement. Returns notes for the delivery."""
    progress, notes = journal.job.progress, []
    await journal.doing("checking the model against ONNX Runtime")
    evaluation = await calls.evaluate([survey.selection()])
    if evaluation.problem:
        notes.append(f"the starts gave way to plain code, after a {evaluation.problem}")
        survey.distrust_starts()
        evaluation = await calls.evaluate([survey.selection()])
    if evaluation.wrong:
        await journal.doing("looking for the first node that differs")
        raise BadInputError(
            f"the imported model is wrong, so it was not tuned ({evaluation.problem}). "
            f"{await _first_difference(calls)}"
        )
    if evaluation.problem:
        raise TrimfleetError(f"the model cannot be built and run: {evaluation.problem}")
    if evaluation.unchecked:
        survey.measured(survey.selection(), math.inf)
        await journal.note(
            "checked", f"{counted(progress.tasks, 'task')}; built, but no GPU can check them"
        )
        return notes
    survey.measured(survey.selection(), evaluation.latency_ms)
    progress.first_ms = progress.first_ms or evaluation.latency_ms
    progress.latency_ms = evaluation.latency_ms
    said = f"{counted(progress.tasks, 'task')}; matches {evaluation.checked_against}; "
    said += f"starts at {evaluation.latency_ms:.3g} ms"
    await journal.note("checked", said, {"latency_ms": evaluation.latency_ms} | journal.totals)
    return notes
