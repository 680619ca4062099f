"""Kills, freezes and cuts off real daemons in mid-batch, and spoils their files.

Checks that no result is wrong, and that nothing is lost. `ONLY=20` injects only 20 faults.
"""

import asyncio
import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.chaos_jobs import TRIALS, JobStream
from benchmarks.daemons import Daemon
from benchmarks.damage import WAYS, files_in, spoil
from trimfleet.client import Client, Job, JobState
from trimfleet.core.errors import NotFoundError
from trimfleet.core.system.blobs import blobs_in

KINDS = (
    *("kill agent", "freeze agent", "cut agent off", "kill scheduler"),
    *(f"{way} cache entries" for way in WAYS),
    *("delete cache", "spoil scheduler's blobs"),
)
FAULTS = 300
_PATIENCE_S = 180
# Short faults pass unnoticed; the longest outlasts the scheduler's patience with a silent agent.
_FAULT_S = (0.3, 1.0, 2.0, 6.0, 12.0)


class Wire:
    """Relays a Unix socket. While cut it passes nothing, as a dead link would, and then resets."""

    def __init__(self, near: Path, far: Path) -> None:
        self.address, self._far, self._cut = f"unix:{near}", far, False
        self._writers: set[asyncio.StreamWriter] = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_unix_server(self._relay, near))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if not self._cut:
                    writer.write(data)
                    await writer.drain()
        self._writers.discard(writer)
        writer.close()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_unix_connection(self._far)
        except OSError:
            writer.close()
            return
        await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    def cut_for(self, seconds: float) -> None:
        def mend() -> None:
            for writer in list(self._writers):
                writer.transport.abort()
            self._cut = False

        self._cut = True
        time.sleep(seconds)
        self._loop.call_soon_threadsafe(mend)


