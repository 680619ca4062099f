"""What reaches the terminal, a CSV file and a log, and what happens when output fails."""

import argparse
import csv
import io
import json
import os
import subprocess
import sys

import pytest

from trimfleet.cli.main import main
from trimfleet.cli.output.json_lines import print_encoded
from trimfleet.cli.output.listing import listing, write_csv
from trimfleet.cli.output.progress import say

NAME, SHOWN = "a\x1b[2J\x9b\rb", r"a\x1b[2J\x9b\rb"


def python(*args, **streams):
    command = [sys.executable, "-P", *args]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **streams)


def test_a_name_cannot_command_the_terminal(capsys, tmp_path):
    say(f"{NAME}\nforged")
    listing(argparse.Namespace(json=False), [], "NAME", [[NAME]])
    assert main(["tune", str(tmp_path / f"{NAME}\nerror: forged"), "--out", str(tmp_path)]) == 2
    out, err = capsys.readouterr()
    assert out.split() == ["NAME", SHOWN]
    assert err.splitlines()[:2] == [rf"{SHOWN}\nforged", f"error: cannot read {tmp_path}/{SHOWN}"]
    assert err.splitlines()[2].startswith("  error: forged")


def test_json_keeps_the_name_without_a_raw_control(capsys):
    print_encoded([json.dumps(NAME, ensure_ascii=False).encode()])
    assert (out := capsys.readouterr().out).isprintable() and json.loads(out) == NAME


def test_a_csv_cell_is_neither_a_formula_nor_a_control(capsys):
    write_csv(["name"], [[cell] for cell in (NAME, "=1+1", "\t@a", "\uff1d1", "süd", -1.5)])
    cells = [cell for (cell,) in csv.reader(io.StringIO(capsys.readouterr().out))]
    assert cells == ["name", SHOWN, "'=1+1", r"'\t@a", "'\uff1d1", "süd", "-1.5"]


def test_an_event_is_one_printable_line_of_the_log():
    code = (
        "import structlog; from trimfleet.daemons.systemd import configure_logs;"
        f"configure_logs('info'); structlog.get_logger().info('submitted', name={NAME!r} + '\\n')"
    )
    line = python("-c", code).stderr.removesuffix("\n")
    assert line.isprintable() and line.endswith(rf"name={SHOWN}\n")


@pytest.mark.parametrize("command", [["--version"], ["completion", "bash"]])
def test_output_that_cannot_be_written_is_one_line_of_error(command):
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full", "w") as full, open(writing, "w") as closed:
        for out, cause in ((full, "No space left on device"), (closed, "Broken pipe")):
            done = python("-m", "trimfleet.cli", *command, stdout=out)
            said = f"error: cannot write to standard output: {cause}\n"
            assert (done.returncode, done.stderr) == (1, said)
