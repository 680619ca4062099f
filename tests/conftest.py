import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from support import models, processes
from support.programs import missing

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# By file, since the repository's root on the path would expose the source folders' bare names.
_spec = importlib.util.spec_from_file_location(
    "benchmarks", Path(__file__).parent.parent / "benchmarks/__init__.py"
)
sys.modules["benchmarks"] = importlib.util.module_from_spec(_spec)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking would compile for minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """One small model tuned by the real command: its folder, and the finished command."""
    folder = tmp_path_factory.mktemp("tuned é")
    model = models.tiny_cnn(folder / "tiny [bold].onnx")
    command = processes.tune(folder, model, "--trials", "14", "--stop", "budget").finish()
    assert command.status == 0, command.stderr
    return folder, command


@pytest.fixture(params=["thread", "address,undefined"])
def sanitiser(request, tmp_path, monkeypatch):
    """The compiler's flags. Sanitisers' fixed addresses may clash with random ones."""
    flags = (f"-fsanitize={request.param}", "-fno-sanitize-recover=all", "-g")
    (tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    built = subprocess.run(["cc", *flags, tmp_path / "empty.c", "-o", tmp_path / "empty"])
    if built.returncode or subprocess.run([tmp_path / "empty"]).returncode:
        missing(f"-fsanitize={request.param} does not work here")
    monkeypatch.setenv("ASAN_OPTIONS", "allocator_may_return_null=1")
    monkeypatch.setenv("TSAN_OPTIONS", "allocator_may_return_null=1")
    return flags


@pytest.fixture(scope="session")
def postgres():
    from benchmarks.postgres import programs, running

    if not programs():
        missing("not installed: PostgreSQL")
    with running() as server:
        yield server
