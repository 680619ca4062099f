"""Lists the public names, and compares such listings. `make baseline` renews the committed one.

An entry is `subject: names`, or `callable(parameters)` with `=` after each optional one.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import re
import sys
import textwrap
import typing
from collections import defaultdict
from pathlib import Path
from unittest import mock

import msgspec
import msgspec.inspect
from prometheus_client import CollectorRegistry

from trimfleet import client
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.doctor import Finding
from trimfleet.agent.metrics import agent_registry
from trimfleet.cli import exit_status
from trimfleet.cli.arguments.common import every_parser
from trimfleet.cli.commands.history import run as history
from trimfleet.cli.commands.tuning.job_file import JobFile
from trimfleet.cli.output import summary
from trimfleet.cli.parser import parser
from trimfleet.client import results
from trimfleet.compiler import sketches, workload
from trimfleet.core.history import trial_line
from trimfleet.scheduler import tuners
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.totals import Totals
from trimfleet.scheduler.maintenance.upkeep import Copied, Freed
from trimfleet.scheduler.pages.metrics import Snapshot
from trimfleet.server import Activity
from trimfleet.server.daemon.config import ModelConfig, ServerConfig
from trimfleet.server.daemon.folders import Folders
from trimfleet.server.daemon.metrics import EngineMetrics
from trimfleet.server.protocol import tally

LISTING = Path(__file__).with_suffix(".txt")
ROOT = LISTING.parents[2]
_HEAD = "# What later releases must keep; see docs/compatibility.md. `make baseline` adds to it.\n"

MODULES = (
    "trimfleet.client",
    "trimfleet.client.results",
    "trimfleet.client.torch_module",
    "trimfleet.client.gate",
    "trimfleet.runtime",
    "trimfleet.server",
    "trimfleet.core.errors",
    "trimfleet.core.manifest",
)
"""Their `__all__` is public."""
PLUG_INS = {
    "trimfleet.scheduler.tuners": ["Tuner"],
    "trimfleet.scheduler.tuners.lattice": ["Lattice"],
    "trimfleet.scheduler.tuners.standings": ["Standings"],
    "trimfleet.core.space": ["Knob", "Sketch", "Space"],
    "trimfleet.compiler.sketches": sketches.__all__,
    "trimfleet.compiler.sketches.builder": [
        "load",
        "splat",
        "fma",
        "div",
        "mod",
        "lesser",
        "both",
        "unravel",
        "locate",
        "Register",
    ],
}
# Of a data type only the fields are public, and these.
_PROPERTIES = {
    "Arg": ["size", "dtype"],
    "Candidate": ["key"],
    "Progress": ["trials"],
    "Trial": ["latency_us"],
    "Workload": ["kind", "tensors"],
}
_KERNEL = ["workload", "target", "buffers", "loop", "when", "let", "store", "emit", "finish"]
# Classes that a user never makes, or that have more members than the manual promises.
_ONLY = {
    "EmbeddedFleet": ["address", "waited_s", "check"],
    "TunedModule": ["folder", "job", "forward", "save"],
    "Model": ["manifest", "run"],
    "LoadedModel": ["name", "manifest", "target_s", "latency_s", "most_rows", "pending"],
    "Standings": ["best", "tried", "history"],
    "Lattice": ["size", "candidate", "point", "point_at", "shuffled", "untried"],
    "Tuner": ["space", "seed", "lattice", "uses_starts", "chance", "propose"],
    "CpuSketch": [
        "name",
        "version",
        "any_workload",
        "fits",
        "knobs",
        "starts",
        "emit",
        "prepare",
        "leads",
    ],
    "Kernel": [*_KERNEL, "shared_loop", "vectors", "register", "stack", "scratch"],
    "GpuKernel": [*_KERNEL, "launch", "unrolled", "shared", "private", "barrier"],
    "Register": ["get", "set"],
}
_ONLY["GpuSketch"] = _ONLY["CpuSketch"]


def _call(subject, function):
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        if each.name != "self":
            words.append(stars + each.name + "=" * (each.default is not each.empty))
    return f"{subject}({', '.join(words)})"


def _entry(subject, names):
    return f"{subject}: {' '.join(names)}".strip()


def _has(kind, name):
    """Also if it is only declared, or set in `__init__`."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("trimfleet.")]
    return hasattr(kind, name) or any(
        name in inspect.get_annotations(each)
        or (inspect.isfunction(init := each.__init__) and name in init.__code__.co_names)
        for each in ours
    )


