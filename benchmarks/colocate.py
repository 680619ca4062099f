"""Places three real models, and compares the predicted rates with what longer runs find."""

import subprocess
import tempfile
from pathlib import Path

import msgspec

from benchmarks import harness
from benchmarks.paths import TRIMFLEET, model_path
from trimfleet.core.job import Job
from trimfleet.core.wording.advice import shares_in_words

RATES, SLO = {"resnet18": 50, "mobilenet_v1": 20, "minilm": 8}, "200ms"
AGENT = "watts_per_core = 8.0\nprice_per_hour = 0.10\n"


def measure() -> dict[str, harness.Figures]:
    with tempfile.TemporaryDirectory() as name:
        state, models = ("--state", f"{name}/state"), [str(model_path(model)) for model in RATES]
        subprocess.run(
            [TRIMFLEET, "tune", *models, "--out", name, "--trials", "0", *state],
            check=True,
            capture_output=True,
        )
        Path(name, "agent.toml").write_text(AGENT)
        command = [
            TRIMFLEET,
            "colocate",
            *(f"{name}/{model}" for model in RATES),
            "--slo",
            SLO,
            "--json",
        ]
        command += [
            *(f"--rate={model}={rate}" for model, rate in RATES.items()),
            "--agent-config",
            f"{name}/agent.toml",
            *state,
        ]
        job = msgspec.json.decode(
            subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout, type=Job
        )
    found, rows = job.colocated, {}
    assert found and found.confirmed and found.cost and found.apart_cost
    for placed in found.placement:
        arrangement = placed.arrangement
        rate = sum(RATES[model] for model in placed.arrangement.models)
        assert placed.measured_scale
        rows[shares_in_words(arrangement.shares)] = {
            "devices": placed.devices,
            "predicted_per_s": rate * arrangement.scale,
            "measured_per_s": rate * placed.measured_scale,
            "error": abs(arrangement.scale / placed.measured_scale - 1),
        }
    whole = {
        "devices": sum(row["devices"] for row in rows.values()),
        "error": max(row["error"] for row in rows.values()),
    }
    costs = {
        "cost": found.cost,
        "apart_cost": found.apart_cost,
        "saving": 1 - found.cost / found.apart_cost,
    }
    return rows | {"placement": whole | costs | {"wall_s": job.usage.wall_s}}


if __name__ == "__main__":
    harness.report(measure())
