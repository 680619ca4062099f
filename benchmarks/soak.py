"""Half an hour of mixed jobs, cancellations and bad uploads: do the daemons level off?

The scheduler keeps an ended job for one round. `ONLY=10` runs for ten minutes.
"""

import contextlib
import hashlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import onnx
import psutil

from benchmarks import harness
from benchmarks.daemons import Daemon, layers
from trimfleet.client import Budget, Client, Entry, Job, JobState, Sampling, Search, StopRule
from trimfleet.core.model import Source
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import blobs_pb2, blobs_pb2_grpc, scheduler_pb2, scheduler_pb2_grpc

MINUTES, ROUNDS, USERS = 30, 6, 2
_THINKING_S, _RESTING_S = 2.0, 3.0
# Small enough to fill within the run.
_AGENT = 'cache = "1MiB"\nwatts_per_core = 8.0\n'
_TUNERS = ("auto", "random", "genetic", "annealing")


class User:
    """Each action returns whether it ended as it should."""

    def __init__(self, address: str, folder: Path, numbers: Iterator[int]) -> None:
        self.client, self.channel = Client(address), grpc.insecure_channel(address)
        self.folder, self.numbers, self.random = folder, numbers, random.Random(folder.name)
        self.tuned = folder / "tuned"
        folder.mkdir()
        actions = [self.tune, self.group, self.cancel, self.pause, self.throttle, self.measure]
        actions += [self.no_model, self.unknown_operator, self.wrong_digest, self.broken_off]
        self.actions: Iterator[Callable[[], bool]] = itertools.cycle(actions)

    def _model(self, name: str = "model") -> Path:
        return layers(self.folder / f"{name}.onnx", next(self.numbers))

    def _submit(self, trials: int, *models: Path) -> list[Job]:
        search = Search(tuner=self.random.choice(_TUNERS), stop=StopRule.BUDGET)
        entries = list(map(Entry, models or [self._model()]))
        return self.client.submit_group(entries, budget=Budget(trials=trials), search=search)

    def _ends(self, job_id: str, state: JobState) -> bool:
        return self.client.wait(job_id).state is state

    def _is_refused(self, job_id: str) -> bool:
        failure = self.client.wait(job_id).failure
        return failure is not None and failure.reason == "bad_input"

    def tune(self) -> bool:
        (job,) = self._submit(20)
        done = self._ends(job.id, JobState.DONE)
        self.client.download(job.id, self.tuned)
        return done

    def group(self) -> bool:
        jobs = self._submit(24, self._model("first"), self._model("second"))
        return all(self._ends(job.id, JobState.DONE) for job in jobs)

    def cancel(self) -> bool:
        (job,) = self._submit(10_000)
        time.sleep(self.random.uniform(0, 6))
        self.client.cancel(job.id)
        return self._ends(job.id, JobState.CANCELLED)

    def pause(self) -> bool:
        (job,) = self._submit(30)
        next(now for now, _ in self.client.watch(job.id) if now.progress.trials or now.failure)
        self.client.pause(job.id)
        if self._ends(job.id, JobState.PAUSED):
            self.client.resume(job.id)
        return self._ends(job.id, JobState.DONE)

    def throttle(self) -> bool:
        job = self.client.throttle(self.tuned, slo_ms=1000, sampling=Sampling(seconds=0.3))
        return self.client.wait(job.id).throttled is not None

    def measure(self) -> bool:
        return self.client.measure(self.tuned).latency_ms > 0

    def unknown_operator(self) -> bool:
        model = onnx.load(self._model())
        model.graph.node[0].op_type = "Unheard"
        return self._submitted_raw(model.SerializeToString())

    def no_model(self) -> bool:
        return self._submitted_raw(self.random.randbytes(20_000))

    def _put(self, requests: Iterator[Any]) -> Any:
        return blobs_pb2_grpc.BlobServiceStub(self.channel).PutBlob.future(requests)

    def _submitted_raw(self, data: bytes) -> bool:
        """As a client in another language might, with none of our client's checks."""
        digest = hashlib.sha256(data).hexdigest()
        self._put(iter([blobs_pb2.PutBlobRequest(digest=digest, chunk=data)])).result()
        spec = TuneSpec(Source(digest), Budget(trials=5))
        request = message(scheduler_pb2.SubmitJobRequest, request_id=digest, name="bad", tune=spec)
        (job,) = scheduler_pb2_grpc.SchedulerServiceStub(self.channel).SubmitJob(request).jobs
        return self._is_refused(job.id)

    def _first_part(self) -> Any:
        return blobs_pb2.PutBlobRequest(digest=self.random.randbytes(32).hex(), chunk=bytes(2**20))

    def wrong_digest(self) -> bool:
        return self._put(iter([self._first_part()])).code() is grpc.StatusCode.INVALID_ARGUMENT

    def broken_off(self) -> bool:
        def stalling() -> Iterator[Any]:
            yield self._first_part()
            time.sleep(2)

        call = self._put(stalling())
        time.sleep(0.5)
        return bool(call.cancel())

    def work(self, until: float) -> Counter[str]:
        counts = Counter[str]()
        while time.monotonic() < until:
            action = next(self.actions)
            counts["actions"] += 1
            if not action():
                counts["wrong"] += 1
                print(f"{action.__name__} ended wrongly", file=sys.stderr)
            time.sleep(self.random.expovariate(1 / _THINKING_S))
        return counts


