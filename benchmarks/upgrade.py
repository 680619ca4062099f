"""Runs a script for release 0.1.0 under that release, under this code, and across the upgrade."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.daemons import layers
from benchmarks.released import under_release
from trimfleet.core.manifest import VM_VERSION, read_manifest

_SCRIPT = Path(__file__).with_name("upgrade_script.py")
# Whether the release runs each of the script's two steps.
CASES = {"released": (True, True), "current": (False, False), "upgraded": (True, False)}


def measure(case: str) -> harness.Figures:
    with tempfile.TemporaryDirectory() as scratch:
        layers(Path(scratch, "model.onnx"), 0)
        layers(Path(scratch, "other.onnx"), 1)
        for step, released in zip(("begin", "go_on"), CASES[case], strict=True):
            command = [sys.executable, "-P", str(_SCRIPT), step]
            if released:
                command = under_release(command)
            subprocess.run(command, check=True, cwd=scratch)
            # Each step ends with a model of its own. Only 0.1.0 writes this format for a CPU.
            if (read_manifest(Path(scratch, "tuned")).version == VM_VERSION) != released:
                sys.exit(f"{case}: {step} was run by the wrong release")
    return {"passed": True}


if __name__ == "__main__":
    harness.report(harness.run_cases("upgrade", CASES, measure))
