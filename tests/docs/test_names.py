"""Whatever a page names exists: commands, flags, keys, imports, targets, files and headings."""

import argparse
import ast
import os
import pkgutil
import re
import tomllib

import pytest

from support import manual, reference
from support.manual import PAGES, ROOT
from trimfleet.agent.config import AgentConfig
from trimfleet.cli.arguments.common import every_parser
from trimfleet.cli.commands.tuning.job_file import read_job_file
from trimfleet.cli.parser import parser
from trimfleet.core.text.config import read_toml
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.server.daemon.config import ServerConfig

COMMANDS = {each.prog: each for each in every_parser(parser())}
FLAGS = {flag for each in COMMANDS.values() for flag in each._option_string_actions}
every_page = pytest.mark.parametrize("page", PAGES)


def flags_in(text):
    return set(re.findall(r"(?<![\w=-])--[a-z][a-z-]*", text))


def has_steps(command):
    return any(isinstance(action, argparse._SubParsersAction) for action in command._actions)


def command_in(span):
    """The parser that a span such as `trimfleet store gc --dry-run` or `store gc` names."""
    words = span.removeprefix("trimfleet ").split()
    if span.startswith("trimfleet ") or f"trimfleet {words[0]}" in COMMANDS:
        command = COMMANDS["trimfleet"]
        while has_steps(command) and words and words[0][0].isalpha():
            name = f"{command.prog} {words.pop(0)}"
            assert name in COMMANDS, f"`{span}` names no command"
            command = COMMANDS[name]
        return command
    return None


@every_page
def test_commands_in_blocks_parse(page):
    for arguments in manual.commands(page):
        args = parser().parse_args(arguments)
        assert args.run, arguments
        # argparse would also take the start of a flag's name.
        known = command_in(" ".join(arguments))._option_string_actions
        assert flags_in(" ".join(arguments)) <= known.keys()


@every_page
def test_commands_and_flags_in_text_exist(page):
    for span in manual.spans(page):
        if command := command_in(span):
            assert flags_in(span) <= command._option_string_actions.keys(), span
        elif span.startswith("--"):
            assert flags_in(span) <= FLAGS, span


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_current(page):
    assert (ROOT / page).read_text("utf-8") == reference.PAGES[page](), "Run: make reference"


def test_the_reference_has_every_command_and_flag():
    text = reference.commands_page()
    assert [prog for prog in COMMANDS if f"## {prog}\n" not in text] == []
    assert FLAGS - flags_in(text) == {"-h"}


def test_every_argument_has_help():
    groups = {prog: reference.argument_groups(command) for prog, command in COMMANDS.items()}
    rows = ((prog, row) for prog in groups for *_, rows in groups[prog] for row in rows)
    assert [(prog, written) for prog, (written, meaning) in rows if not meaning] == []


@every_page
def test_toml_blocks_load(page, tmp_path):
    for text in manual.blocks(page, "toml"):
        (path := tmp_path / "block.toml").write_text(text)
        keys = tomllib.loads(text).keys()
        if page == "docs/server.md":
            read_toml(ServerConfig, path).validate()
        elif "model" in keys:
            assert read_job_file(path).model
        else:
            kind = SchedulerConfig if keys <= {*SchedulerConfig.__struct_fields__} else AgentConfig
            path.write_text(text if "listen" in keys else f'listen = "127.0.0.1:7410"\n{text}')
            read_toml(kind, path).validate()


def test_the_reference_has_every_config_key():
    kinds = reference.TABLES.values()
    keys = {key for kind in kinds for key in kind.__struct_fields__}
    assert set(manual.first_column("docs/config.md", "key")) == keys


@every_page
def test_python_blocks_compile_and_dotted_names_resolve(page):
    names = [
        found[0]
        for span in manual.spans(page)
        if (found := re.match(r"trimfleet(\.\w+)+(?=\(|$)", span))
    ]
    for text in manual.blocks(page, "python"):
        compile(text, page, "exec")
        names += [
            f"{node.module}.{alias.name}"
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("trimfleet")
            for alias in node.names
        ]
    for name in names:
        assert pkgutil.resolve_name(name) is not None


@every_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    modules = pkgutil.iter_modules([str(ROOT / "benchmarks")])
    targets |= {f"bench-{each.name.replace('_', '-')}" for each in modules}
    lines = manual.shell_lines(page) + [span.split() for span in manual.spans(page)]
    assert {line[1] for line in lines if line[0] == "make" and line[1:]} <= targets


@every_page
def test_paths_in_the_repository_exist(page):
    folders = [each.name for each in ROOT.iterdir() if each.is_dir() and each.name != "build"]
    words = [word for line in manual.shell_lines(page) for word in line] + manual.spans(page)
    paths = [word for word in words if re.fullmatch(r"[\w.-]+/[\w./*-]*", word)]
    paths = [path for path in paths if path.partition("/")[0] in folders]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@every_page
def test_links_resolve(page):
    broken = []
    for link in manual.links(page):
        if not link.startswith(("http:", "https:")):
            name, _, anchor = link.partition("#")
            target = os.path.normpath(os.path.join(os.path.dirname(page), name)) if name else page
            if not (ROOT / target).exists() or anchor and anchor not in manual.anchors(target):
                broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in manual.links("README.md")}
    assert {page for page in PAGES if page.startswith("docs/")} <= listed