def is_data(kind):
    return issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind)


def members_of(kind):
    if is_data(kind) and kind.__name__ not in _ONLY:
        names = [*inspect.signature(kind).parameters, *_PROPERTIES.get(kind.__name__, ())]
    else:
        names = _ONLY.get(kind.__name__) or [name for name in dir(kind) if name[0] != "_"]
    return [name for name in names if _has(kind, name)]


def _class(subject, kind):
    if issubclass(kind, enum.Enum):
        yield _entry(subject, (f"{each.name}={each.value}" for each in kind))
    elif issubclass(kind, Exception):
        bases = [each.__name__ for each in kind.__mro__[1:-2]]
        yield _entry(subject, bases + [f"reason={kind.reason}"] if _has(kind, "reason") else bases)
    elif typing.is_typeddict(kind):
        yield _entry(subject, kind.__annotations__)
    else:
        module, _, name = subject.rpartition(".")
        made_by_users = module in ("trimfleet.client", "trimfleet.client.gate", "trimfleet.server")
        if (made_by_users and name not in (*_ONLY, "Job", "Activity")) or name in (
            "Arg",
            "Packing",
        ):
            yield _call(subject, kind)
        names = members_of(kind)
        methods = [name for name in names if inspect.isroutine(getattr(kind, name, None))]
        if attributes := [name for name in names if name not in methods]:
            yield _entry(subject, attributes)
        yield from (_call(f"{subject}.{name}", getattr(kind, name)) for name in methods)


def public_objects():
    exported = {name: importlib.import_module(name).__all__ for name in MODULES}
    return {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module, names in (exported | PLUG_INS).items()
        for name in names
    }


def _python():
    for subject, found in public_objects().items():
        if inspect.isclass(found):
            yield from _class(subject, found)
        else:
            yield _call(subject, found) if inspect.isfunction(found) else _entry(subject, [])
    # A sketch reads these from `workload.core`, and never imports them. None is given a `Generic`.
    for kind in (*typing.get_args(workload.Core), workload.Window):
        if kind is not workload.Generic:
            yield _entry(f"a workload's {kind.__name__.lower()}", kind.__struct_fields__)
    yield _entry("entry points", [tuners.GROUP])


def _commands():
    for command in every_parser(parser()):
        words = []
        for action in command._actions:
            if not isinstance(action, argparse._SubParsersAction | argparse._HelpAction):
                for name in action.option_strings or [action.metavar or action.dest.upper()]:
                    words += [f"{name}={each}" for each in action.choices or ()] or [name]
        yield _entry(command.prog, words)
    statuses = ("DONE", "FAILED", "BAD_INPUT", "TOO_SLOW", "INTERRUPTED")
    yield _entry(
        "exit status", (f"{each.lower()}={getattr(exit_status, each)}" for each in statuses)
    )


def _table(subject, table):
    yield _entry(subject, (field.encode_name for field in table.fields))
    for field in table.fields:
        inner = getattr(field.type, "item_type", field.type)
        inner = getattr(inner, "types", [inner])[0]
        if isinstance(inner, msgspec.inspect.StructType):
            yield from _table(f"{subject} [{field.encode_name}]", inner)


def _files():
    kinds = {"agent config": AgentConfig, "scheduler config": SchedulerConfig, "job file": JobFile}
    kinds["server config"] = ServerConfig
    for subject, kind in kinds.items():
        yield from _table(subject, msgspec.inspect.type_info(kind))


def _output():
    """That of the other commands is a type of `trimfleet.client.results`, or a `Job`."""
    job = client.Job("", "", results.TuneSpec(results.Source("")))
    job.result = results.Result(results.Evaluation(), results.StopReason.TIME, 1)
    yield _entry("tune --json", summary.as_json_line(job, None, Path(), None))
    what = (results.Candidate("", "", 1), results.Outcome.OK, results.Conditions(1))
    line = trial_line(results.JobTrial(1, "", results.Trial(*what, client.Limits())))
    yield _entry("trials --json", msgspec.json.decode(line))
    yield _entry("trials --csv", history._TRIAL_COLUMNS)
    for command, kind in {"doctor": Finding, "store backup": Copied, "store gc": Freed}.items():
        yield _entry(f"{command} --json", kind.__struct_fields__)


