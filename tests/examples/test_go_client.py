"""The Go client, built from proto/ alone, against a real scheduler and agent."""

import contextlib
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from support import models, programs
from support.processes import TRIMFLEET
from trimfleet.runtime import load
from trimfleet.transport import authority
from trimfleet.transport.identity import Identity, Role

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    programs.require("make", "go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    libraries = os.environ.get("GO_LIBRARIES", "/usr/share/gocode")
    if not Path(libraries, "src/google.golang.org/grpc").is_dir():
        programs.missing(f"{libraries} holds no gRPC for Go")
    folder = tmp_path_factory.mktemp("go")
    programs.run("make", "go-client", f"GO_BUILD={folder}", cwd=ROOT)
    return folder / "go-client"


def issue_certificates(folder):
    authority.create(folder / "ca", 30)
    for role in (Role.SCHEDULER, Role.AGENT, Role.USER):
        hosts = [] if role is Role.USER else ["127.0.0.1"]
        authority.issue(folder / "ca", Identity(role, "test"), hosts, 30, folder / role)


@contextlib.contextmanager
def daemon(folder, role, *flags):
    """Gives its address."""
    address = programs.free_address()
    command = (TRIMFLEET, role, "--listen", address, "--state", folder / "state", *flags)
    with programs.serving(folder / f"{role}.log", *command):
        yield address


def failure(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1, done.stderr
    return done.stderr


def test_it_tunes_a_model_over_mutual_tls(client, tmp_path):
    issue_certificates(tmp_path)
    # Over 1 MiB of weights, so that the upload and the download take several chunks.
    text = "wide (float[4,640] x) => (float[4,512] y) { y = MatMul(x, w) }"
    model, out = models.save(tmp_path / "m.onnx", text, w=(640, 512)), tmp_path / "out"
    flags = ("-tls", tmp_path / "user", "-out", out, "-trials", "2", "-patience", "0s", model)
    with (
        daemon(tmp_path, "agent", "--tls", tmp_path / "agent") as agent,
        daemon(tmp_path, "scheduler", "--tls", tmp_path / "scheduler", "--agent", agent) as address,
    ):
        assert "not a scheduler's" in failure(client, "-scheduler", agent, *flags)
        done = programs.run(client, "-scheduler", address, *flags)
    assert "done: " in done.stderr and str(out) in done.stdout
    inputs = {"x": np.random.default_rng(0).random((4, 640), np.float32)}
    expected = onnxruntime.InferenceSession(model).run(None, inputs)
    np.testing.assert_allclose(load(out).run(inputs)[0], expected[0], atol=1e-4)


def test_it_reports_a_failed_job_and_writes_nothing(client, tmp_path):
    (tmp_path / "m.onnx").write_text("not a model")
    with (
        daemon(tmp_path, "agent") as agent,
        daemon(tmp_path, "scheduler", "--agent", agent) as address,
    ):
        said = failure(client, "-scheduler", address, "-out", tmp_path / "out", tmp_path / "m.onnx")
    assert "JOB_STATE_FAILED" in said and "ONNX" in said
    assert not (tmp_path / "out").exists()
