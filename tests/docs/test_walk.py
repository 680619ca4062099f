"""The pages' commands and snippets, run as they are written, in one folder and on one fleet.

Only the hosts, the jobs' ids and the budgets are replaced.
"""

import contextlib
import io
import json
import re
import runpy
import sys
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from support import landscape, manual, models, processes, programs
from support.manual import ROOT
from trimfleet.cli.exit_status import DONE, TOO_SLOW
from trimfleet.cli.main import main
from trimfleet.client import Client
from trimfleet.runtime import load
from trimfleet.scheduler.tuners.standings import Standings

ARRAY = np.random.default_rng(0).standard_normal((8, 32), np.float32)
# A job of one trial shows that a line works. Later flags replace earlier ones.
SHORTENED = dict.fromkeys(("tune", "submit"), ["--trials", "1", "--retune"])
# How the lines to run begin. Each job takes seconds, so those like other tests' are only parsed.
RUN = {
    "docs/tuning.md": "tune jobs.toml|tune .* --json",
    "docs/history.md": "",
    "docs/energy.md": "",
    "docs/pools.md": "plan|pools",
}


def on_loopback(text):
    return re.sub(r"\w+\.example\.com", "127.0.0.1", text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The working folder, with the models that the pages name and the README's result."""
    folder = tmp_path_factory.mktemp("walk")
    (folder / "models").mkdir()
    for name, batch in (("model", 8), ("models/resnet50", "batch")):
        text = f"one (float[{batch},32] x) => (float[{batch},16] y) {{ y = MatMul(x, w) }}"
        models.save(folder / f"{name}.onnx", text, w=(32, 16))
    (folder / "jobs.toml").write_text(manual.block("docs/tuning.md", "toml", "[[model]]"))
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "xdg"))
        for variable in ("TRIMFLEET_SCHEDULER", "TRIMFLEET_TLS"):
            patch.delenv(variable, raising=False)
        (arguments,) = manual.commands("README.md")
        command = processes.Command(*arguments, *SHORTENED["tune"]).finish()
        assert command.status == 0, command.stderr
        yield folder


@pytest.fixture(scope="module")
def fleet(folder):
    """The daemons of fleet.md, with deployment.md's certificates. Yields their addresses."""
    certs = [each for each in manual.commands("docs/deployment.md") if each[0] == "certs"]
    certs += [each for each in manual.commands("docs/security.md") if "user" in each]
    for arguments in certs:
        assert main(list(map(on_loopback, arguments))) == 0
    places = {f"127.0.0.1:{port}": programs.free_address() for port in (7410, 7411, 7480, 7481)}
    more = {
        "scheduler": ["--tls", "certs/main", "--http", places["127.0.0.1:7480"]],
        "agent": ["--tls", "certs/node1", "--metrics", places["127.0.0.1:7481"]],
    }
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for role, *flags in manual.commands("docs/fleet.md"):
            if role in more:
                flags = [places.get(flag, flag) for flag in flags + more[role]]
                log = folder / f"{role}.log"
                stack.enter_context(programs.serving(log, processes.TRIMFLEET, role, *flags))
        patch.setenv("TRIMFLEET_SCHEDULER", places["127.0.0.1:7410"])
        patch.setenv("TRIMFLEET_TLS", str(folder / "certs/alice"))
        yield places


def run(page, starts, replaced):
    """Yields each line's words and its output, once it has succeeded."""
    lines = [each for each in manual.commands(page) if re.match(starts, " ".join(each))]
    assert lines
    for line in lines:
        words = [replaced.get(word, word) for word in line] + SHORTENED.get(line[0], [])
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = main(words)
        # So small a model need not beat ONNX Runtime.
        assert status == DONE or (status == TOO_SLOW and "--require-speedup" in words), words
        yield words, output.getvalue()


@pytest.fixture(scope="module")
def job(fleet):
    """deployment.md's first job, as the words that stand for it on the pages."""
    with Client(fleet["127.0.0.1:7410"], tls="certs/alice") as client:
        ((_, printed),) = run("docs/deployment.md", "submit", {})
        words = {"JOB": next(client.jobs()).id}
        assert words["JOB"] in printed
        assert list(run("docs/deployment.md", "agents|watch|download", words))
        (trial,) = client.trials(words["JOB"])
    return words | {"resnet18": words["JOB"], "conv3": trial.task, "17": str(trial.number)}


def assert_right(output):
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": ARRAY})
    np.testing.assert_allclose(output, expected, atol=1e-4)


@pytest.mark.parametrize("page", ["README.md", "docs/runtime.md"])
def test_the_tuned_model_is_loaded_and_run(page, folder):
    exec(manual.block(page, "python", "trimfleet.runtime"), names := {"array": ARRAY})
    assert_right(names["outputs"][0])


def test_plain_tvm_runs_it(folder):
    exec(manual.block("docs/runtime.md", "python", "VirtualMachine"), names := {"array": ARRAY})
    assert_right(names["outputs"][0].numpy())


def test_the_example_runs_it(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["run_tuned.py", "tuned"])
    runpy.run_path(str(ROOT / "examples/run_tuned.py"))
    assert capsys.readouterr().out.startswith("y: shape (8, 16)")


def test_the_files_of_the_folder_are_listed(folder):
    listed = manual.first_column("docs/runtime.md", "file")
    assert {path.name for path in Path("tuned").iterdir()} == set(listed)


@pytest.mark.parametrize("page", RUN)
def test_a_page_s_commands(page, job):
    for words, printed in run(page, RUN[page], job | {"models/*.onnx": "model.onnx"}):
        assert printed
        if words[0] == "tune":
            (manifest,) = Path(words[words.index("--out") + 1]).rglob("manifest.json")
            assert_right(load(manifest.parent).run({"x": ARRAY})[0])
        if words[0] == "tune" and "--json" in words:
            assert json.loads(printed).keys() == set(manual.first_column(page, "key"))


def test_the_python_client(fleet, tmp_path):
    text = manual.block("docs/api.md", "python", "with Client(")
    text = on_loopback(text).replace("127.0.0.1:7410", fleet["127.0.0.1:7410"])
    exec(text.replace("time_s=90", "trials=1").replace('"tuned"', repr(str(tmp_path / "out"))), {})
    assert_right(load(tmp_path / "out").run({"x": ARRAY})[0])


@pytest.mark.parametrize(("role", "port"), [("scheduler", 7480), ("agent", 7481)])
def test_the_metrics_that_are_served_are_listed(role, port, fleet, job):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{fleet[f'127.0.0.1:{port}']}/metrics", timeout=60) as reply:
        served = set(re.findall(r"^trimfleet_(\w+)", reply.read().decode(), re.MULTILINE))
    assert served
    served = {name for name in served if not name.endswith("_created")}  # Prometheus's own.
    assert served <= set(manual.spans("docs/monitoring.md"))


def test_the_tuner_of_a_package_proposes():
    exec(manual.block("docs/search.md", "python", "(Tuner)"), names := {})
    space = landscape.task().space
    proposed = names["Backwards"](space, 0).propose(Standings(), 3)
    assert len({each.key for each in proposed}) == 3
    assert all(map(space.holds, proposed))
