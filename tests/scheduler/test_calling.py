"""When a call on a device is made again, and when it is given up."""

import asyncio
from types import SimpleNamespace

import pytest

from trimfleet.core.errors import (
    BadInputError,
    DiskFullError,
    NotFoundError,
    TrimfleetError,
    UnavailableError,
)
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.dispatch import calling
from trimfleet.scheduler.dispatch.fleet import Fleet


@pytest.fixture
def caller(monkeypatch):
    monkeypatch.setattr(calling, "_RETRY_PAUSE_S", 0)
    return calling.Caller(Fleet(SchedulerConfig(), None, None, ()))


def call(caller, errors, stopping=False, **policy):
    """Raises each error in turn. Returns the number of the device that then answers."""
    errors = iter(errors)

    async def choose(faulty):
        return SimpleNamespace(number=len(faulty), backed_off="", stopping=stopping)

    async def work(link):
        if error := next(errors, None):
            raise error("it failed")
        return link.number

    return asyncio.run(caller.call(choose, work, **policy))


def test_only_losses_in_a_row_end_a_call(caller):
    assert call(caller, [UnavailableError] * 19) == call(caller, [UnavailableError] * 19) == 0
    with pytest.raises(TrimfleetError, match="lost 20 times.*The last time: it failed"):
        call(caller, [UnavailableError] * 20)
    assert call(caller, [UnavailableError] * 19) == 0, "one call's losses are not the next one's"


def test_progress_forgives_losses(caller):
    tries = []

    def losses():
        for number in range(50):
            tries.append(number)
            yield UnavailableError

    assert call(caller, losses(), progress=lambda: len(tries) // 10) == 0


def test_an_agent_that_stops_in_order_is_no_loss(caller):
    assert call(caller, [UnavailableError] * 50, stopping=True) == 0


def test_a_fault_moves_the_call_to_another_device_up_to_the_third(caller):
    assert call(caller, [DiskFullError] * 2, faults=(DiskFullError,)) == 2
    with pytest.raises(DiskFullError):
        call(caller, [DiskFullError] * 3, faults=(DiskFullError,))


def test_a_transient_error_that_stays_is_raised_as_it_is(caller):
    assert call(caller, [NotFoundError] * 19, transient=(NotFoundError,)) == 0
    with pytest.raises(NotFoundError):
        call(caller, [NotFoundError] * 20, transient=(NotFoundError,))


def test_any_other_error_is_raised_at_once(caller):
    with pytest.raises(BadInputError):
        call(caller, [BadInputError], faults=(DiskFullError,))