def _variables():
    sources = (path for folder in (ROOT / ".src/trimfleet").iterdir() for path in folder.rglob("*"))
    text = "".join(path.read_text() for path in sources if path.suffix == ".py")
    yield _entry("environment", sorted(set(re.findall(r'"(TRIMFLEET_[A-Z_]+)"', text))))


def _server_metrics():
    engine = mock.Mock(models={"m": mock.Mock()}, activity=lambda: Activity(0, 0, 0, 0, 1.0, 0.0))
    tally.Tally(["m"], registry := CollectorRegistry())
    Folders(engine, set(), [ModelConfig(ROOT, "m")], registry)
    return (*registry.collect(), *EngineMetrics(engine, mock.Mock()).collect())


def _metrics():
    """With one of everything, since a metric without a figure is left out."""
    streams = mock.Mock(observers=[], queued=lambda _: 0, backed_off=lambda _: 0)
    agent = agent_registry(streams, ["cpu0"], ROOT, mock.MagicMock())
    measured = results.EnergySource.MEASURED
    energy = results.Energy(results.Component.GPU, results.Phase.RUN, measured, "", 1.0)
    streams.observers[0]("cpu0", mock.Mock(cost=results.Cost(energy=(energy,))))
    totals = Totals(joules={measured: 1.0}, money=1.0)
    scheduler = Snapshot(totals, [], [], [results.PoolStatus("", "", False, 0.0, 1)])
    labels = defaultdict(set)
    for family in (*agent.collect(), *scheduler.collect(), *_server_metrics()):
        for sample in family.samples:
            if sample.name.startswith("trimfleet_") and not sample.name.endswith("_created"):
                labels[sample.name] |= sample.labels.keys()
    yield from (_entry(name, sorted(labels[name])) for name in sorted(labels))


_SECTIONS = {
    "Commands": _commands,
    "Keys of files": _files,
    "Keys of output": _output,
    "Variables": _variables,
    "Metrics, with their labels": _metrics,
    "Python": _python,
}


def listing():
    wrapper = textwrap.TextWrapper(100, subsequent_indent="    ", break_on_hyphens=False)
    return _HEAD + "".join(
        f"\n# {title}\n" + "".join(f"{wrapper.fill(entry)}\n" for entry in entries())
        for title, entries in _SECTIONS.items()
    )


def _entries(text):
    """Each one's subject, its words, and whether they are parameters."""
    for entry in text.replace("\n    ", " ").splitlines():
        if found := re.fullmatch(r"([^#:(][^:(]*)([:(])(.*?)\)?", entry):
            yield found[1], found[3].replace(",", " ").split(), found[2] == "("


def _promises(text):
    """What a caller may rely on. A parameter that may go by position is promised its place."""
    for subject, words, is_call in _entries(text):
        yield subject
        placed = words.index("*") if "*" in words else len(words) * is_call
        for place, word in enumerate(words):
            if word != "*":
                yield (said := f"{subject}: {word.removesuffix('=')}")
                if place < placed and not word.startswith("*"):
                    yield f"{said} is parameter {place + 1}"
                if word.endswith("="):
                    yield f"{said} is optional"


def lacking(text, other):
    """What `text` promises, and `other` does not."""
    return sorted(set(_promises(text)) - set(_promises(other)))


def broken(before, now):
    """What is gone, and each new parameter that an old call would lack."""
    calls = {subject: words for subject, words, is_call in _entries(before) if is_call}
    return lacking(before, now) + [
        f"{subject}: a call without {word}"
        for subject, words, is_call in _entries(now)
        if is_call and subject in calls
        for word in words
        if word.isidentifier() and not {word, f"{word}="} & set(calls[subject])
    ]


if __name__ == "__main__":
    now = listing()
    if gone := broken(LISTING.read_text() if LISTING.exists() else "", now):
        sys.exit("These are public, and must come back:\n  " + "\n  ".join(gone))
    LISTING.write_text(now)
