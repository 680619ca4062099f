"""Checks every sketch on this host, tunes models, and times them beside torch."""

import argparse
import contextlib
import importlib.util
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from benchmarks.gpu_check.host import results as r
from benchmarks.gpu_check.host.report import Report
from benchmarks.gpu_check.host.sanitizing import MEMCHECK, RACECHECK
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.plan import Plan
from trimfleet.agent.devices import discover_cpu
from trimfleet.agent.gpus import configured_cards
from trimfleet.core.device import Device

_SHORTEST_S = 15
# A stage starts no more work so long before it is killed.
_FINISHING_S = 5
# A peer that was too slow so often is not started again.
_MOST_LATE = 2
_REPORTING_S, _MOST_LOGGED_BYTES = 2, 2**18


@dataclass(frozen=True)
class _Planned:
    """A stage to come. It takes at most `share` of the visit, so a hang leaves time for others."""

    name: str
    module: str
    share: float
    suite: int = 0
    option: str = ""


def _stages(plan: Plan) -> list[_Planned]:
    """The most valuable first."""

    def tuned(suite: int) -> list[_Planned]:
        name = plan.suites[suite].name
        return [
            _Planned(f"tune {name}", "tuning", 0.1, suite),
            _Planned(f"time {name}", "race", 0.15, suite, r.EAGER),
        ]

    def compiled(suite: int) -> _Planned:
        return _Planned(f"compile {plan.suites[suite].name}", "race", 0.2, suite, r.COMPILED)

    def sanitized(tool: str) -> list[_Planned]:
        return [_Planned(tool, "sanitizing", 0.15, option=tool)] if plan.device.gpu else []

    leading, others = range(plan.leading), range(plan.leading, len(plan.suites))
    half = math.ceil(plan.leading / 2)
    return [
        _Planned("first kernels", "first_kernels", 0.15),
        _Planned("sketches", "sketches", 0.25),
        *(stage for suite in leading for stage in tuned(suite)),
        *sanitized(MEMCHECK),
        *map(compiled, leading[:half]),
        *sanitized(RACECHECK),
        *map(compiled, leading[half:]),
        *(stage for suite in others for stage in tuned(suite)),
        *map(compiled, others),
    ]


def _device_here(packed: Device) -> tuple[Device, bool, str]:
    """The device to use, whether other processes hold it, and its description."""
    host = discover_cpu()
    if packed.gpu is None:
        device = replace(host, threads=packed.threads, compiler=packed.compiler)
        return device, False, f"{host.cpu.model}, threads: {packed.threads}"
    found = configured_cards(None)
    if not (fitting := [card for card in found.cards if card.gpu.arch == packed.gpu.arch]):
        here = "; ".join(
            [*(f"{c.gpu.model} is {c.gpu.arch}" for c in found.cards), *found.problems]
        )
        sys.exit(f"no GPU here is {packed.gpu.arch} ({here}). Pack again with another TARGET.")
    card = min(fitting, key=lambda card: len(card.processes() or ()))
    device = Device(card.uuid, host.cpu, host.cores, 1, packed.compiler, card.gpu)
    shared = bool(card.processes())
    described = f"{card.gpu.model}, driver {found.driver}"
    return device, shared, f"{described}, shared with other processes" if shared else described


def _without_peer(peer: str, results: r.Results) -> str:
    """Why it is not worth starting, if so."""
    if importlib.util.find_spec("torch") is None:
        return "this Python has no torch"
    late = sum(isinstance(each, r.Absent) and each.slow == peer for each in results.findings())
    return f"{peer} was too slow in earlier stages" if late >= _MOST_LATE else ""


def _perform(stage: Stage, module: str, limit_s: float) -> None:
    """Whatever becomes of the stage, none of its processes is left, and its output is logged."""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{stage.scratch}/inductor"}
    if stage.device.gpu:
        environment["CUDA_VISIBLE_DEVICES"] = stage.device.id
    with tempfile.TemporaryFile("a+b") as output:
        process = subprocess.Popen(
            stage.command(module),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_LOGGED_BYTES))
        said = output.read().decode(errors="replace")
    with open(Path(stage.out, r.LOG), "a", encoding="utf-8") as log:
        log.write(f"--- {stage.name}\n{said}")
    if status is None:
        stage.problem(f"it was killed after {limit_s:.0f} s")
    elif status:
        stage.problem(f"it ended with status {status}: {''.join(said.strip().splitlines()[-1:])}")


def _take_turn(stage: Stage, module: str, limit_s: float) -> None:
    if limit_s < _SHORTEST_S:
        report = stage.problem if module == "sketches" else stage.absent
        report("no time was left")
        return
    if module == "race" and (reason := _without_peer(stage.option, stage.results)):
        stage.absent(reason)
        if stage.option == r.COMPILED:
            return
        stage.option = ""
    began = time.monotonic()
    _perform(stage, module, limit_s)
    stage.results.add(r.Finished(stage.name, seconds := round(time.monotonic() - began, 1)))
    print(f"{stage.name}: {seconds} s", file=sys.stderr)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 gpu-check", description=__doc__)
    add = parser.add_argument
    default = os.environ.get("OUT") or "gpu-check-results"
    add("out", nargs="?", type=Path, default=default, help="default: $OUT, or gpu-check-results")
    add("--minutes", type=float, default=9, help="it ends within this time (default: 9)")
    add("--only", action="append", help="run only the stages with this text in their names")
    args = parser.parse_args()
    if not 0.5 <= args.minutes < math.inf:
        parser.error("--minutes must be 0.5 or more")
    return args


def _chosen(plan: Plan, only: list[str] | None) -> list[_Planned]:
    """The first stage always runs, since the others rest on it."""
    first, *others = _stages(plan)
    for text in only or ():
        if not any(text in each.name for each in (first, *others)):
            sys.exit(f"no stage has {text!r} in its name: {'; '.join(x.name for x in others)}")
    return [first, *(x for x in others if not only or any(text in x.name for text in only))]


def main() -> int:
    args, plan = _arguments(), Plan.read()
    end = time.monotonic() + 60 * args.minutes - _REPORTING_S
    stages, results = _chosen(plan, args.only), r.Results(args.out.absolute())
    device, shared, described = _device_here(plan.device)
    try:
        results.clear()
    except OSError as error:
        sys.exit(f"cannot write to {args.out}: {error.strerror}. Name another folder.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the stage is ended too.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for each in stages:
            began = time.monotonic()
            limit_s = min(end - began, max(_SHORTEST_S, each.share * 60 * args.minutes))
            stop_at, out = began + limit_s - _FINISHING_S, str(results.folder)
            stage = Stage(each.name, device, shared, out, scratch, stop_at, each.suite, each.option)
            _take_turn(stage, each.module, limit_s)
            found = Report(plan, described, results.findings())
            (results.folder / r.REPORT).write_text(f"{found}\n", "utf-8")
    print(found)
    return 0 if found.ok else 1


if __name__ == "__main__":
    sys.exit(main())
