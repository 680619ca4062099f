"""Advice from the real commands, on real models."""

import os
import shutil

import pytest

from support import powercap
from support.processes import Command

QUICK = ("--sample-time", "0.2s", "--percentile", "p50", "--json")


def advise(folder, config, *args):
    (folder / "agent.toml").write_text(config)
    return Command(
        *args, "--state", folder / "state", "--agent-config", folder / "agent.toml"
    ).finish()


@pytest.mark.sweep
def test_a_model_is_throttled_over_clocks_that_end_up_restored(tuned, tmp_path):
    limits = powercap.cpufreq_tree(tmp_path / "cpufreq", os.sched_getaffinity(0))
    config, before = 'allow_clocks = true\ncpufreq = "cpufreq"\npowercap = "powercap"', limits()
    flags = (
        "--slo",
        "1h",
        "--samples",
        "4",
        "--sample-time",
        "0.5s",
        "--json",
        "--report",
        tmp_path / "r.html",
    )
    with powercap.live_tree(tmp_path / "powercap"):
        command = advise(tmp_path, config, "throttle", tuned[0] / "out", *flags)
    assert command.status == 0, command.stderr
    found = command.lines[0]["throttled"]
    assert found["energy_source"] == "measured" and limits() == before
    assert len({point["setting"]["cpu_clock_mhz"] for point in found["points"]}) > 1
    assert found["best"]["confirmed"] and found["default"]["confirmed"] and found["meets_slo"]
    assert (
        "batch: one size was given" in command.stderr
        and "Pareto" in (tmp_path / "r.html").read_text()
    )


@pytest.mark.sweep
def test_two_models_are_placed_on_one_device(tuned, tmp_path):
    for name in "ab":
        shutil.copytree(tuned[0] / "out", tmp_path / name)
    (tmp_path / "t.csv").write_text("t,sent\n1,0\n2,10\n3,20\n4,300\n")
    flags = ("--slo", "2s", "--rate", "a=600/min", "--trace", f"b={tmp_path}/t.csv", *QUICK)
    flags += ("--trace-column", "sent", "--trace-unit", "b=ms")
    command = advise(
        tmp_path, "price_per_hour = 0.36", "colocate", tmp_path / "a", tmp_path / "b", *flags
    )
    assert command.status == 0, command.stderr
    assert "4 arrivals, 10 a second, from column 2 ('sent'), in ms" in command.stderr
    found = command.lines[0]["colocated"]
    (placed,) = found["placement"]
    assert found["confirmed"] and (found["cost"], found["apart_cost"]) == (0.36, 0.72)
    assert placed["arrangement"]["shares"][0]["engine"]
    assert placed["command"].startswith(f"trimfleet serve {tmp_path}/a {tmp_path}/b --slo a=2000ms")
    assert placed["command"] in command.stderr
    run = placed["confirmation"]
    assert dict(zip(run["models"], run["served"], strict=True))["b"]["per_second"] == pytest.approx(
        10, rel=0.7
    )
    assert run["money"] == pytest.approx(100 / sum(each["per_second"] for each in run["served"]))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("throttle", "absent", "--slo", "1s"), "not a tuned model"),
        (("throttle", "a", "b", "--slo", "1s"), "same batch size"),
        (("throttle", "a", "--slo", "1s", "--percentile", "100"), "percentile"),
        (("throttle", "a", "--slo", "1s", "--report", "no/r.html"), "--report"),
        (("throttle", "a", "--slo", "1s"), "watts_per_core"),
        (("colocate", "a", "b", "--slo", "1s", "--rate", "a=1"), "b needs --rate or --trace"),
        (("colocate", "a", "--slo", "1s", "--rate", "1", "--trace-unit", "ms"), "but no trace"),
        (("colocate", "a", "--slo", "c=1s", "--rate", "1"), "the models are a"),
        (("colocate", "a", "--slo", "1s", "--rate", "1/fortnight"), "not a rate"),
    ],
)
def test_bad_input_is_named(tuned, tmp_path, args, cause):
    for name in "ab":
        (tmp_path / name).symlink_to(tuned[0] / "out")
    (tmp_path / "agent.toml").write_text('powercap = "absent"')
    command = Command(*args, "--agent-config", "agent.toml", cwd=tmp_path).finish()
    assert command.status == 2 and cause in command.stderr, command.stderr
