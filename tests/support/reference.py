"""Writes the pages that list every flag and every config key. `make reference` runs it."""

import argparse
import ast
import inspect
import re
import textwrap
from pathlib import Path

import msgspec

from trimfleet.agent.config import AgentConfig
from trimfleet.cli.arguments.common import every_parser
from trimfleet.cli.parser import parser
from trimfleet.core.text.config import Bytes, ListenerConfig, Price, Seconds, Tls
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.data.teams import Team
from trimfleet.server.daemon.config import ModelConfig, ServerConfig

ROOT = Path(__file__).parents[2]
COMMANDS = """\
# Commands

Every command and flag, as `--help` gives them. `make reference` writes this page from the code.
Durations, sizes and energies need a unit, as in `90s`, `4GiB` and `20kJ`.
"""
CONFIG = """\
# Config keys

Every key of the daemons' `--config` files. `make reference` writes this page from the code.

A config is TOML, as in [systemd/](../systemd). Flags replace its values, and a wrong key or value
is named at start-up. Paths are relative to the file. Durations and sizes are strings with a unit,
as in `"90s"` and `"4GiB"`. [Job files](tuning.md#job-files) have keys of their own.
"""
TABLES = {
    "Every daemon": ListenerConfig,
    "TLS": Tls,
    "The scheduler": SchedulerConfig,
    "A team": Team,
    "A pool": Pool,
    "An agent": AgentConfig,
    "The server": ServerConfig,
    "A served model": ModelConfig,
}
UNITS = {
    Seconds: {"d": 86_400, "h": 3600, "min": 60, "s": 1},
    Bytes: {"GiB": 2**30, "MiB": 2**20, "B": 1},
}


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def as_markdown(help_text):
    return re.sub(r"(?<![\w`])(--[a-z-]+|\$[\w/]+)", r"`\1`", help_text.replace("%%", "%"))


def argument_row(action):
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    words = [*action.option_strings[-1:], *([] if action.nargs == 0 else [value])]
    written = " ".join(words) + ("..." if action.nargs in ("+", "*") else "")
    required = "; required" if action.required and action.option_strings else ""
    return f"`{written}`", as_markdown(action.help or "") + required


def argument_groups(command):
    """Each group's title, its description and its rows."""
    for group in command._action_groups:
        hidden = (argparse._HelpAction, argparse._SubParsersAction)
        rows = [argument_row(each) for each in group._group_actions if not isinstance(each, hidden)]
        if rows:
            yield group.title, group.description, rows


def command_section(command, shown):
    """`shown` has the command in which each titled group of flags first came."""
    parts = [f"## {command.prog}\n", as_markdown(" ".join(command.description.split())) + "\n"]
    own, titled, shared = [], [], []
    for title, description, rows in argument_groups(command):
        if title in ("positional arguments", "options"):
            own += rows
        elif (first := shown.setdefault(tuple(rows), command.prog)) != command.prog:
            shared.append(f"[`{first}`](#{first.replace(' ', '-')})")
        else:
            titled.append(f"**{title.capitalize()}.** {description or ''}".strip() + "\n")
            titled.append(table(["flag", "meaning"], rows))
    if own:
        parts.append(table(["argument", "meaning"], own))
    parts += titled
    parts += [
        f"It also takes the groups of flags under {each}.\n" for each in dict.fromkeys(shared)
    ]
    return "\n".join(parts)


def commands_page():
    shown = {}
    sections = [command_section(each, shown) for each in every_parser(parser())]
    return "\n".join([COMMANDS, *sections])


def docstrings(kind):
    """The string below each key that the class declares itself."""
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body
    return {
        key.target.id: " ".join(below.value.value.split())
        for key, below in zip(body, body[1:], strict=False)
        if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def default_of(field):
    value = field.default
    if field.required:
        return "required"
    if value in (msgspec.NODEFAULT, None, "", ()):
        return "none"
    if units := UNITS.get(type(value)):
        unit = next(unit for unit, size in units.items() if value % size == 0)
        return f"`{value / units[unit]:g}{unit}`"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{value:g}`" if isinstance(value, float | Price) else f"`{value}`"


def link(found):
    page, anchor = found[1], found[2] or ""
    if page == "config.md":
        return f"[below]({anchor})"
    title = (ROOT / "docs" / page).read_text("utf-8").partition("\n")[0].removeprefix("# ")
    return f"[{title}]({page}{anchor})"


def key_rows(kind):
    """The keys of a table, but for those that "Every daemon" has."""
    owners = [each for each in reversed(kind.__mro__) if each.__module__.startswith("trimfleet")]
    meanings = {key: text for owner in owners for key, text in docstrings(owner).items()}
    common = {} if kind is ListenerConfig else docstrings(ListenerConfig)
    for field in msgspec.structs.fields(kind):
        assert field.name in meanings, f"{kind.__name__}.{field.name} needs a docstring"
        if meanings[field.name] != common.get(field.name):
            meaning, _, default = meanings[field.name].partition(" Default: ")
            meaning = re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", link, meaning)
            yield f"`{field.name}`", meaning, default.removesuffix(".") or default_of(field)


def config_page():
    sections = (
        f"## {title}\n\n{table(['key', 'meaning', 'default'], key_rows(kind))}"
        for title, kind in TABLES.items()
    )
    return "\n".join([CONFIG, *sections])


PAGES = {"docs/commands.md": commands_page, "docs/config.md": config_page}

if __name__ == "__main__":
    for name, text in PAGES.items():
        (ROOT / name).write_text(text(), "utf-8")
