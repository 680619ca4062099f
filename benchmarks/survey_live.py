"""How closely a group keeps to its budgets, on real agents."""

import json
import shutil
import tempfile

from benchmarks import harness
from benchmarks.cost_meter import Cost, metered
from benchmarks.paths import RESULTS_DIR, TRIMFLEET, model_path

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
