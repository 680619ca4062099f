"""Turns what a step returns or raises into its reply."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from trimfleet.agent.workers.protocol import Ending, Reply, Start
from trimfleet.agent.workers.steps import RESULT, AnyStep
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.core.errors import as_expected, brief
from trimfleet.core.system.seals import digest_of_entry

# After a fault on a GPU, freeing the tensors that a traceback holds would abort the process.
_kept: list[Exception] = []


def _failure(start: Start, error: Exception) -> Reply:
    if isinstance(error, InvalidCandidateError):
        return Reply(start.id, Ending.INVALID, message=str(error))
    if isinstance(error, MismatchError):
        return Reply(start.id, Ending.WRONG, message=str(error))
    if isinstance(error, MemoryError) or "cudaErrorMemoryAllocation" in str(error):
        return Reply(start.id, Ending.OUT_OF_MEMORY, message=f"was refused memory: {brief(error)}")
    if expected := as_expected(error):
        return Reply(start.id, Ending.REFUSED, reason=expected.reason, message=str(expected))
    return Reply(start.id, Ending.FAILED, message=f"{type(error).__name__}: {brief(error)}")


def reply_to(start: Start, work: Callable[[AnyStep], object]) -> Reply:
    try:
        value, result = msgspec.Raw(msgspec.json.encode(work(start.step))), Path(RESULT)
        made = digest_of_entry(result) if start.step.result() and result.exists() else ""
        return Reply(start.id, Ending.DONE, value, made=made)
    except Exception as error:
        _kept.append(error)
        return _failure(start, error)
