"""What the filter saves classic tuners, in replay and on a live model, and what it costs."""

import contextlib
import functools
import itertools
import math
import sqlite3
import statistics
import tempfile
from pathlib import Path

import msgspec
import threadpoolctl

from benchmarks import harness, subspaces
from benchmarks.paths import RESULTS_DIR, ROOT
from benchmarks.pretrain import pretrain, training_records
from benchmarks.record import recording
from benchmarks.replayed_search import replay
from trimfleet.filter.network import Network
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.tuners import tuner_named

SEEDS = range(8)
TUNERS = ("random", "genetic", "annealing", "grid")
MODES = ("off", "on", "published")
SAVING_TARGET, SHARE_TARGET = 0.25, 0.03
LIVE_MODEL, LIVE_TRIALS = "mobilenet_v1", 480
LONG_MODEL, STORED_TRIALS = "densenet121", 1_000_000


@functools.cache
def _network(mode: str) -> Network | None:
    """Both learn from the same recording, which shares no workload with the replayed one."""
    path = ROOT / "filter/pretrained.safetensors"
    if mode == "published":
        pretrain(path := RESULTS_DIR / "published.safetensors", "--published")
    return None if mode == "off" else Network.from_bytes(path.read_bytes())


@functools.cache
def _replays(tuner: str, mode: str) -> list[dict[str, float]]:
    recordings, kind = subspaces.read("subspaces"), tuner_named(tuner)
    with threadpoolctl.threadpool_limits(1):
        return [replay(recordings, kind, _network(mode), seed) for seed in SEEDS]


def replayed(tuner: str, mode: str) -> harness.Figures:
    """Means over the seeds, and standard deviations as `_sd`."""
    runs = [
        run | {"saving": 1 - run["to_near_best_s"] / without["to_near_best_s"]}
        for run, without in zip(_replays(tuner, mode), _replays(tuner, "off"), strict=True)
    ]
    figures = {}
    for name in runs[0]:
        figures[name] = statistics.mean(run[name] for run in runs)
        figures[f"{name}_sd"] = statistics.stdev(run[name] for run in runs)
    return figures


def live() -> harness.Figures:
    """Random search without the filter, and with it for half the trials."""
    figures: harness.Figures = {}
    for mode, trials in (("off", LIVE_TRIALS), ("on", LIVE_TRIALS // 2)):
        flags = ("--tuner", "random", "--filter", mode, "--trials", str(trials))
        folder, job, cost = harness.tune(LIVE_MODEL, *flags)
        # The job itself may deliver its first build, of starts. This has its winners alone.
        with recording() as recorder:
            winners = recorder.with_winners(LIVE_MODEL, harness.trials_in(folder))
        figures |= {
            f"trials_{mode}": job["trials"],
            f"failed_{mode}": 1 - job["outcomes"]["ok"] / job["trials"],
            f"cpu_s_{mode}": cost.cpu_s,
            f"ratio_{mode}": winners.latency_ms / (winners.reference_ms or math.nan),
        }
    return figures | {"saving": 1 - figures["cpu_s_on"] / figures["cpu_s_off"]}


def _fill(path: Path) -> None:
    """Copies of the training recording under other workloads' names, straight into the tables."""
    path.parent.mkdir(parents=True)
    Store(path).close()
    rows = [
        (r.subject, msgspec.json.encode(r.subject).decode(), msgspec.json.encode(r.trial).decode())
        for r in training_records()
    ]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for number, (about, subject, trial) in zip(range(STORED_TRIALS), itertools.cycle(rows)):
            name = f"{number // len(rows):04}{about.workload[4:]}"
            where = (about.device_class, name)
            database.execute(
                "insert or ignore into subjects values (null, ?, ?, ?, ?)",
                (*where, about.kind, subject.replace(about.workload, name)),
            )
            database.execute(
                "insert into trials (attempt_id, at, agent, objective, device_class, workload, "
                "body) values (?, 0, 'recorded', 'latency', ?, ?, ?)",
                (str(number), *where, trial.replace(about.workload, name)),
            )


def _first_trial_s(path: Path) -> float:
    with contextlib.closing(sqlite3.connect(path)) as database:
        (checked,) = database.execute("select at from events where kind = 'checked'").fetchone()
        (first,) = database.execute("select min(at) from trials where job_id > ''").fetchone()
    return float(first - checked)


def overhead() -> harness.Figures:
    """A long job on a full store, which is due for a training as soon as the job begins."""
    RESULTS_DIR.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RESULTS_DIR) as state:
        _fill(database := Path(state, "scheduler/trimfleet.db"))
        _, job, cost = harness.tune(LONG_MODEL, "--time", "600s", state=Path(state))
        with contextlib.closing(sqlite3.connect(database)) as connection:
            trainings = [origin for (origin,) in connection.execute("select origin from filters")]
        first_s = _first_trial_s(database)
    return {
        "stored_trials": STORED_TRIALS,
        "trials": job["trials"],
        "wall_s": cost.wall_s,
        "cpu_s": cost.cpu_s,
        "trainings": len(trainings),
        "filter_cpu_s": job["filtering"]["cpu_s"],
        "share": job["filtering"]["cpu_s"] / cost.cpu_s,
        "target": SHARE_TARGET,
        "check_to_first_trial_s": first_s,
    }


def measure(case: str) -> harness.Figures:
    return {"live": live, "overhead": overhead}.get(case, lambda: replayed(*case.split("-")))()


if __name__ == "__main__":
    replays = [f"{tuner}-{mode}" for tuner in TUNERS for mode in MODES]
    results = harness.run_cases("filter", [*replays, "live", "overhead"], measure)
    for each in MODES[1:]:
        if results.keys() >= (cases := {f"{tuner}-{each}" for tuner in TUNERS[:3]}):
            mean = statistics.mean(results[case]["saving"] for case in cases)
            results[f"mean-{each}"] = {"saving": mean, "target": SAVING_TARGET}
    harness.report(results)
