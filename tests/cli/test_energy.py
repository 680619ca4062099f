"""Energy through the real commands."""

from pathlib import Path

import pytest

from support import models, powercap
from support.processes import Command, trials_in, tune
from trimfleet.agent.meters.rapl import find_rapl


def config(folder, text):
    (folder / "agent.toml").write_text(text)
    return "--agent-config", folder / "agent.toml"


def measure(folder, out, *flags):
    return Command("measure", out, "--state", folder / "state", *flags).finish()


@pytest.mark.sweep
def test_an_energy_objective_runs_on_a_meter_that_moves_and_wraps(tmp_path):
    flags = config(tmp_path, 'powercap = "tree"\nprice_per_kwh = 3600000')
    with powercap.live_tree(tmp_path / "tree") as (package, dram):
        model = models.one_matmul(tmp_path / "m.onnx")
        (line,) = (
            tune(tmp_path, model, "--objective", "edp", "--trials", "3", *flags).finish().lines
        )
        metered_j = package.joules + dram.joules
    assert package.joules > powercap.RANGE_J
    assert (line["energy_source"], line["inference_energy_source"]) == ("measured", "measured")
    measured = [entry for entry in line["energy"] if entry["source"] == "measured"]
    assert {(e["component"], e["phase"]) for e in measured} == {
        (component, phase) for component in ("cpu_package", "dram") for phase in ("build", "run")
    }
    assert line["money"] == pytest.approx(line["energy_j"]) == sum(e["joules"] for e in measured)
    assert powercap.WATTS_PER_CORE * line["cpu_s"] / 3 < line["energy_j"] < metered_j
    assert line["inference_mj"] > 0
    first, *_ = trials_in(tmp_path / "out")
    assert first["measurements"][-1]["energy_uj"] > 0


@pytest.mark.sweep
def test_configured_watts_give_a_labelled_estimate_and_prices_give_money(tmp_path):
    flags = config(tmp_path, "watts_per_core = 10\nprice_per_hour = 3600")
    command = tune(
        tmp_path, models.one_matmul(tmp_path / "m.onnx"), "--trials", "1", *flags
    ).finish()
    (line,) = command.lines
    assert (line["energy_source"], line["inference_energy_source"]) == ("estimated", "estimated")
    assert line["energy_j"] == pytest.approx(10 * line["cpu_s"])
    assert 0 < line["money"] < line["wall_s"]
    assert "J estimated" in command.stderr
    (found,) = measure(tmp_path, tmp_path / "out", "--json", *flags).lines
    assert (found["energy_source"], found["energy_mj"] > 0) == ("estimated", True)


@pytest.mark.parametrize("why", ["no RAPL zones", "do not move"])
def test_an_energy_objective_is_refused_without_a_real_meter(tmp_path, why):
    if why == "do not move":
        powercap.Zone(tmp_path / "tree", "intel-rapl:0", "package-0")
    flags = config(tmp_path, 'powercap = "tree"\nwatts_per_core = 10')
    command = tune(
        tmp_path, models.one_matmul(tmp_path / "m.onnx"), "--objective", "energy", *flags
    )
    assert (command.finish().status, why in command.stderr) == (2, True)


@pytest.mark.sweep
def test_measure_without_a_meter_says_why_and_bad_input_is_named(tuned, tmp_path):
    said = measure(tmp_path, tuned[0] / "out", *config(tmp_path, 'powercap = "none"')).stdout
    assert "99th percentile" in said
    assert "unavailable (" in said
    assert "not a tuned model" in measure(tmp_path, tmp_path).stderr
    assert (
        "no ready device has 4,096 threads"
        in measure(tmp_path, tuned[0] / "out", "--threads", "4096").stderr
    )
    assert (
        "Did you mean"
        in measure(tmp_path, tuned[0] / "out", *config(tmp_path, "watt_per_core = 1")).stderr
    )


@pytest.mark.rapl
def test_a_whole_job_on_real_counters(tmp_path):
    if problem := find_rapl(Path("/sys/class/powercap")).problem:
        pytest.skip(problem)
    model = models.tiny_cnn(tmp_path / "m.onnx")
    (line,) = tune(tmp_path, model, "--objective", "energy", "--trials", "6").finish().lines
    assert line["energy_source"] == "measured"
    assert 0.1 < line["energy_j"] / line["cpu_s"] < 1000
