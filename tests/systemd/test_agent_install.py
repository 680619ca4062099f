"""An agent's host needs only trimfleet and systemd/agent-requirements.txt."""

import importlib.metadata
import os
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

from support import models, processes, programs

ROOT = Path(__file__).parents[2]
LEFT_OUT = ("torch", "sqlalchemy", "alembic", "rich", "safetensors", "threadpoolctl", "xgboost-cpu")
LEFT_OUT += ("aiohttp", "jinja2", "onnxscript", "psycopg", "pygal", "scipy", "shtab")
LEFT_OUT += ("bayesian-optimization", "scikit-learn")


def listed():
    lines = (ROOT / "systemd/agent-requirements.txt").read_text().splitlines()
    return {Requirement(line) for line in lines if line and not line.startswith("#")}


def closure(requirements):
    found, waiting = {}, list(requirements)
    while waiting:
        wanted = waiting.pop()
        if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(wanted.name)
            if distribution.name not in found:
                found[distribution.name] = distribution
                waiting += map(Requirement, distribution.requires or [])
    return found.values()


def install_agent(venv):
    """What pip would install, taken from this environment so that no index is needed."""
    programs.run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    programs.run(sys.executable, "-P", "-m", "hatchling", "build", "-twheel", "-d", venv, cwd=ROOT)
    with zipfile.ZipFile(next(venv.glob("*.whl"))) as wheel:
        wheel.extractall(packages)
    for distribution in closure(listed()):
        for file in distribution.files:
            source, target = file.locate(), packages / file
            if ".." not in file.parts and source.exists() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                try:  # Not symlinks: the sandbox would refuse to follow them out of the venv.
                    os.link(source, target)
                except OSError:
                    shutil.copy(source, target)
    return venv / "bin/python"


def test_the_list_is_the_project_s_without_the_scheduler_s_and_the_client_s():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = map(Requirement, project["dependencies"])
    assert listed() == {each for each in needed if each.name not in LEFT_OUT}


def test_an_agent_installed_from_the_list_measures(tmp_path):
    python = install_agent(tmp_path / "venv")
    finds = f"import importlib.util as u; print(*filter(u.find_spec, {(*LEFT_OUT, 'tvm')}))"
    assert programs.run(python, "-I", "-c", finds).stdout.split() == ["tvm"]

    address, model = programs.free_address(), models.one_matmul(tmp_path / "m.onnx")
    scheduler = (processes.TRIMFLEET, "scheduler", "--listen", address, "--state", tmp_path)
    agent = (python, "-I", "-m", "trimfleet.cli", "agent", "--name", "lean", "--state", tmp_path)
    with (
        programs.serving(tmp_path / "scheduler.log", *scheduler),
        programs.serving(
            tmp_path / "agent.log",
            *(*agent, "--listen", programs.free_address(), "--scheduler", address),
            env={"PATH": os.environ["PATH"]},
        ),
    ):
        flags = ("--scheduler", address, "--out", tmp_path / "out", "--trials", "2")
        programs.run(processes.TRIMFLEET, "tune", model, *flags)
    trials = processes.trials_in(tmp_path / "out")
    assert [(trial["agent"], trial["outcome"]) for trial in trials] == [("lean", "ok")] * 2
    assert all(trial["measurements"][-1]["latency_us"] > 0 for trial in trials)
