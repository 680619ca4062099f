"""`trimfleet agent` and `trimfleet scheduler`. An agent's host lacks the scheduler's packages."""

import argparse
import asyncio
from typing import Any

from msgspec.structs import replace

from trimfleet.cli.exit_status import DONE
from trimfleet.core.system.host import default_state
from trimfleet.core.text.config import Tls, read_config, read_toml
from trimfleet.core.text.units import counted
from trimfleet.core.text.user_text import printable
from trimfleet.daemons.lifecycle import owning
from trimfleet.daemons.systemd import configure_logs
from trimfleet.transport.identity import Role


def _flags(args: argparse.Namespace) -> dict[str, Any]:
    tls = args.tls and Tls.in_folder(args.tls)
    names = ("listen", "state", "insecure", "log_level")
    return {"tls": tls, **{name: getattr(args, name) for name in names}}


def agent(args: argparse.Namespace) -> int:
    from trimfleet.agent.config import AgentConfig
    from trimfleet.agent.daemon import serve

    own = {"name": args.name, "schedulers": tuple(args.scheduler), "cores": args.cores}
    config = read_config(AgentConfig, args.config, _flags(args) | own | {"metrics": args.metrics})
    config.labels.update(args.label)
    configure_logs(config.log_level)
    asyncio.run(serve(config))
    return DONE


def restore_clocks(args: argparse.Namespace) -> int:
    from trimfleet.agent.clocks.changes import restore_all
    from trimfleet.agent.clocks.clocks import notes_in
    from trimfleet.agent.config import AgentConfig

    config = read_toml(AgentConfig, args.config) if args.config else AgentConfig()
    folder = (args.state or config.state or default_state()) / "agent"
    notes, count = notes_in(folder), 0
    if notes.is_dir():
        with owning(replace(config, state=folder.parent), Role.AGENT):  # Not beside a living one.
            count = restore_all(notes, config.cpufreq)
    print(
        f"restored the clocks of {counted(count, 'device')}"
        if count
        else f"{printable(str(notes))} has nothing to restore"
    )
    return DONE


def scheduler(args: argparse.Namespace) -> int:
    from trimfleet.scheduler.config import SchedulerConfig
    from trimfleet.scheduler.daemon import serve

    own = {"agents": tuple(args.agent), "http": args.http, "store": args.store, "blobs": args.blobs}
    config = read_config(SchedulerConfig, args.config, _flags(args) | own)
    configure_logs(config.log_level)
    asyncio.run(serve(config))
    return DONE
