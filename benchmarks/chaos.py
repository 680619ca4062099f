"""Kills, freezes and cuts off real daemons in mid-batch, and spoils their files.

Checks that no model is wrong, and that nothing is lost.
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

import numpy as np
import onnxruntime

from benchmarks.daemons import Daemon, layers
from benchmarks.damage import WAYS, files_in, spoil
from trimfleet.client import Budget, Client, Job, JobState, Search, StopRule
from trimfleet.core.errors import NotFoundError
from trimfleet.core.system.blobs import blobs_in
from trimfleet.runtime import load

KINDS = (
    *("kill agent", "freeze agent", "cut agent off", "kill scheduler"),
    *(f"{way} cache entries" for way in WAYS),
    *("delete cache", "spoil scheduler's blobs"),
)
_TRIALS = 40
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
        # A core each: a frozen agent keeps the lock on its own.
        self.agents = [
            Daemon(folder, "agent", f"agent{n}", "--cores", str(cores[n % len(cores)]))
            for n in (0, 1)
        ]
        self.wires = [
            Wire(folder / f"wire{n}", Path(a.address[5:])) for n, a in enumerate(self.agents)
        ]
        self.scheduler = Daemon(
            folder, "scheduler", "scheduler", *(f"--agent={w.address}" for w in self.wires)
        )
        self.daemons = [*self.agents, self.scheduler]
        self.client = Client(self.scheduler.address, patience_s=_PATIENCE_S)
        self.models: dict[str, Path] = {}
        self.seen: set[tuple[object, ...]] = set()
        self.spoilt_files = self.submitted_again = 0
        self.spoilt_blobs: set[str] = set()

    def _until(self, found: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + _PATIENCE_S
        while not (value := found()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the fleet is stuck: {list(self.client.jobs())[:2]}")
            time.sleep(0.05)
        return value

    def _busy_agents(self) -> list[int]:
        """Keeps two jobs running, and says which agents hold attempts right now."""
        for _ in range(2 - len(list(self.client.jobs(state=JobState.RUNNING)))):
            path = layers(self.folder / f"{len(self.models)}.onnx", len(self.models))
            self.models[
                self.client.submit(
                    path, budget=Budget(trials=_TRIALS), search=Search(stop=StopRule.BUDGET)
                )[0].id
            ] = path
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
        return told and job.tuning.source.blob in self.spoilt_blobs

    def _download(self, job: Job) -> bool:
        """If the scheduler says that its only copy is spoilt, submits again, as it advises."""
        if job.state is JobState.DONE and job.result:
            try:
                self.client.download(job.id, self.folder / job.id)
            except NotFoundError:
                if self.spoilt_blobs.isdisjoint(job.result.evaluation.files.values()):
                    raise
            else:
                return True
        elif not self._lost_its_source(job):
            return False
        self.submitted_again += 1
        (again,) = self.client.submit(self.models[job.id], budget=Budget(trials=0))
        if self.client.wait(again.id).state is not JobState.DONE:
            return False
        self.client.download(again.id, self.folder / job.id)
        return True

    def _is_right(self, job_id: str) -> bool:
        model = load(self.folder / job_id)
        feed = {"x0": np.random.default_rng(0).random(model.manifest.inputs[0].shape, np.float32)}
        (want,) = onnxruntime.InferenceSession(str(self.models[job_id])).run(None, feed)
        return bool(abs(model.run(feed)[0] - want).max() < 1e-4 * abs(want).max())

    def run(self, faults: int) -> dict[str, Any]:
        began, kinds = time.monotonic(), [KINDS[n % len(KINDS)] for n in range(faults)]
        self.random.shuffle(kinds)
        try:
            for daemon in self.daemons:
                daemon.start()
            self._until(lambda: Path(self.scheduler.address[5:]).exists())
            for number, kind in enumerate(kinds, 1):
                self.strike(kind)
                print(f"fault {number}: {kind}", file=sys.stderr)
            self._until(lambda: not list(self.client.jobs(state=JobState.RUNNING)))
            jobs = list(self.client.jobs())
            verdicts = [self._is_right(job.id) for job in jobs if self._download(job)]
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
            "jobs_done_and_right": verdicts.count(True),
            "wrong_models": verdicts.count(False),
            "submitted_again": self.submitted_again,
            "failures": [
                job.failure.message
                for job in jobs
                if job.failure and not self._lost_its_source(job)
            ],
            "trials": len(trials),
            "lost": len(self.seen - rows),
            "counted_twice": len(trials) - len(distinct),
            "miscounted_jobs": sum(not stored[j.id] == j.progress.trials <= _TRIALS for j in jobs),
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
        harness.report({"chaos": Chaos(Path(scratch), seed=1).run(100)})
