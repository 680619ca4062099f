"""How calls to an engine are counted, with a stand-in that answers as the test says."""

import time
from concurrent.futures import Future

import pytest

from trimfleet.agent.workers.engine_load import Caller, offer
from trimfleet.core.errors import TrimfleetError
from trimfleet.server import OverloadedError

HOUR_MS = 3.6e6


def served_by(submit, patience_s=60):
    """Three calls that were due a minute ago."""
    caller, began = Caller(submit, HOUR_MS, (1.0,), 1.0), time.monotonic() - 60
    offer([(moment, caller) for moment in (0, 1, 2)], began, time.monotonic() + patience_s)
    return caller.summary(began, time.monotonic(), 99), began


def test_latency_counts_from_when_a_call_was_due():
    arrivals = []

    def submit(arrived):
        arrivals.append(arrived)
        (answer := Future()).set_result([])
        return answer

    served, began = served_by(submit)
    assert arrivals == [began, began + 1, began + 2]
    assert served.calls == 3 and 60_000 <= served.tail_ms < HOUR_MS


def refuse(arrived):
    raise OverloadedError("full")


@pytest.mark.parametrize("submit", [refuse, lambda arrived: Future()])
def test_a_call_that_is_refused_or_unanswered_misses_any_target(submit):
    served, _ = served_by(submit, patience_s=0.2)
    assert served.calls == 0 and served.median_ms > HOUR_MS


def test_a_failed_call_fails_the_run():
    def submit(arrived):
        (answer := Future()).set_exception(TrimfleetError("no memory"))
        return answer

    with pytest.raises(TrimfleetError, match="no memory"):
        served_by(submit)
