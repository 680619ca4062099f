import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from trimfleet.client.delivery.destination import OURS, check_destination, staging
from trimfleet.compiler.toolchain import RUNTIME_SOURCE
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import FORMAT


def deliver(folder, text, fail=False):
    with staging(folder) as stage:
        for name in OURS:
            (stage / name).write_text(json.dumps({"format": FORMAT, "text": text}))
            if fail:
                raise OSError("disk full")


def texts(folder):
    return {json.loads((folder / name).read_text())["text"] for name in OURS}


def test_a_model_replaces_a_model_whole_or_not_at_all(tmp_path):
    out = tmp_path / "deep/out"
    deliver(out, "first")
    deliver(out, "second")
    with pytest.raises(OSError):
        deliver(out, "third", fail=True)
    assert texts(out) == {"second"}
    assert [entry.name for entry in out.parent.iterdir()] == ["out"]


def test_the_users_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    deliver(tmp_path, "first")
    deliver(tmp_path, "second")
    assert texts(tmp_path) == {"second"}
    assert {entry.name for entry in tmp_path.iterdir()} == {*OURS, "notes.txt"}


@pytest.mark.parametrize("name", OURS)
def test_a_file_that_is_not_ours_is_never_replaced(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(BadInputError, match=name):
        deliver(tmp_path, "first")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize("mine", [False, True])
def test_a_header_of_the_users_stays_and_ours_takes_another_name(tmp_path, mine):
    header = (RUNTIME_SOURCE / "model.h").read_text()
    deliver(tmp_path, "first")
    if mine:
        (tmp_path / "model.h").write_text("mine")
    for _ in range(2):
        with staging(tmp_path) as stage:
            (stage / "model.h").write_text(header)
    headers = {path.name: path.read_text() for path in tmp_path.glob("*.h")}
    assert headers == (
        {"model.h": "mine", "trimfleet_model.h": header} if mine else {"model.h": header}
    )
    deliver(tmp_path, "of format 1")
    assert [path.read_text() for path in tmp_path.glob("*.h")] == (["mine"] if mine else [])


def test_a_link_and_the_working_folder_stay_what_they_are(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    deliver(tmp_path / "link", "first")
    assert (tmp_path / "link").is_symlink()
    assert texts(type(tmp_path)(".")) == {"first"}


@pytest.mark.parametrize("beside", [[], ["notes.txt"]])
def test_writers_that_finish_together_leave_one_whole_model(tmp_path, beside):
    together = threading.Barrier(4, timeout=30)

    def write(folder, text):
        with staging(folder) as stage:
            for name in OURS:
                (stage / name).write_text(json.dumps({"format": FORMAT, "text": text}))
            together.wait()

    for out in (tmp_path / str(number) for number in range(10)):
        for name in beside:
            out.mkdir()
            (out / name).write_text("mine")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, [out] * 4, "abcd"))
        assert len(texts(out)) == 1
        assert {entry.name for entry in out.iterdir()} == {*OURS, *beside}
    assert len(list(tmp_path.iterdir())) == 10


def test_a_writer_waits_for_another_process(tmp_path):
    with subprocess.Popen(
        ["flock", tmp_path, "sh", "-c", "echo; sleep 0.3; ls $0", tmp_path], stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        deliver(tmp_path / "out", "first")
        assert other.stdout.read() == b""


def test_checking_leaves_nothing(tmp_path):
    check_destination(tmp_path / "a/b")
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_writer_left_is_cleared(tmp_path):
    killed = f"""
import os, pathlib, trimfleet.client.delivery.destination as d
with d.staging(pathlib.Path({str(tmp_path / "out")!r})): os._exit(0)"""
    subprocess.run([sys.executable, "-P", "-c", killed], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    deliver(tmp_path / "out", "first")
    assert [entry.name for entry in tmp_path.iterdir()] == ["out"]


def test_too_long_a_name_is_refused_at_once(tmp_path):
    with pytest.raises(BadInputError, match="too long"):
        check_destination(tmp_path / ("x" * 300))
