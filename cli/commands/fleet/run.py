"""`trimfleet agents`, `drain`, `pools` and `quota`."""

import argparse
import itertools
from collections.abc import Iterable, Sequence

from trimfleet.cli.output.listing import listing
from trimfleet.cli.output.progress import say
from trimfleet.cli.session.connecting import connect
from trimfleet.core.fleet import AgentStatus, PoolStatus
from trimfleet.core.quota import Allowance, Quota
from trimfleet.core.text.units import format_money, format_seconds


def _agent_rows(agent: AgentStatus) -> Iterable[list[str]]:
    labels = agent.description.labels if agent.description else {}
    known = [agent.name, agent.address, ",".join(f"{k}={v}" for k, v in labels.items())]
    for d in agent.devices:
        yield [*known, d.id, d.state, d.device_class, str(d.queued), str(d.trials), d.reason]
    if not agent.devices:
        yield [*known, "", agent.state, "", "", "", agent.reason]


def _list_agents(args: argparse.Namespace, found: Sequence[AgentStatus]) -> int:
    head = "NAME ADDRESS LABELS DEVICE STATE CLASS QUEUED TRIALS REASON"
    return listing(args, found, head, itertools.chain(*map(_agent_rows, found)))


def agents(args: argparse.Namespace) -> int:
    with connect(args) as client:
        return _list_agents(args, client.agents())


def drain(args: argparse.Namespace) -> int:
    with connect(args) as client:
        return _list_agents(args, [client.drain(name, undo=args.undo) for name in args.agents])


def _quota_row(found: Quota) -> list[str]:
    allowances = ("running_jobs", "stored_bytes", "device_s", "energy_j", "money")
    unknown = [name for name in ("energy_j", "money") if getattr(found, name) == Allowance()]
    cells = ("" if name in unknown else found.in_words(name) for name in allowances)
    return [found.team, f"{found.weight:g}", *cells, found.period, found.renewal]


def quota(args: argparse.Namespace) -> int:
    head = "TEAM WEIGHT RUNNING STORED DEVICE-TIME ENERGY MONEY PERIOD RENEWS"
    with connect(args) as client:
        found = client.quotas()
    status = listing(args, found, head, map(_quota_row, found))
    for note in dict.fromkeys(note for each in found for note in each.notes):
        say(note)
    return status


def _pool_row(pool: PoolStatus) -> list[str]:
    retry = f"; trying again in {format_seconds(pool.retry_in_s)}" if pool.retry_in_s else ""
    return [
        pool.name,
        pool.partition,
        f"{format_money(pool.price_per_hour, pool.currency)}/h",
        f"{pool.wanted} of {pool.max_agents}",
        *map(str, (pool.starting, pool.ready, pool.revocations)),
        *(
            format_seconds(seconds) if seconds else ""
            for seconds in (pool.start_up_s, pool.lifetime_s)
        ),
        format_money(pool.money, pool.currency),
        pool.reason + retry,
    ]


def pools(args: argparse.Namespace) -> int:
    head = "POOL PARTITION PRICE WANTED STARTING READY REVOKED START-UP LIFETIME SPENT REASON"
    with connect(args) as client:
        found = client.pools()
    return listing(args, found, head, map(_pool_row, found))
