"""What gRPC and REST share: a request's way from its arrival to its answer."""

import asyncio
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from trimfleet.core.errors import NotFoundError, UnavailableError
from trimfleet.core.manifest import Port
from trimfleet.runtime.tensors import Array
from trimfleet.server.engine.engine import Engine
from trimfleet.server.engine.runs import Feed
from trimfleet.server.engine.served import LoadedModel, no_such_model
from trimfleet.server.protocol.limits import Limits
from trimfleet.server.protocol.metadata import MODEL_VERSION
from trimfleet.server.protocol.signature import Signature, quoted
from trimfleet.server.protocol.tally import NO_MODEL, Tally

_DRAIN_LOOK_S = 0.02


async def _result_of(future: Future[list[Any]]) -> list[Any]:
    """As `asyncio.wrap_future`, for a future that is completed on this loop and so wakes nobody."""
    done = asyncio.Event()
    future.add_done_callback(lambda _: done.set())
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()


class Service:
    """An engine that answers on this event loop, with the limits and counts of its requests."""

    def __init__(self, engine: Engine, limits: Limits, tally: Tally) -> None:
        self.engine, self.limits, self.tally = engine, limits, tally
        self.ready, self.open_calls = True, 0
        self._signatures = weakref.WeakKeyDictionary[LoadedModel, Signature]()

    def model(self, name: str, version: str) -> LoadedModel:
        if (served := self.engine.models.get(name)) is None:
            raise no_such_model(quoted(name), self.engine.models)
        if version and version != MODEL_VERSION:
            raise NotFoundError(
                f"model {name!r} has no version {quoted(version)}. Ask for version "
                f"{MODEL_VERSION}, or leave the version out."
            )
        return served

    def signature(self, served: LoadedModel) -> Signature:
        if (found := self._signatures.get(served)) is None:
            found = self._signatures[served] = Signature(served.manifest)
        return found

    async def drain(self) -> None:
        """Refuses new requests, and waits for the answers to those that have begun to arrive."""
        self.ready = False
        while self.open_calls:
            await asyncio.sleep(_DRAIN_LOOK_S)


class Call:
    """One request for inference, as a context that lasts until it has been answered or refused."""

    __slots__ = ("_service", "_arrived", "_name", "_target_s", "_held")

    def __init__(self, service: Service) -> None:
        self._service, self._arrived = service, time.monotonic()
        self._name, self._target_s, self._held = NO_MODEL, 0.0, 0

    def __enter__(self) -> Self:
        if not self._service.ready:
            error = UnavailableError(
                "the server is stopping. Try another server, or try again later."
            )
            self._service.tally.refused(NO_MODEL, error)
            raise error
        self._service.open_calls += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        service = self._service
        service.open_calls -= 1
        service.limits.in_flight -= self._held
        if error is None:
            service.tally.answered(self._name, time.monotonic() - self._arrived, self._target_s)
        else:
            service.tally.refused(self._name, error)

    def choose(self, name: str, version: str) -> Signature:
        """Says which model the request is for."""
        signature = self._service.signature(self._service.model(name, version))
        self._name = name
        return signature

    def hold(self, size: int, *, or_refuse: bool = True) -> None:
        """Counts so many more bytes as in flight, until the call ends."""
        limits = self._service.limits
        if or_refuse:
            limits.require_room(size)
        limits.in_flight += size
        self._held += size

    async def run(self, feed: Feed, names: Sequence[str]) -> list[tuple[Port, Array]]:
        """The outputs that are named, or all of them. Cancelling this withdraws the request."""
        engine = self._service.engine
        while True:
            served = engine.model(self._name)
            wanted = self._service.signature(served).outputs(names)
            future = engine.submit(self._name, feed, arrived=self._arrived)
            if engine.model(self._name) is served:
                break
            future.cancel()  # A swap came in between, and the two models' outputs may differ.
        self._target_s = served.target_s
        outputs = await _result_of(future)
        return [(port, np.asarray(outputs[place])) for place, port in wanted]
