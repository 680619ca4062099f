"""Every command's flags. Imports nothing heavy."""

import argparse
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

from trimfleet.cli.values import LABELS, checked, path, whole
from trimfleet.core import units


def _add_job_flags(command: argparse.ArgumentParser) -> None:
    seconds = checked(units.parse_seconds)
    command.add_argument("models", nargs="+", type=path, metavar="MODEL", help="an ONNX file")
    add = command.add_argument_group(
        "when to stop",
        "At the first of these, or when gains end. Several models share the first four.",
    ).add_argument
    add("--time", type=seconds, metavar="90s", help="wall time, the final build included")
    add("--trials", type=whole(0), metavar="N", help="candidates to measure; 0 only builds")
    add("--energy", type=checked(units.parse_joules), metavar="20kJ", help="measured or estimated")
    add("--money", type=checked(units.parse_number), metavar="0.50", help="at the agents' prices")
    add("--goal", type=seconds, metavar="12ms", help="a latency that is good enough")
    add(
        "--inferences",
        type=checked(units.parse_count),
        metavar="20M",
        help="a model's lifetime use: stop when tuning costs more than it saves",
    )
    add(
        "--stop",
        choices=("auto", "published", "budget"),
        default="auto",
        help="when gains count as ended: by our rule, by the paper's, or never",
    )
    add(
        "--plateau",
        type=whole(1),
        metavar="N",
        help="flat epochs that end a competing job; default: 3",
    )
    add = command.add_argument_group("what to tune for").add_argument
    add(
        "--target",
        type=checked(units.parse_target),
        default="cpu",
        metavar="cpu|cuda|cuda:sm_90",
        help="default: cpu; with --trials 0 the GPU may be absent",
    )
    add("--reduced-precision", action="store_true", help="let float32 models use tensor cores")
    add(
        "--objective",
        choices=("latency", "energy", "edp"),
        default="latency",
        help="what to minimise; edp is energy times latency",
    )
    add("--threads", type=whole(1), metavar="N", help="default: every core of the device")
    add(
        "--shape",
        type=checked(units.parse_shape),
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="the sizes of an input with a symbolic shape; repeat for several",
    )
    add("--label", **LABELS, help="only agents with this label; repeat for several")
    add("--device-class", action="append", default=[], metavar="CLASS", help="repeat to fan out")
    add("--every-class", action="store_true", help="fan out to every connected class")
    add = command.add_argument_group("the search").add_argument
    add("--space", choices=("own", "metaschedule"), default="own", help="whose sketches to search")
    add(
        "--tuner",
        action="append",
        metavar="NAME",
        help="auto (the default), random, grid, genetic or annealing; several race",
    )
    add("--strategy", choices=("survey", "sequential"), default="survey", help="default: survey")
    add(
        "--patience",
        type=whole(1),
        metavar="N",
        help="sequential: trials without a gain that end a task",
    )
    add(
        "--priority",
        type=checked(units.parse_number),
        default=1.0,
        metavar="X",
        help="weight in the ranking; default: 1",
    )
    add("--filter", choices=("on", "off", "published"), default="on", help="drops cold candidates")
    add("--retune", action="store_true", help="measure afresh, and replace what is known")
    add("--seed", type=whole(0, 2**63 - 1), default=0, metavar="N", help="default: 0")
    add("--trial-timeout", type=seconds, metavar="30s", help="limit on one build or one run")
    add("--trial-memory", type=checked(units.parse_bytes), metavar="4GiB", help="likewise")


def _command(
    commands: Any, name: str, run: str, summary: str, more: str = ""
) -> argparse.ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}. {more}"
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description
    )
    command.set_defaults(run=run, verb=name)
    return command


def _add_connection(command: argparse.ArgumentParser, otherwise: str = "") -> None:
    add, variables = command.add_argument, os.environ
    add(
        "--scheduler",
        default=variables.get("TRIMFLEET_SCHEDULER"),
        metavar="ADDRESS",
        help=f"HOST:PORT or unix:PATH; default: $TRIMFLEET_SCHEDULER{otherwise}",
    )
    add(
        "--tls",
        type=path,
        default=variables.get("TRIMFLEET_TLS") or None,
        metavar="DIR",
        help="holds ca.pem, cert.pem and key.pem; default: $TRIMFLEET_TLS",
    )
    add("--json", action="store_true", help="print one JSON object a line")


