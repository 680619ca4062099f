"""Measures a tuned model on a device that can load it."""

import asyncio
import time

from msgspec import Struct, field

from trimfleet.core.errors import TrimfleetError, UnsuitableHostError
from trimfleet.core.job import Selector
from trimfleet.core.model import Performance
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link, asked_tags

# Long enough for an agent that has only just started.
_PATIENCE_S, _MAX_TRIES = 20, 3


class MeasureCall(Struct, frozen=True):
    """Mirrors `MeasureModelRequest`."""

    files: dict[str, str]
    threads: int = 0
    preferred_class: str = ""
    selector: Selector = field(default_factory=Selector)
    target: str = "cpu"
    profile: bool = False
    sizes: dict[str, int] = {}


def _matching(fleet: Fleet, call: MeasureCall) -> list[Link]:
    """The preferred class first, then the least busy."""
    tags, wanted = asked_tags(call.selector.labels, target=call.target), call.selector.device_class
    links = [
        link
        for link in fleet.usable(tags)
        if call.threads <= link.device.threads
        and wanted in ("", link.device_class, link.device.device_class(call.threads))
    ]

    def rank(link: Link) -> tuple[bool, int]:
        return link.device.device_class(call.threads) != call.preferred_class, fleet.load_of(link)

    return sorted(links, key=rank)


async def _on(link: Link, fleet: Fleet, call: MeasureCall) -> Performance:
    with link.calling():
        request = message(
            pb.ExerciseRequest,
            device=link.device.id,
            files=call.files,
            threads=call.threads,
            profile=call.profile,
            sizes=call.sizes,
        )
        digests = call.files.values()
        answer = await link.with_blobs(fleet.blobs, digests, lambda: link.stub.Exercise(request))
        return parse(answer.performance, Performance)


async def ready_links(fleet: Fleet, call: MeasureCall) -> list[Link]:
    deadline = time.monotonic() + _PATIENCE_S
    while not (links := _matching(fleet, call)):
        connecting = not fleet.agents or any(agent.connecting for agent in fleet.agents.values())
        if not connecting or time.monotonic() > deadline:
            kind = f"{call.threads or 'any number of'} threads" if call.target == "cpu" else "a GPU"
            wanted = " and ".join(filter(None, (kind, str(call.selector))))
            raise UnsuitableHostError(
                f"no ready device has {wanted} ({fleet.summary()}). "
                "Connect one, or ask for another."
            )
        await asyncio.sleep(0.1)
    return links


async def measure_model(fleet: Fleet, call: MeasureCall) -> Performance:
    *others, last = (await ready_links(fleet, call))[:_MAX_TRIES]
    for link in others:
        try:
            return await _on(link, fleet, call)
        except TrimfleetError:
            continue
    return await _on(last, fleet, call)