def _held(role: str, daemons: list[Daemon]) -> harness.Figures:
    """By these daemons and all their descendants."""
    totals = Counter[str]()
    for daemon in daemons:
        for process in daemon.family():
            with contextlib.suppress(psutil.Error):
                totals["bytes"] += process.memory_info().rss
                totals["descriptors"] += process.num_fds()
                totals["threads"] += process.num_threads()
                totals["processes"] += 1
    disk_mib = sum(_mib(daemon.state.rglob("*")) for daemon in daemons)
    sizes = {"mib": totals.pop("bytes") / 2**20, "disk_mib": disk_mib}
    return {f"{role}_{name}": value for name, value in (sizes | dict(totals)).items()}


def _mib(paths: Iterable[Path]) -> float:
    size = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size * path.is_file()
    return size / 2**20


def _kept(scheduler: Daemon) -> harness.Figures:
    """The blobs should level off. The store grows by the trials, which stay on purpose."""
    ((trial_bytes,),) = scheduler.rows("SELECT total(length(body)) FROM trials")
    ((store_bytes,),) = scheduler.rows(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    )
    assert isinstance(trial_bytes, float) and isinstance(store_bytes, int)
    return {
        "blobs_mib": _mib((scheduler.state / "scheduler/blobs").rglob("*")),
        "store_mib": store_bytes / 2**20,
        "of_that_trials_mib": trial_bytes / 2**20,
    }


def growth(rounds: list[harness.Figures]) -> dict[str, harness.Figures]:
    """KiB for each job. The first round deletes next to nothing, as if retention were off."""
    none: harness.Figures = {"jobs": 0, "blobs_mib": 0, "store_mib": 0, "of_that_trials_mib": 0}

    def between(start: Mapping[str, Any], end: Mapping[str, Any]) -> harness.Figures:
        jobs = max(1, end["jobs"] - start["jobs"])
        return {
            name.replace("_mib", "_kib_a_job"): 1024 * (end[name] - start[name]) / jobs
            for name in none
            if name != "jobs"
        }

    return {
        "growth before any deletion": between(none, rounds[0]),
        "growth with retention": between(rounds[1], rounds[-1]),
    }


def soak(folder: Path, round_s: float) -> Iterator[tuple[str, harness.Figures]]:
    """Figures are taken at rest after each round, so that they compare."""
    cores, config = sorted(os.sched_getaffinity(0)), folder / "agent.toml"
    config.write_text(_AGENT)
    agents = [
        Daemon(folder, "agent", f"agent{n}", f"--cores={core}", f"--config={config}")
        for n, core in enumerate((cores[0], cores[-1]))
    ]
    (retention := folder / "scheduler.toml").write_text(f'keep_jobs = "{round_s:g}s"\n')
    flags = (f"--config={retention}", *(f"--agent={agent.address}" for agent in agents))
    scheduler = Daemon(folder, "scheduler", "scheduler", *flags)
    with contextlib.ExitStack() as stack:
        for daemon in (daemons := [*agents, scheduler]):
            stack.callback(daemon.start().signal_all, signal.SIGKILL)
        client, numbers = stack.enter_context(scheduler.ready_client(2)), itertools.count()
        users = [User(scheduler.address, folder / f"user{n}", numbers) for n in range(USERS)]
        threads, counts = stack.enter_context(ThreadPoolExecutor(USERS)), Counter[str]()
        began = time.monotonic()
        for number in range(1, ROUNDS + 1):
            until = began + number * round_s
            counts += sum(threads.map(User.work, users, itertools.repeat(until)), Counter())
            time.sleep(_RESTING_S)
            totals = client.usage()
            figures = {
                "actions": counts["actions"],
                "wrong": counts["wrong"],
                "jobs": sum(total.jobs for total in totals),
                "jobs_kept": len(list(client.jobs())),
                "trials": sum(total.trials for total in totals),
                "tracebacks": sum(each.log.read_text().count("Traceback") for each in daemons),
            }
            figures |= _kept(scheduler) | _held("scheduler", [scheduler]) | _held("agents", agents)
            print(figures, file=sys.stderr)
            yield f"{number * round_s / 60:.3g} min", figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        minutes = float(sys.argv[1]) if sys.argv[1:] else MINUTES
        rounds = dict(soak(Path(scratch), 60 * minutes / ROUNDS))
        harness.report(rounds, growth(list(rounds.values())))
