"""The first check: the model must build, run and be right before any trial is spent on it."""

import contextlib
import math
from dataclasses import dataclass

from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.job import StopReason
from trimfleet.core.model import EVERY_NODE, Evaluation
from trimfleet.core.text.units import counted
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.tuning import tensor_cores
from trimfleet.scheduler.jobs.tuning.narrowing import Narrower
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel
from trimfleet.scheduler.policy.survey import Stop, Survey

# After so many wrong nodes, the search for more would cost more than the regions could gain.
_MOST_WRONG_NODES = 4
_LEAST_ATTAINABLE = 0.02


@dataclass(frozen=True)
class Passed:
    """A passed check. `notes` are for the delivery. With a `stop`, tuning could gain nothing."""

    notes: list[str]
    stop: Stop | None = None


async def _first_difference(model: RemoteModel) -> Evaluation | None:
    with contextlib.suppress(TrimfleetError):
        if (found := await model.check_each_node()).wrong:
            return found
    return None


async def _leave_out_wrong(journal: Journal, model: RemoteModel, problem: str) -> None:
    """The first node that differs goes back to ONNX Runtime; or, failing that, every node."""
    await journal.doing("looking for the first node that differs")
    before = model.left_out.wrong_nodes
    found = await _first_difference(model) if len(before) < _MOST_WRONG_NODES else None
    new = [node for node in found.left_out.wrong_nodes if node not in before] if found else []
    advice = "No single node was found to differ. Please report this as a bug, with the model."
    if found:
        first = found.problem.partition(": ")[2]
        advice = f"The first node that differs: {first}. Export the model without it."
    refusal = BadInputError(
        f"the imported model is wrong, so it was not tuned ({problem}). {advice}"
    )
    if EVERY_NODE in before:
        raise refusal
    model.leave_out_wrong(new or [EVERY_NODE])
    try:
        await model.analyze()
    except BadInputError:  # It is for a GPU, or ONNX Runtime cannot run it.
        raise refusal from None
    await journal.note(
        "left_out", f"{new[0] if new else 'every node'} stays ONNX, after a {problem}"
    )


def _nothing_gains(evaluation: Evaluation) -> Stop | None:
    if evaluation.attainable is None or evaluation.attainable >= _LEAST_ATTAINABLE:
        return None
    why = f"our kernels could replace only {evaluation.attainable:.1%} of ONNX Runtime's time"
    return Stop(StopReason.NOTHING_TO_TUNE, why, {"attainable": evaluation.attainable})


async def check_model(
    journal: Journal, model: RemoteModel, survey: Survey, narrower: Narrower
) -> Passed | None:
    """Gives the survey its first measurement.

    None if more of the model is to stay ONNX, as `model.left_out` then says, or if layers went
    back to a wider type. Either changes its tasks.
    """
    progress, notes = journal.job.progress, []
    await journal.doing("checking the model against ONNX Runtime")
    evaluation = await model.assess(survey.selection())
    stop = _nothing_gains(evaluation)  # The fallbacks, below, say nothing of what may be gained.
    if evaluation.problem and survey.doubt_network():
        notes.append(
            "the first build failed with the kernels that the network chose, and was retried with "
            f"the sketches' default kernels ({evaluation.problem})"
        )
        evaluation = await model.assess(survey.selection())
    if evaluation.problem:
        notes.append(
            "the first build failed with the sketches' default kernels, and was retried with plain "
            f"code ({evaluation.problem})"
        )
        survey.distrust_starts()
        evaluation = await model.assess(survey.selection())
    if evaluation.wrong:
        await _leave_out_wrong(journal, model, evaluation.problem)
        return None
    if evaluation.problem:
        raise TrimfleetError(f"the model cannot be built and run: {evaluation.problem}")
    if evaluation.unchecked:
        survey.measured(survey.selection(), math.inf)
        await journal.note(
            "checked", f"{counted(progress.tasks, 'task')}; built, but no GPU can check them"
        )
        return Passed(notes)
    if refusal := tensor_cores.refusal(evaluation, journal.job.tuning.options):
        raise BadInputError(refusal)
    if await narrower.widen(evaluation):
        return None
    if slow := model.leave_out_slow(evaluation):
        await journal.note(
            "left_out", f"the plain code of {', '.join(slow)} is slow; leaving it to ONNX Runtime"
        )
        return None
    survey.measured(survey.selection(), evaluation.latency_ms)
    progress.first_ms = progress.first_ms or evaluation.latency_ms
    progress.latency_ms = evaluation.latency_ms
    said = f"{counted(progress.tasks, 'task')}; {evaluation.verdict}; "
    said += f"starts at {evaluation.latency_ms:.3g} ms"
    await journal.note("checked", said, {"latency_ms": evaluation.latency_ms} | journal.totals)
    if wrong := model.left_out.wrong_nodes:
        nodes = "every node" if EVERY_NODE in wrong else ", ".join(wrong)
        notes.append(f"{nodes} stays ONNX, since our result differed from ONNX Runtime's")
    return Passed(notes, stop)
