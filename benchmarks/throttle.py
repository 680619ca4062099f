"""How often 15 samples come within 5% of the best setting, and whether the gate keeps an SLO."""

import json
import math
import os
import random
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import threadpoolctl
from msgspec.structs import replace

from benchmarks import clock_model, harness
from benchmarks.paths import RECORDED_DIR, TRIMFLEET, model_path
from trimfleet.core.job import Job
from trimfleet.core.load import BATCH, THREADS, Control
from trimfleet.core.serving import Point
from trimfleet.scheduler.jobs.serving.throttling import SAMPLES
from trimfleet.scheduler.policy.throttling.settings import next_setting
from trimfleet.scheduler.policy.throttling.verdict import by_merit

SEEDS, WITHIN, MODELLED_NOISE = 100, 1.05, 0.02
MODEL, BATCHES, ROUNDS = "encoder", (*range(1, 17), 20, 24, 28, 32), 3
_RECORDING = RECORDED_DIR / "throttle-grid.json"
Chooser = Callable[[Sequence[Control], Sequence[Point], float, int, int], dict[str, int] | None]


class Grid(msgspec.Struct):
    device_class: str
    controls: tuple[Control, ...]
    points: list[Point]


def _record() -> Grid:
    """Every setting, by real throttling jobs. Each figure is the median over the rounds."""
    with tempfile.TemporaryDirectory() as name:
        state = ("--state", f"{name}/state")
        models = [str(model_path(f"{MODEL}-b{batch}")) for batch in BATCHES]
        subprocess.run(
            [TRIMFLEET, "tune", *models, "--out", f"{name}/tuned", "--trials", "0", *state],
            check=True,
            capture_output=True,
        )
        Path(name, "agent.toml").write_text("watts_per_core = 8.0")
        command = [
            TRIMFLEET,
            "throttle",
            f"{name}/tuned",
            "--slo",
            "10s",
            "--samples",
            "200",
            "--json",
        ]
        command += ["--sample-time", "0.6s", "--agent-config", f"{name}/agent.toml", *state]
        outputs = (
            subprocess.run([*command, f"--seed={n}"], check=True, capture_output=True).stdout
            for n in range(ROUNDS)
        )
        jobs = [msgspec.json.decode(output, type=Job) for output in outputs]
    found = [job.throttled for job in jobs if job.throttled]
    rounds = (
        sorted((p for p in each.points if not p.confirmed), key=lambda p: sorted(p.setting.items()))
        for each in found
    )
    figures = ("median_ms", "tail_ms", "per_second", "energy_mj")
    points = [
        replace(
            same[0],
            **{
                name: round(statistics.median(getattr(p, name) for p in same), 3)
                for name in figures
            },
        )
        for same in zip(*rounds, strict=True)
    ]
    return Grid(jobs[0].device_class, found[0].controls, points)


def _at_random(
    controls: Sequence[Control], points: Sequence[Point], _slo_ms: float, _samples: int, seed: int
) -> dict[str, int]:
    chance, tried = random.Random(f"{seed} {len(points)}"), [point.setting for point in points]
    while (setting := {c.name: chance.choice(c.values) for c in controls}) in tried:
        pass
    return setting


def _regret(
    choose: Chooser, controls: Sequence[Control], grid: Sequence[Point], noise: float, seed: int
) -> float:
    """The energy of what is recommended, over the optimum. The SLO is drawn for each seed."""
    chance, truth = random.Random(f"slo {seed}"), {frozenset(p.setting.items()): p for p in grid}
    setting: dict[str, int] | None = {
        c.name: c.values[0 if c.name == BATCH else -1] for c in controls
    }
    points: list[Point] = []
    slo_ms = 0.0
    while setting and len(points) < SAMPLES:
        point = truth[frozenset(setting.items())]
        slo_ms = slo_ms or point.tail_ms * math.exp(chance.uniform(math.log(1.2), math.log(12)))
        late, dear = (chance.lognormvariate(0, noise) for _ in range(2))
        points.append(
            replace(
                point,
                median_ms=late * point.median_ms,
                tail_ms=late * point.tail_ms,
                energy_mj=dear * point.energy_mj,
            )
        )
        setting = choose(controls, points, slo_ms, SAMPLES, seed)
    # Confirming drops a setting that met the SLO only by luck.
    ranked = (truth[frozenset(p.setting.items())] for p in by_merit(points, slo_ms))
    found = next(point for point in ranked if point.tail_ms <= slo_ms)
    return found.energy_mj / by_merit(grid, slo_ms)[0].energy_mj


def _compared(
    controls: Sequence[Control], grid_of: Callable[[int], Sequence[Point]], noise: float
) -> harness.Figures:
    grids = list(map(grid_of, range(SEEDS)))
    figures: harness.Figures = {"settings": len(grids[0])}
    for prefix, choose in (("", next_setting), ("random_", _at_random)):
        regrets = [_regret(choose, controls, grid, noise, seed) for seed, grid in enumerate(grids)]
        figures[f"{prefix}hit_rate"] = statistics.fmean(regret <= WITHIN for regret in regrets)
        figures[f"{prefix}excess"] = statistics.fmean(regrets) - 1
    return figures


def measure(case: str) -> harness.Figures:
    if case == "gate":
        # Before torch or TVM start their threads; with and without the gate.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", TVM_THREAD_POOL_SPIN_COUNT="0")
        from benchmarks import gate

        return gate.measure()
    if case == "measured" and not _RECORDING.exists():
        _RECORDING.write_text(json.dumps(msgspec.to_builtins(_record())) + "\n")
    with threadpoolctl.threadpool_limits(1):
        if case == "modelled":
            return _compared(clock_model.CONTROLS, clock_model.grid, MODELLED_NOISE)
        grid = msgspec.json.decode(_RECORDING.read_bytes(), type=Grid)
        assert [control.name for control in grid.controls] == [THREADS, BATCH]
        return _compared(grid.controls, lambda _: grid.points, 0.0)


if __name__ == "__main__":
    harness.report(harness.run_cases("throttle", ("measured", "modelled", "gate"), measure))
