"""Bounds on what requests may hold: bytes in memory, and time on the wire."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from trimfleet.core.errors import BadInputError, LimitError, UnavailableError
from trimfleet.core.text.units import format_bytes
from trimfleet.server.engine.served import OverloadedError

ALWAYS_ALLOWED = 2**20
"""No model's own limit on a request is lower, in bytes."""
_SLOW_S, _SLOW_IN_A_CROWD_S, _LOOK_EVERY_S = 60.0, 5.0, 1.0


class TooLargeError(LimitError):
    """The request is larger than the server or its model ever takes."""


class TooSlowError(UnavailableError):
    """The client took too long to send its request, or to read the answer."""


class Limits:
    """The bytes that all requests hold together, and the transfers that are under way."""

    def __init__(self, max_request: int, max_in_flight: int) -> None:
        if not max_request <= min(max_in_flight, 2**31 - 1):
            raise BadInputError(
                f"`max_request` is {format_bytes(max_request)}, but must be under 2GiB, and at "
                f"most `max_in_flight` ({format_bytes(max_in_flight)})"
            )
        self.max_request, self._max_in_flight, self.in_flight = max_request, max_in_flight, 0
        self._transfers: dict[asyncio.Timeout, float] = {}

    def require_size(self, size: int, for_values: float) -> None:
        """`for_values` is the most bytes that the values of the model's largest request take."""
        if size > self.max_request:
            raise TooLargeError(
                f"the request is over {format_bytes(self.max_request)}. Send less, or raise the "
                "server's `max_request`."
            )
        if size > (most := ALWAYS_ALLOWED + for_values):
            raise TooLargeError(
                f"the request is over {format_bytes(most)}, which is more than this model's inputs "
                "can need at their largest shapes. Check the model's name and the inputs' shapes."
            )

    def require_room(self, size: int) -> None:
        if self.in_flight + size > self._max_in_flight:
            raise OverloadedError(
                "the server is overloaded: the requests in flight hold "
                f"{format_bytes(self.in_flight)}. Try again later, or raise its `max_in_flight`."
            )

    @contextlib.asynccontextmanager
    async def transfer(self) -> AsyncIterator[None]:
        """Surrounds the reading of a request or the writing of an answer, which may be cut off."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._transfers[timeout] = time.monotonic()
                try:
                    yield
                finally:
                    self._transfers.pop(timeout, None)
        except TimeoutError:
            raise TooSlowError("the request took too long to arrive. Send it again.") from None

    async def cut_off_slow_transfers(self) -> None:
        """A chore. It is less patient once the transfers could fill half of `max_in_flight`."""
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            for timeout, began in list(self._transfers.items()):
                is_crowded = 2 * len(self._transfers) * self.max_request > self._max_in_flight
                if time.monotonic() - began > (_SLOW_IN_A_CROWD_S if is_crowded else _SLOW_S):
                    del self._transfers[timeout]
                    timeout.reschedule(0)
