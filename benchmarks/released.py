"""Tunes a model with the last release, taken from this repository's history."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.paths import RESULTS_DIR, ROOT, TRIMFLEET, model_path
from trimfleet.core.system.host import class_prefix, cpu_model

RELEASE = "f5f47d0"  # 0.1.0


def _source() -> Path:
    folder = RESULTS_DIR / "released" / RELEASE
    if not (folder / ".src").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)
    return folder / ".src"


def under_release(command: list[str]) -> list[str]:
    """The command, with the release's `trimfleet` package in place of this one."""
    return ["env", f"PYTHONPATH={_source()}", *command]


def release_command() -> list[str]:
    """The release's `trimfleet`, to be followed by its arguments."""
    return under_release([TRIMFLEET])


def tuned_by_release(case: str, model: str, *flags: str) -> Path:
    """From an empty store. The folder is kept for this CPU, since the release does not change."""
    work = RESULTS_DIR / "released" / class_prefix(cpu_model()) / case
    if not (work / "model").exists():
        shutil.rmtree(work, ignore_errors=True)
        command = [*release_command(), "tune", str(model_path(model)), *flags]
        command += ["--out", str(work / "model"), "--state", str(work / "state")]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        shutil.rmtree(work / "state")
    return work / "model"
