"""`make bench-cost`, from end to end on two tiny models."""

import json
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from benchmarks import cost, cost_summary
from benchmarks.cost_meter import metered
from benchmarks.cost_models import Model
from benchmarks.cost_plan import Plan
from benchmarks.cost_timing import Turns

CONV = "g (float[1,8,9,9] x) => (float[1,16,7,7] y) { c = Conv(x, w)\n y = Relu(c) }"
RANGED = "g (float[1,tokens,24] x) => (float[1,tokens,8] y) { y = MatMul(x, w) }"


def written(path, graph, weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    values = np.random.default_rng(0).standard_normal(weights, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(values, "w"))
    onnx.save(model, path)
    return path


def test_drift_cancels_within_a_round():
    turns = Turns({"a": [1.1, 2.2, 3.3, 9.0], "b": [1.0, 2.0, 3.0, 1.0]})
    assert turns.ratio("a", "b") == pytest.approx(1.1)


def test_the_shares_add_up_to_the_saving():
    group = {"baseline_cpu_s": 100, "filtered_cpu_s": 90, "group_cpu_s": 50, "start_up_cpu_s": 4}
    rows = cost_summary.shares(group, [{"cpu_s": 30}, {"cpu_s": 34}])
    assert [row["figure"] for row in rows.values()] == [0.1, 0.3, 0.1]


def test_a_commands_orphans_are_counted_and_other_children_are_not_awaited():
    orphan = (
        "import os, time\nif not os.fork():\n os.close(1)\n while time.process_time() < 0.3: pass"
    )
    with subprocess.Popen(["sleep", "60"]) as server:
        cost = metered([sys.executable, "-c", orphan])
        assert server.poll() is None
        server.kill()
    assert cost.cpu_s >= 0.3


@pytest.mark.sweep
def test_our_cases_run(tmp_path, capsys):
    """The peer is left out, since MetaSchedule takes a minute to start."""
    conv = Model(written(tmp_path / "conv.onnx", CONV, (16, 8, 3, 3)))
    ranged = written(tmp_path / "ranged.onnx", RANGED, (24, 8))
    plan = Plan(
        (conv, Model(ranged, most_tokens=8, timed_tokens=(2, 6))),
        yardstick=conv,
        folder=tmp_path / "results",
        peer_folder=tmp_path / "peer",
        seeds=(0,),
        long_trials=3,
        overhead_trials=2,
        timing_s=0,
        flags=("--trials=2",),
    )
    cost.run(plan, ["conv", "ranged", "group", "overheads"])
    printed = capsys.readouterr().out
    figures = json.loads(printed.splitlines()[-1])
    assert figures.keys() >= {"conv", "ranged", "group", "overheads", "ranking's share"}
    assert "released_cpu_s" in figures["conv"].keys() - figures["ranged"].keys()
    assert not [path for path in plan.current.iterdir() if path.is_dir()]
    cost.run(plan, ["summary"])
    assert capsys.readouterr().out == printed