def _add_state(command: argparse.ArgumentParser) -> None:
    command.add_argument("--state", type=path, metavar="DIR", help="default: the XDG state folder")


def _add_embedding(command: argparse.ArgumentParser) -> None:
    _add_state(command)
    command.add_argument(
        "--agent-config",
        type=path,
        metavar="FILE",
        help="for the embedded agent: cores, watts, prices",
    )
    _add_connection(command, ", else an embedded one")


def _add_tune(commands: Any) -> None:
    more = "Ctrl-C delivers the best so far, and the same command resumes."
    tune = _command(commands, "tune", "tune:run", "tune models, and write them to a folder", more)
    tune.add_argument(
        "--out", type=path, required=True, metavar="DIR", help="for several models, DIR/STEM each"
    )
    _add_embedding(tune)
    _add_job_flags(tune)


def _add_measure(commands: Any, name: str, summary: str) -> None:
    measure = _command(commands, name, "measure:run", summary)
    add = measure.add_argument
    add("folder", type=path, metavar="DIR")
    add("--threads", type=whole(1), metavar="N", help="default: those it was tuned for")
    add("--label", **LABELS, help="only agents with this label; repeat for several")
    add("--device-class", default="", metavar="CLASS", help="default: its own, if connected")
    _add_embedding(measure)


