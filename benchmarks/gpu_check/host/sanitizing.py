"""The stage that runs the checked kernels under the tool of compute-sanitizer in its `option`."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu_check.host.results import Sanitized
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.plan import Plan

MEMCHECK, RACECHECK = "memcheck", "racecheck"
FAULTING, RUNNING, RAN = "faulting", "running:", "ran."
_TOOLKIT = "/usr/local/cuda/bin"
_PREFIX = "========="
_CLEAN = {MEMCHECK: "ERROR SUMMARY: 0 errors", RACECHECK: "RACECHECK SUMMARY: 0 hazards"}
# With padding, a small overrun cannot land in another tensor. TVM asks CUDA for things that may
# be missing, and deals with the errors.
_OPTIONS = {MEMCHECK: ("--padding", "1024", "--report-api-errors", "no"), RACECHECK: ()}
_MOST_AT_ONCE, _GRACE_S, _MOST_LOGGED = 8, 3, 20_000


def _watched(stage: Stage, program: str, tool: str, group: str) -> tuple[int | None, str]:
    """Its exit status, which is None if it had to be killed, and all that it printed."""
    command = [program, "--tool", tool, *_OPTIONS[tool], "--print-limit", "5"]
    command += ["--show-backtrace", "no", *stage.command("sanitized", group)]
    # A file, since the program under it outlives a sanitizer that is killed, and holds a pipe open.
    with tempfile.TemporaryFile("a+", errors="replace") as file:
        try:
            status = subprocess.call(
                command, stdout=file, stderr=file, timeout=stage.left_s + _GRACE_S
            )
        except subprocess.TimeoutExpired:
            status = None
        file.seek(0)
        text = file.read()
    if status != 0 or _CLEAN[tool] not in text:
        print(f"{tool} of {group}:\n{text[-_MOST_LOGGED:]}", flush=True)
    return status, text


def _complaints(text: str) -> list[str]:
    """The sanitizer's lines, less its banner and its summary."""
    lines = (
        line.removeprefix(_PREFIX).strip() for line in text.splitlines() if line.startswith(_PREFIX)
    )
    return [
        line for line in lines if line and line != "COMPUTE-SANITIZER" and "SUMMARY" not in line
    ]


def _cause(text: str) -> str:
    return " ".join(_complaints(text)[:3] or text.strip().splitlines()[-1:])[:400]


def _check_group(stage: Stage, program: str, group: str) -> None:
    if not stage.left_s:
        return
    status, text = _watched(stage, program, stage.option, group)
    if status == 0 and _CLEAN[stage.option] in text:
        stage.results.add(Sanitized(group, stage.option, text.splitlines().count(RAN), clean=True))
        return
    if complaints := _complaints(text):
        before = text.partition(complaints[0])[0]
    elif status is None:
        return  # It was cut short, and only its summary could say that kernels are clean.
    else:
        before = text
    if started := re.findall(rf"^{RUNNING} (.*)", before, re.MULTILINE):
        stage.results.add(Sanitized(group, stage.option, len(started), clean=False))
        stage.problem(f"at or just before {started[-1]}: {_cause(text)}")
    elif stage.left_s:
        stage.absent(f"no kernel of {group} ran: {_cause(text)}")


def main(stage: Stage, plan: Plan) -> None:
    path = os.pathsep.join([os.environ.get("PATH", ""), _TOOLKIT])
    if not (program := shutil.which("compute-sanitizer", path=path)):
        stage.absent("compute-sanitizer is not installed")
        return
    # Its silence means nothing unless it finds a fault that is known to be there.
    _, text = _watched(stage, program, MEMCHECK, FAULTING)
    if "Invalid __global__ write" not in text:
        stage.absent(f"compute-sanitizer does not work on this device: {_cause(text)}")
        return
    groups = sorted(plan.groups, key=lambda group: -len(plan.groups[group]))  # Most knobs first.
    with ThreadPoolExecutor(max(1, min(_MOST_AT_ONCE, len(stage.device.cores) // 2))) as threads:
        list(threads.map(lambda group: _check_group(stage, program, group), groups))
    found = (each for each in stage.results.findings() if isinstance(each, Sanitized))
    if left := len(plan.cases) - sum(each.kernels for each in found if each.tool == stage.option):
        stage.absent(f"{left} kernels were not reached")


if __name__ == "__main__":
    main(Stage.given(), Plan.read())
