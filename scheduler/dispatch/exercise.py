"""Measures a tuned model on a device that can load it."""

from collections.abc import Sequence

from msgspec import Struct, field

from trimfleet.core.cost import Cost, Payer
from trimfleet.core.errors import TrimfleetError, UnsuitableHostError
from trimfleet.core.job import Selector
from trimfleet.core.model import Performance
from trimfleet.core.text.units import counted
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.data.tags import asked_tags
from trimfleet.scheduler.dispatch.calling import MAX_FAULTS, Caller, DeviceQuery
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link

# Long enough for an agent that has only just started.
_PATIENCE_S = 20


class MeasureCall(Struct, frozen=True):
    """A tuned model to measure, and where. It mirrors `MeasureModelRequest`."""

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


async def _on(link: Link, fleet: Fleet, call: MeasureCall, payer: Payer) -> Performance:
    async with fleet.calling_for(payer, link):
        request = message(
            pb.ExerciseRequest,
            device=link.device.id,
            files=call.files,
            threads=call.threads,
            profile=call.profile,
            sizes=call.sizes,
            payer=payer,
        )
        digests = call.files.values()
        answer = await link.with_blobs(fleet.blobs, digests, lambda: link.stub.Exercise(request))
        fleet.bills.add(payer, parse(answer.cost, Cost))
        return parse(answer.performance, Performance)


async def ready_links(fleet: Fleet, call: MeasureCall) -> list[Link]:
    """Waits only for agents that are still connecting, since a user is waiting too."""

    def require_hope(waited_s: float) -> None:
        if (fleet.agents and not fleet.connecting) or waited_s > _PATIENCE_S:
            cpu = counted(call.threads, "thread") if call.threads else "a CPU"
            kind = cpu if call.target == "cpu" else "a GPU"
            wanted = " and ".join(filter(None, (kind, str(call.selector))))
            raise UnsuitableHostError(
                f"no ready device has {wanted} ({fleet.summary()}). "
                "Connect one, or ask for another."
            )

    return await Caller(fleet).wait(DeviceQuery(lambda _: _matching(fleet, call), require_hope))


async def measure_model(fleet: Fleet, call: MeasureCall, payer: Payer) -> Performance:
    """After any failure it tries the next device, since not every one can load every model."""
    links = await ready_links(fleet, call)

    async def next_link(faulty: Sequence[Link]) -> Link:
        return links[len(faulty)]

    return await Caller(fleet).call(
        next_link,
        lambda link: _on(link, fleet, call, payer),
        faults=(TrimfleetError,),
        max_faults=min(MAX_FAULTS, len(links)),
    )
