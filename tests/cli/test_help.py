import shlex
import subprocess
import sys

import pytest

from support import programs
from trimfleet.cli.arguments.common import every_parser
from trimfleet.cli.main import main
from trimfleet.cli.parser import parser


def test_every_flag_has_help():
    bare = [
        f"{command.prog} {action.dest}"
        for command in every_parser(parser())
        for action in command._actions
        if action.option_strings and not (action.help or action.choices)
    ]
    assert bare == []


def test_the_examples_in_the_help_are_valid():
    (tune,) = (each for each in every_parser(parser()) if each.prog == "trimfleet tune")
    text = tune.format_help()
    examples = [line for line in text.splitlines() if line.startswith("  trimfleet ")]
    assert {parser().parse_args(shlex.split(line)[1:]).verb for line in examples} == {"tune"}
    assert "3 the model was written, but it misses --require-speedup" in text


def test_help_loads_nothing_heavy():
    code = """
import sys
from trimfleet.cli.arguments.common import every_parser
from trimfleet.cli.parser import parser
[each.format_help() for each in every_parser(parser())]
print({"grpc", "numpy", "onnx", "rich", "shtab", "torch", "tvm"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["tun"], ["tune"]),
        (["tune", "--req"], ["--require-speedup"]),
        (["tune", "--objective", "e"], ["edp", "energy"]),
        (["tune", "mo"], ["model.onnx", "more"]),
        (["tune", "model.onnx", "--out", "mo"], ["more"]),
        (["records", "ex"], ["export"]),
    ],
)
def test_bash_completes(words, offered, tmp_path, capsys):
    programs.require("bash")
    (tmp_path / "model.onnx").touch()
    (tmp_path / "more").mkdir()
    assert main(["completion", "bash"]) == 0
    script = f"""{capsys.readouterr().out}
COMP_WORDS=(trimfleet {shlex.join(words)}) COMP_CWORD={len(words)}
[[ $(complete -p trimfleet) =~ -F\\ ([^ ]+) ]] && "${{BASH_REMATCH[1]}}"
echo "${{COMPREPLY[@]}}"
"""
    assert sorted(programs.run("bash", input=script, cwd=tmp_path).stdout.split()) == offered


@pytest.mark.parametrize(("shell", "sign"), [("zsh", "#compdef trimfleet"), ("tcsh", "complete ")])
def test_other_shells_get_their_scripts(shell, sign, capsys):
    assert main(["completion", shell]) == 0
    script = capsys.readouterr().out
    assert sign in script
    assert "require-speedup" in script
