"""Runs in the bundle: checks and times its kernels and its model, and prints a report."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.gpu_check.plan import MODEL, PLAN, Case, Kernel, Plan
from trimfleet.agent.gpus import Card, configured_cards
from trimfleet.agent.meters import Meter
from trimfleet.agent.meters.nvml import meter_of
from trimfleet.agent.meters.rapl import find_rapl
from trimfleet.agent.workers import protocol, steps
from trimfleet.agent.workers.client import Workers
from trimfleet.compiler.check.samples import Sample
from trimfleet.core.manifest import RUNNABLE
from trimfleet.core.trial import Limits
from trimfleet.runtime import load

_LIMITS = Limits(timeout_s=120, memory_bytes=8 * 2**30)
_SAMPLE_EVERY_S = 0.1
Row = dict[str, Any]


class Check:
    def __init__(
        self, root: Path, plan: Plan, card: Card | None, workers: Workers, scratch: Path
    ) -> None:
        self._root, self._plan, self._card = root, plan, card
        self._workers, self._scratch = workers, scratch

    async def _perform(self, step: steps.AnyStep) -> protocol.Reply:
        cores, uuid = tuple(os.sched_getaffinity(0)), self._card.uuid if self._card else ""
        return await self._workers.perform(step, cores, _LIMITS, uuid)

    async def kernel(self, case: Case, kernel: Kernel) -> Row:
        plan, built = self._plan, steps.Built(kernel.candidate, str(self._root / kernel.file))
        reference = str(self._scratch / kernel.candidate.workload)
        run = steps.Run(
            plan.cpu, plan.threads, case.definition, built, None, 0, reference, gpu=plan.gpu
        )
        reply = await self._perform(run)
        row: Row = {"case": case.name, "candidate": kernel.candidate.key, "error": reply.message}
        row["ending"] = reply.ending
        if reply.ending is protocol.Ending.DONE:
            timings = msgspec.json.decode(reply.value, type=steps.Timings)
            row.update(us=timings.measurements[-1].latency_us, **timings.resources)
        return row

    async def model(self, meters: list[Meter]) -> Row:
        plan, readings = self._plan, []
        files = {name: str(self._root / MODEL / name) for name in RUNNABLE}
        running = asyncio.ensure_future(
            self._perform(steps.Exercise(plan.cpu, plan.threads, files, gpu=plan.gpu))
        )
        while not (await asyncio.wait([running], timeout=_SAMPLE_EVERY_S))[0]:
            readings.append((time.monotonic(), [meter.read() for meter in meters]))
        reply = running.result()
        row: Row = {"case": MODEL, "candidate": "first starts", "error": reply.message}
        if reply.ending is protocol.Ending.DONE:
            done = msgspec.json.decode(reply.value, type=steps.Exercised)
            window, row["us"] = done.window, 1e3 * done.latency_ms
            inside = [(at, read) for at, read in readings if window.began <= at <= window.ended]
            steps_j = [joules for _, read in inside[1:] for joules in read]
            if any(steps_j) and None not in steps_j:
                row["watts"] = sum(filter(None, steps_j)) / (inside[-1][0] - inside[0][0])
                row["mj"] = 1e3 * row["watts"] * (window.ended - window.began) / window.runs
        return row


def _model_error(root: Path) -> str:
    """In this process, as a user would. Calls after the first replay the CUDA graph."""
    try:
        model = load(root / MODEL)
        sample = Sample.read(root / MODEL, model.manifest.inputs, model.manifest.outputs)
        for _ in range(3):
            sample.check(model.run(sample.feed))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _torch_seconds(plan: Plan) -> tuple[dict[str, float], str]:
    command = [sys.executable, "-P", "-m", "benchmarks.gpu_check.peer"]
    command += ["cuda" if plan.gpu else "cpu", str(plan.threads)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return {}, (done.stderr.strip().splitlines() or ["it crashed"])[-1]
    return json.loads(done.stdout.splitlines()[-1]), ""


def _choose_card(plan: Plan) -> tuple[Card | None, list[Meter], str]:
    """The GPU if one is needed, its meters, and why there are none."""
    if plan.gpu is None:
        rapl = find_rapl(Path("/sys/class/powercap"))
        return None, rapl.meters, rapl.problem
    found = configured_cards(None)
    if not (fitting := [card for card in found.cards if card.gpu.arch == plan.gpu.arch]):
        here = "; ".join(
            [*(f"{c.gpu.model} is {c.gpu.arch}" for c in found.cards), *found.problems]
        )
        sys.exit(f"no GPU here is {plan.gpu.arch} ({here}). Pack again with another TARGET.")
    card = min(fitting, key=lambda card: len(card.processes() or ()))
    os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
    meter, problem = meter_of(card)
    return card, [meter] if meter else [], problem


async def _measure(root: Path, plan: Plan) -> Row:
    card, meters, no_meter = _choose_card(plan)
    with tempfile.TemporaryDirectory() as folder:
        async with Workers(Path(folder), work="benchmarks.gpu_check.work") as workers:
            check = Check(root, plan, card, workers, Path(folder))
            # First, so that everything else shows that the runner has recovered.
            fault = await check.kernel(plan.faulting, plan.faulting.kernels[0])
            rows = [await check.kernel(case, each) for case in plan.cases for each in case.kernels]
            rows.append(await check.model(meters))
    theirs, no_torch = _torch_seconds(plan)
    rows[-1]["error"] = rows[-1]["error"] or _model_error(root)
    for row in rows:
        row["torch_us"] = 1e6 * theirs[row["case"]] if row["case"] in theirs else None
    return {
        "device": f"{card.gpu.model}, {card.gpu.arch}" if card else f"CPU, threads: {plan.threads}",
        "ok": fault["ending"] is protocol.Ending.FAILED and not any(row["error"] for row in rows),
        "fault": fault["error"],
        "no_meter": no_meter,
        "no_torch": no_torch,
        "rows": rows,
    }


def _print(report: Row) -> None:
    print(report["device"], f"\n{'':30}{'ours, us':>10}{'torch, us':>10}{'spills':>8}  candidate")
    for row in report["rows"]:
        times = "".join(
            f"{row[k]:10.1f}" if row.get(k) else f"{'-':>10}" for k in ("us", "torch_us")
        )
        print(f"{row['case']:30}{times}{row.get('spill_store_bytes', '-'):>8}  {row['candidate']}")
        if row["error"]:
            print(f"    FAILED: {row['error']}")
    model = report["rows"][-1]
    energy = f"unavailable ({report['no_meter'] or 'the meter gave no figure'})"
    if "mj" in model:
        energy = f"{model['mj']:.3g} mJ an inference, at {model['watts']:.0f} W, measured"
    print(f"energy: {energy}")
    print(f"torch: {report['no_torch'] or 'float32 without TF32, or float16 where named'}")
    print(f"the faulting kernel: {report['fault'] or 'FAILED to fault'}")
    print("every output is right" if report["ok"] else "FAILED")
    print(json.dumps(report))


if __name__ == "__main__":
    bundle = Path(sys.argv[1])
    found = asyncio.run(
        _measure(bundle, msgspec.json.decode((bundle / PLAN).read_bytes(), type=Plan))
    )
    _print(found)
    sys.exit(0 if found["ok"] else 1)