def _add_remote(commands: Any) -> None:
    def remote(name: str, run: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        command = _command(commands, name, f"remote:{run}", summary, more)
        _add_connection(command)
        return command

    submit = remote("submit", "submit_jobs", "start jobs on a scheduler, and return at once")
    submit.add_argument("--request-id", metavar="ID", help="given again, it returns the same jobs")
    _add_job_flags(submit)
    add = remote("jobs", "jobs", "list jobs, newest first").add_argument
    add("jobs", nargs="*", metavar="JOB", help="only these")
    add("--owner", default="", metavar="NAME")
    add("--state", choices=("running", "paused", "done", "failed", "cancelled"))
    add("--limit", type=whole(0), default=50, metavar="N", help="default: 50; 0 for all")
    for name, run, summary in (
        ("watch", "watch", "follow jobs until they end or pause"),
        ("pause", "change", "have jobs deliver their best model so far, and pause"),
        ("resume", "change", "continue paused jobs"),
        ("cancel", "change", "end jobs for good"),
    ):
        remote(name, run, summary).add_argument("jobs", nargs="+", metavar="JOB")
    add = remote("download", "download", "write a job's best model so far to a folder").add_argument
    add("job", metavar="JOB")
    add("--out", type=path, required=True, metavar="DIR")
    add = remote("rank", "rank", "show how the running jobs are ranked").add_argument
    add("--device-class", default="", metavar="CLASS", help="only those of this class")
    add("--follow", action="store_true", help="show it again at each change, until no job runs")
    remote("agents", "agents", "list agents, their devices and their state")
    add = remote("drain", "drain", "send agents no more work").add_argument
    add("agents", nargs="+", metavar="AGENT", help="a name or an address")
    add("--undo", action="store_true", help="put them back to work")


def _steps(commands: Any, name: str, summary: str) -> Callable[[str, str, str], Any]:
    """For a command on what a scheduler has learnt: a function that adds a step to it."""
    steps = _command(commands, name, "", summary).add_subparsers(required=True, metavar="STEP")

    def step(name: str, run: str, summary: str) -> Any:
        command = _command(steps, name, f"knowledge:{run}", summary)
        command.set_defaults(agent_config=None)
        _add_state(command)
        _add_connection(command, ", else an embedded one")
        return command.add_argument

    return step


def _add_records(commands: Any) -> None:
    step = _steps(commands, "records", "move trials between sites, or delete some")
    add = step("export", "export_records", "write the trials as JSON lines")
    add("file", type=path, metavar="FILE")
    add("--device-class", default="", metavar="CLASS", help="only those of this class")
    step("import", "import_records", "add exported trials")("file", type=path, metavar="FILE")
    add = step("prune", "prune_records", "delete the trials that meet every condition given")
    add("--older-than", type=checked(units.parse_seconds), metavar="90d")
    add("--agent", default="", metavar="NAME", help="measured by this agent")
    add("--dry-run", action="store_true", help="only count them")


def _add_filter(commands: Any) -> None:
    step = _steps(commands, "filter", "train, judge and move the filter of cold candidates")
    step("list", "list_filters", "list its versions")
    train = step("train", "train_filter", "train a version from the latest trials")
    train("--fresh", action="store_true", help="from nothing, instead of the version in use")
    evaluate = step("evaluate", "evaluate_filter", "compare its verdicts with the latest trials")
    export = step("export", "export_filter", "write it as safetensors")
    for add in (train, evaluate, export):
        add("--published", action="store_true", help="the filter with the paper's settings")
    for add in (evaluate, export):
        add("--version", type=whole(0), metavar="N", help="default: the one in use")
    for add in (export, step("import", "import_filter", "use an exported filter from now on")):
        add("file", type=path, metavar="FILE")


def _add_hosts(commands: Any) -> None:
    def daemon(name: str, summary: str) -> Any:
        more = "Flags replace the config file's values. SIGTERM drains."
        command = _command(commands, name, f"daemons:{name}", summary, more)
        add = command.add_argument
        add("--listen", metavar="ADDRESS", help="HOST:PORT or unix:PATH")
        _add_state(command)
        add("--config", type=path, metavar="FILE", help="TOML")
        add("--tls", type=path, metavar="DIR", help="holds ca.pem, cert.pem and key.pem")
        add("--insecure", action="store_true", help="listen beyond this host without TLS")
        add("--log-level", choices=("debug", "info", "warning", "error"))
        return add

    addresses = {"action": "append", "default": [], "metavar": "ADDRESS"}
    daemon("scheduler", "run the scheduler")(
        "--agent", **addresses, help="an agent to dial; repeat"
    )
    add = daemon("agent", "run an agent")
    add("--scheduler", **addresses, help="a scheduler to register with")
    add("--name", help="default: the host's name and the port")
    add("--label", **LABELS, help="for jobs to select by; repeat for several")
    add("--cores", type=checked(units.parse_cores), metavar="0-3,8", help="default: all")
    doctor = _command(
        commands, "doctor", "doctor:run", "say what this host can build, run, meter and isolate"
    )
    doctor.add_argument("--config", type=path, metavar="FILE", help="an agent's")
    _add_state(doctor)
    doctor.add_argument("--json", action="store_true", help="print one JSON object a line")


def _add_certs(commands: Any) -> None:
    certs = _command(commands, "certs", "", "make a CA and certificates for mutual TLS")
    steps = certs.add_subparsers(required=True, metavar="STEP")
    add = _command(steps, "init", "certs:init", "make a CA").add_argument
    add("ca", type=path, metavar="CA_DIR")
    add("--days", type=whole(1, 36_500), default=3650, help="default: 3650")
    add = _command(steps, "issue", "certs:issue", "issue or renew a certificate").add_argument
    add("ca", type=path, metavar="CA_DIR")
    add("role", choices=("agent", "scheduler", "user", "admin"))
    add("name", metavar="NAME")
    add("--host", action="append", default=[], help="a name or IP at which a daemon is reached")
    add("--out", type=path, required=True, metavar="DIR")
    add("--days", type=whole(1, 36_500), default=365, help="default: 365")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="trimfleet",
        description="Compiles and tunes ONNX models for your hardware.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 130 interrupted.",
    )
    root.add_argument(
        "--version", action="version", version=importlib.metadata.version("trimfleet")
    )
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    _add_tune(commands)
    _add_measure(commands, "measure", "report a tuned model's latency, throughput and energy")
    _add_measure(commands, "profile", "report each kernel's time, share and distance from the peak")
    _add_remote(commands)
    _add_records(commands)
    _add_filter(commands)
    _add_hosts(commands)
    _add_certs(commands)
    return root
