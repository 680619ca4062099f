"""How busy one scheduler keeps many agents, and whether its memory stays flat meanwhile.

The agents replay a ResNet-18 job's trials. They all live in this process, on the same cores as
the scheduler.
"""

import asyncio
import contextlib
import functools
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import psutil

from benchmarks import harness, postgres
from benchmarks.daemons import Daemon, layers
from benchmarks.paths import RESULTS_DIR, model_path
from benchmarks.replay import Recording, ReplayAgent
from trimfleet.client import JobState
from trimfleet.core.model import SpaceKind
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Trial

_LOOK_EVERY_S, _IDLE_S = 1.0, 10


@dataclass(frozen=True)
class Case:
    agents: int
    trial_s: float
    trials: int
    jobs_at_once: int
    on_postgres: bool = False


CASES = {
    "sqlite": Case(64, 0.25, 50_000, 24),
    "postgresql": Case(64, 0.25, 20_000, 24, on_postgres=True),
    "thousand": Case(1000, 4.0, 40_000, 200, on_postgres=True),
}


def recording() -> Recording:
    path = RESULTS_DIR / "resnet18-recording.json"
    if not path.exists():
        from trimfleet.agent.devices import discover_cpu
        from trimfleet.compiler.lowered import Lowered
        from trimfleet.compiler.lowering import lower
        from trimfleet.compiler.target import Target

        lines = (harness.tune("resnet18")[0] / "trials.jsonl").read_bytes().splitlines()
        target = Target.of(discover_cpu().cpu, harness.THREADS)
        with tempfile.TemporaryDirectory() as folder:
            lower(model_path("resnet18"), (), target, Path(folder))
            analysis = Lowered.read(Path(folder)).analysis(target, SpaceKind.OWN)
        trials = (msgspec.json.decode(line, type=Trial) for line in lines)
        path.write_bytes(msgspec.json.encode(Recording.of(analysis, trials)))
    return msgspec.json.decode(path.read_bytes(), type=Recording)


def drive(
    scheduler: Daemon, folder: Path, case: Case, rows: Callable[[str], Any]
) -> harness.Figures:
    """Utilisation counts only committed trials, from the first submission on."""
    process = psutil.Process(scheduler.process.pid)
    with scheduler.ready_client(case.agents) as client:
        idle_s = sum(process.cpu_times()[:2])
        time.sleep(_IDLE_S)
        began, began_cpu_s = time.monotonic(), sum(process.cpu_times()[:2])
        jobs, trials, memory = 0, 0, {}
        while trials < case.trials:
            running = rows("select count(*) from jobs where state = 'running'")[0][0]
            for _ in range(case.jobs_at_once - running):
                jobs += 1
                client.submit(layers(folder / "model.onnx", jobs, depth=1))
            time.sleep(_LOOK_EVERY_S)
            trials = rows("select count(*) from trials")[0][0]
            memory[min(5, 5 * trials // case.trials + 1)] = scheduler.rss_mib()
        wall_s, cpu_s = time.monotonic() - began, sum(process.cpu_times()[:2]) - began_cpu_s
        failed = len(list(client.jobs(state=JobState.FAILED)))
    size = (
        "select pg_total_relation_size('trials')"
        if case.on_postgres
        else "select sum(length(body)) from trials"
    )
    return {
        "agents": case.agents,
        "jobs": jobs,
        "failed_jobs": failed,
        "trials": trials,
        "trials_per_s": trials / wall_s,
        "utilisation": trials * case.trial_s / (case.agents * wall_s),
        "scheduler_cores": cpu_s / wall_s,
        "idle_cores": (began_cpu_s - idle_s) / _IDLE_S,
        "cpu_ms_a_trial": 1e3 * cpu_s / trials,
        "bytes_a_trial": rows(size)[0][0] / trials,
        **{f"mib_at_{20 * fifth}%": mib for fifth, mib in memory.items()},
    }


async def measure(case: Case) -> harness.Figures:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        recorded, blobs = recording(), Blobs(folder / "blobs")
        addresses = [f"unix:{folder}/agent{number}" for number in range(case.agents)]
        flags = [f"--agent={address}" for address in addresses]
        if case.on_postgres:
            url = stack.enter_context(postgres.running()).create()
            flags += [f"--store={url}", f"--blobs={folder}/shared"]
        for address in addresses:
            server = await ReplayAgent(address, recorded, case.trial_s).start(address, blobs)
            stack.push_async_callback(server.stop, None)
        scheduler = Daemon(folder, "scheduler", "scheduler", *flags).start()
        stack.callback(scheduler.kill)
        rows = (
            functools.partial(postgres.Postgres.rows, url) if case.on_postgres else scheduler.rows
        )
        return await asyncio.to_thread(drive, scheduler, folder, case, rows)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    harness.report(
        harness.run_cases("fleet", CASES, lambda name: asyncio.run(measure(CASES[name])))
    )
