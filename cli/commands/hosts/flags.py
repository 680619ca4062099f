"""The flags of the daemons, and of the commands that set a host up."""

from typing import Any

from trimfleet.cli.arguments.common import add_command, add_daemon_settings, add_state
from trimfleet.cli.arguments.values import LABELS, checked, path, whole
from trimfleet.core.text import units


def _add_places(add: Any) -> None:
    add(
        "--store",
        metavar="URL",
        help="postgresql://USER@HOST/DATABASE; default: SQLite, in --state",
    )
    add(
        "--blobs",
        type=path,
        metavar="DIR",
        help="the folder for models and results, which all schedulers of a --store share",
    )


def add_hosts(commands: Any) -> None:
    def daemon(name: str, summary: str) -> Any:
        more = "Flags replace the config file's values. SIGTERM waits for work in progress."
        command = add_command(commands, name, f"hosts.daemons:{name}", summary, more)
        add = command.add_argument
        add("--listen", metavar="ADDRESS", help="HOST:PORT or unix:PATH")
        add_state(command)
        add_daemon_settings(command)
        return add

    addresses = {"action": "append", "default": [], "metavar": "ADDRESS"}
    add = daemon("scheduler", "run the scheduler")
    add("--agent", **addresses, help="an agent to dial; repeat")
    _add_places(add)
    add("--http", metavar="ADDRESS|off", help="the live page and /metrics; default: 127.0.0.1:7480")
    add = daemon("agent", "run an agent")
    add("--scheduler", **addresses, help="a scheduler to register with; repeat")
    add("--metrics", metavar="ADDRESS|off", help="serve Prometheus metrics; default: off")
    add("--name", help="default: the host's name and the port")
    add("--label", **LABELS, help="for jobs to select by; repeat for several")
    add(
        "--cores",
        type=checked(units.parse_cores),
        metavar="0-3,8",
        help="the cores to use; default: all",
    )
    summary = "restore the CPU and GPU clocks that a killed agent left changed"
    restore = add_command(commands, "restore-clocks", "hosts.daemons:restore_clocks", summary)
    restore.add_argument("--config", type=path, metavar="FILE", help="that agent's config")
    add_state(restore)
    doctor = add_command(
        commands,
        "doctor",
        "hosts.doctor:run",
        "say what this host can build, run, meter and isolate",
    )
    doctor.add_argument("--config", type=path, metavar="FILE", help="an agent's config")
    add_state(doctor)
    doctor.add_argument("--json", action="store_true", help="print one JSON object a line")


def add_store(commands: Any) -> None:
    store = add_command(
        commands, "store", "", "back a scheduler's store up, move it, or free space"
    )
    steps = store.add_subparsers(required=True, metavar="STEP")

    def step(name: str, summary: str, more: str) -> Any:
        command = add_command(steps, name, f"hosts.store:{name}", summary, more)
        add_state(command)
        _add_places(add := command.add_argument)
        add(
            "--config",
            type=path,
            metavar="FILE",
            help="the scheduler's config, in place of --state, --store and --blobs",
        )
        add("--json", action="store_true", help="print one JSON object")
        return add

    add = step(
        "backup", "copy the store and its blobs to a new folder", "Schedulers may keep running."
    )
    add(
        "folder",
        type=path,
        metavar="DIR",
        help="the new folder; give it as --state to run a scheduler on it, or to copy from it",
    )
    add = step("copy", "copy the store and its blobs to PostgreSQL", "Stop its schedulers first.")
    add(
        "--to",
        required=True,
        metavar="URL",
        help="an empty database, as postgresql://USER@HOST/NAME",
    )
    add("--to-blobs", type=path, required=True, metavar="DIR", help="the new schedulers' --blobs")
    add = step("gc", "delete the blobs that no job needs", "Schedulers may keep running.")
    add(
        "--older-than",
        type=checked(units.parse_seconds),
        metavar="90d",
        help="also the tuned models of ended jobs of this age; their trials stay",
    )
    add(
        "--unknown",
        action="store_true",
        help="also the blobs of jobs that this store lacks, as after restoring a backup",
    )
    add("--dry-run", action="store_true", help="only count them")


def add_certs(commands: Any) -> None:
    certs = add_command(commands, "certs", "", "make a CA and certificates for mutual TLS")
    steps = certs.add_subparsers(required=True, metavar="STEP")
    add = add_command(steps, "init", "hosts.certs:init", "make a CA").add_argument
    add("ca", type=path, metavar="CA_DIR", help="the folder of the CA's certificate and key")
    add("--days", type=whole(1, 36_500), default=3650, help="how long it lasts; default: 3650")
    issue = add_command(steps, "issue", "hosts.certs:issue", "issue or renew a certificate")
    add = issue.add_argument
    add("ca", type=path, metavar="CA_DIR", help="the folder of the CA's certificate and key")
    add(
        "role",
        choices=("agent", "scheduler", "server", "user", "admin"),
        help="what its holder may do",
    )
    add("name", metavar="NAME", help="its holder")
    add("--host", action="append", default=[], help="a name or IP at which a daemon is reached")
    add("--out", type=path, required=True, metavar="DIR", help="the folder for the three files")
    add("--days", type=whole(1, 36_500), default=365, help="how long it lasts; default: 365")
    add = issue.add_mutually_exclusive_group().add_argument
    add("--team", action="append", default=[], help="a user's team. A renewal keeps the last one")
    add("--no-team", action="store_true", help="renew without the team that the holder had")
    summary = "pack a user's certificate for a browser, to open the live page"
    add = add_command(steps, "browser", "hosts.certs:browser", summary).add_argument
    add("folder", type=path, metavar="DIR", help="the folder that `certs issue` wrote")