class Chaos:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.random = folder, random.Random(seed)
        cores = sorted(os.sched_getaffinity(0))
        (config := folder / "agent.toml").write_text("watts_per_core = 8.0\n")  # For throttling.
        # A core each: a frozen agent keeps the lock on its own.
        self.agents = [
            Daemon(folder, "agent", f"agent{n}", f"--cores={core}", f"--config={config}")
            for n, core in enumerate((cores[0], cores[-1]))
        ]
        self.wires = [
            Wire(folder / f"wire{n}", Path(a.address[5:])) for n, a in enumerate(self.agents)
        ]
        self.scheduler = Daemon(
            folder, "scheduler", "scheduler", *(f"--agent={w.address}" for w in self.wires)
        )
        self.daemons = [*self.agents, self.scheduler]
        self.client = Client(self.scheduler.address, patience_s=_PATIENCE_S)
        self.stream = JobStream(self.client, folder)
        self.verdicts: dict[str, bool | None] = {}
        self.faults_met = Counter[str]()
        """By kind of job: the faults that came while one was running."""
        self.seen: set[tuple[object, ...]] = set()
        self.spoilt_files = 0
        self.repeats: list[Job] = []
        self.spoilt_blobs: set[str] = set()

    def _until(self, found: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + _PATIENCE_S
        while not (value := found()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the fleet is stuck: {list(self.client.jobs())[:2]}")
            time.sleep(0.05)
        return value

    def _running(self) -> list[Job]:
        return list(self.client.jobs(state=JobState.RUNNING))

    def _busy_agents(self) -> list[int]:
        """Keeps two tuning jobs running, and says which agents hold attempts right now."""
        if sum(job.tune is not None for job in self._running()) < 2:
            self.stream.submit_next()
        holding = {a.address for a in self.client.agents() if any(d.queued for d in a.devices)}
        return [n for n, wire in enumerate(self.wires) if wire.address in holding]

    def _committed(self) -> set[tuple[object, ...]]:
        return set(self.scheduler.rows("select attempt_id, job_id, body from trials"))

    def _half_of(self, files: list[Path]) -> list[Path]:
        chosen = self.random.sample(files, (len(files) + 1) // 2)
        self.spoilt_files += len(chosen)
        return chosen

    def strike(self, kind: str) -> None:
        self._until(lambda: self._busy_agents() and self._committed() - self.seen)
        victim = self.random.choice(self._until(self._busy_agents))
        agent, seconds = self.agents[victim], self.random.choice(_FAULT_S)
        self.seen |= self._committed()
        self.faults_met.update({self.stream.kinds[job.id] for job in self._running()})
        cache = agent.state / "agent/cache"
        if kind == "delete cache":
            shutil.rmtree(cache, ignore_errors=True)
        elif kind.endswith("cache entries"):
            for path in self._half_of(files_in(cache / "blobs", cache / "derived")):
                spoil(path, kind.split()[0])
        elif kind == "spoil scheduler's blobs":
            for path in self._half_of(sorted(blobs_in(self.scheduler.state / "scheduler/blobs"))):
                spoil(path, self.random.choice(WAYS))
                self.spoilt_blobs.add(path.name)
        elif kind == "freeze agent":
            agent.signal_all(signal.SIGSTOP)
            time.sleep(seconds)
            agent.signal_all(signal.SIGCONT)
        elif kind == "cut agent off":
            self.wires[victim].cut_for(seconds)
        else:
            killed = agent if kind == "kill agent" else self.scheduler
            killed.kill()
            killed.start()

    def _lost_its_source(self, job: Job) -> bool:
        told = job.failure is not None and job.failure.reason == NotFoundError.reason
        return told and not self.spoilt_blobs.isdisjoint(job.spec.blobs)

    def _download(self, job: Job, folder: Path) -> bool:
        """False if the scheduler says that its only copy is spoilt, and it is."""
        assert job.result
        try:
            self.client.download(job.id, folder)
        except NotFoundError:
            if self.spoilt_blobs.isdisjoint(job.result.evaluation.files.values()):
                raise
            return False
        return True

    def _verdict(self, job: Job) -> bool | None:
        """Whether the result is right, or None without one.

        A job that lost its source or its result is submitted again, as the scheduler advises.
        """
        folder, ended = self.folder / job.id, job
        if self._lost_its_source(job) or (job.result and not self._download(job, folder)):
            ended = self.stream.submit_again(job)
            self.repeats.append(ended)
            if ended.result:
                self.client.download(ended.id, folder)
        if ended.state is not JobState.DONE:
            return None
        if ended.result:
            return self.stream.model_is_right(job, ended.result.evaluation, folder)
        return self.stream.advice_is_right(ended)

    def _judge_ended_jobs(self) -> None:
        """At once, since a later fault may spoil the result that was built among the faults."""
        for job_id in self.stream.kinds.keys() - self.verdicts.keys():
            if (job := self.client.get(job_id)).state is not JobState.RUNNING:
                self.verdicts[job_id] = self._verdict(job)

    def run(self, faults: int) -> dict[str, Any]:
        began, kinds = time.monotonic(), [KINDS[n % len(KINDS)] for n in range(faults)]
        self.random.shuffle(kinds)
        try:
            for daemon in self.daemons:
                daemon.start()
            self._until(lambda: Path(self.scheduler.address[5:]).exists())
            for number, kind in enumerate(kinds, 1):
                self._judge_ended_jobs()
                self.strike(kind)
                print(f"fault {number}: {kind}", file=sys.stderr)
            self._until(lambda: not self._running())
            self._judge_ended_jobs()
            jobs = [self.client.get(job_id) for job_id in self.stream.kinds]
            rows = self._committed()
            for daemon in self.daemons:
                daemon.stop()
            time.sleep(1)
            left = sum(len(daemon.family()) for daemon in self.daemons)
        finally:
            self.client.close()
            for daemon in self.daemons:
                daemon.signal_all(signal.SIGKILL)
        trials = [(job, json.loads(str(body))) for _, job, body in rows]
        distinct = {(job, json.dumps(trial["candidate"], sort_keys=True)) for job, trial in trials}
        stored = Counter(job for job, _ in trials)
        return {
            "faults": faults,
            "jobs": len(jobs),
            "spoilt_files": self.spoilt_files,
            "jobs_done_and_right": list(self.verdicts.values()).count(True),
            "wrong": [self.stream.kinds[j] for j, right in self.verdicts.items() if right is False],
            "submitted_again": len(self.repeats),
            "failures": [
                job.failure.message
                for job in (*jobs, *self.repeats)
                if job.failure and (job in self.repeats or not self._lost_its_source(job))
            ],
            "trials": len(trials),
            "lost": len(self.seen - rows),
            "counted_twice": len(trials) - len(distinct),
            "miscounted_jobs": sum(not stored[j.id] == j.progress.trials <= TRIALS for j in jobs),
            "blamed_candidates": sum("lost twice" in trial["error"] for _, trial in trials),
            "failed_trials": [
                trial["error"]
                for _, trial in trials
                if trial["outcome"] not in ("ok", "invalid") and "lost twice" not in trial["error"]
            ],
            "processes_left": left,
            "tracebacks": sum(d.log.read_text().count("Traceback") for d in self.daemons),
            "wall_s": time.monotonic() - began,
        }


if __name__ == "__main__":
    from benchmarks import harness

    with tempfile.TemporaryDirectory() as scratch:
        faults = int(sys.argv[1]) if sys.argv[1:] else FAULTS
        chaos = Chaos(Path(scratch), seed=1)
        figures = chaos.run(faults)
    by_kind = {
        kind: {"jobs": jobs, "faults_met": chaos.faults_met[kind]}
        for kind, jobs in Counter(chaos.stream.kinds.values()).items()
    }
    harness.report({"chaos": figures}, by_kind)
