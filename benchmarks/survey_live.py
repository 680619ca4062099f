"""Survey tuning on real agents: against the sequential strategy, a long run, and its budgets."""

import json
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.cost_meter import Cost, metered
from benchmarks.paths import RESULTS_DIR, TRIMFLEET, model_path

MODELS, LONG_MODEL, LONGER = ("smallcnn", "encoder", "oddcnn"), "mobilenet_v1", 3
BUDGETED = ("resnet18", "smallcnn")
LIMITS = {
    "time": ("60s", 60.0, "wall_s"),
    "energy": ("700J", 700.0, "energy_j"),
    "money": ("0.012", 0.012, "money"),
}
PRICES = "watts_per_core = 10\nprice_per_hour = 1\n"


def _together(
    label: str, names: tuple[str, ...], *flags: str
) -> tuple[list[harness.Figures], Cost]:
    out = RESULTS_DIR / "work" / label
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as state:
        command = [TRIMFLEET, "tune", *map(str, map(model_path, names)), "--json", *flags]
        cost = metered([*command, "--out", str(out), "--state", state])
    return [json.loads(line) for line in cost.stdout.splitlines()], cost


def models() -> harness.Figures:
    """The defaults, against the default tuner with the sequential strategy's default patience."""
    ours, cost = _together("survey", MODELS)
    theirs, baseline = _together("sequential", MODELS, "--strategy=sequential", "--filter=off")
    pairs = (
        harness.tuned_in_turns(name, [Path(a["out"]), Path(b["out"])])
        for name, a, b in zip(MODELS, ours, theirs, strict=True)
    )
    return {
        "cpu_s": cost.cpu_s,
        "baseline_cpu_s": baseline.cpu_s,
        "saving": 1 - cost.cpu_s / baseline.cpu_s,
        "latency_ratio": statistics.geometric_mean(a / b for a, b in pairs),
        "measuring_share": max(job["measuring_s"] / job["cpu_s"] for job in ours),
    }


def long() -> harness.Figures:
    ours, job, cost = harness.tune(LONG_MODEL, label="-auto")
    flags = ("--stop=budget", f"--trials={LONGER * job['trials']}")
    theirs, _, baseline = harness.tune(LONG_MODEL, *flags, label="-long")
    ours_ms, long_ms = harness.tuned_in_turns(LONG_MODEL, [ours, theirs])
    return {
        "trials": job["trials"],
        "cpu_s": cost.cpu_s,
        "baseline_cpu_s": baseline.cpu_s,
        "latency_ratio": ours_ms / long_ms,
        "measuring_share": job["measuring_s"] / job["cpu_s"],
    }


def budgets() -> harness.Figures:
    """The share of each limit that two models spend between them. Time is the command's own."""
    figures: harness.Figures = {}
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        print(PRICES, file=config, flush=True)
        for name, (text, limit, key) in LIMITS.items():
            flags = (f"--{name}={text}", "--stop=budget", f"--agent-config={config.name}")
            jobs, cost = _together(name, BUDGETED, *flags)
            spent = cost.wall_s if name == "time" else sum(job[key] for job in jobs)
            figures |= {
                f"{name}_spent": spent / limit,
                f"{name}_trials": sum(j["trials"] for j in jobs),
            }
    return figures


CASES = {"models": models, "long": long, "budgets": budgets}


def measure(case: str) -> harness.Figures:
    return CASES[case]()
