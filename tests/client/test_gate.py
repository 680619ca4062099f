import errno
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from trimfleet.client.gate import CoRun, Gate, Interference, Weight
from trimfleet.client.gate.governor import Governor
from trimfleet.client.gate.weighing import weigh_step
from trimfleet.core.errors import BadInputError, WrongStateError
from trimfleet.runtime import load
from trimfleet.runtime.load_generator import arrivals, percentile, serve


def step_of(width):
    layer = torch.nn.Linear(width, width, bias=False)
    return lambda batch: layer(torch.ones(batch, width)).sum().backward()


def test_a_step_is_weighed():
    weight = weigh_step(step_of(64), 8)
    assert (weight.flops, weight.batch) == (2 * 2 * 8 * 64 * 64, 8)
    assert 2 * 4 * 64 * 64 < weight.moved_bytes < 8 * 4 * 64 * 64


def test_the_model_predicts_a_pair_that_it_has_not_seen():
    def run(served, batch):
        inference = Weight(served * 1e9, served * 1e7, 1)
        training = Weight(batch * 1e8, 1e7 + batch * 1e6, batch)
        return CoRun(inference, training if batch else Weight(), 1 + 4 * served + 0.5 * batch)

    model = Interference([run(served, batch) for served in (1, 3) for batch in (0, 2, 8, 32)])
    unseen = run(2, 16)
    assert model.tail_ms(unseen.inference, unseen.training) == pytest.approx(17, rel=0.02)
    assert [model.fits(unseen.inference, unseen.training, slo_ms) for slo_ms in (16, 18)] == [
        False,
        True,
    ]


def test_misses_stop_training_until_calls_have_made_up_for_them():
    governor, sizes = Governor([1, 4, 16], 99), []
    for call in range(2000):
        governor.see(call / 100, missed=call in (0, 1, 2))
        sizes.append(governor.batch(call / 100))
    assert [size for n, size in enumerate(sizes) if n == 0 or size != sizes[n - 1]] == [
        16,
        0,
        4,
        16,
    ]
    assert sizes.count(0) == pytest.approx(200, abs=3)
    for _ in range(30):
        governor.see(20, missed=True)
    assert [governor.batch(now) for now in (21, 26)] == [0, 4]  # With no calls, by the clock.


def test_a_step_that_was_seen_to_miss_never_fits():
    served, tails = Weight(1e9, 1e7, 1), (5, 6, 6, 6, 31)
    steps = [Weight(1e8 * batch, 1e6 * batch, batch) for batch in range(6)]
    model = Interference([CoRun(served, *run) for run in zip(steps, tails, strict=False)])
    assert [model.fits(served, step, 20) for step in steps[3:]] == [True, False, False]


def test_latency_counts_from_the_intended_arrival():
    began = time.monotonic()
    results = serve([(0.0, lambda: time.sleep(0.05))] * 3, began, began + 60)
    assert all(latency >= 0.05 * n for n, (latency, _) in enumerate(results, 1))
    assert serve([(0.0, pytest.fail)], began, began)[0][1] is None
    assert percentile(range(1, 201), 99) == 198 and percentile([7], 99) == 7
    moments = arrivals(100, seed=1)
    assert [next(moments) for _ in range(10_000)][-1] == pytest.approx(100, rel=0.03)


def test_no_step_starts_while_a_call_is_served(tuned, monkeypatch):
    def lacking(*_):
        raise OSError(errno.EINVAL, "no such policy")

    # As in some sandboxes. At the lowest priority, steps would starve beside other tests.
    monkeypatch.setattr(os, "sched_setscheduler", lacking)
    model, step = load(tuned[0] / "out"), step_of(8)
    feed = {port.name: torch.ones(port.shape).numpy() for port in model.manifest.inputs}
    with pytest.raises(BadInputError, match="no batch size fits within 1e-06 ms"):
        Gate(model, slo_ms=1e-6).calibrate(feed, step, [1], rate=500, calls=10)
    gate = Gate(model, slo_ms=1e6)
    with pytest.raises(WrongStateError, match="calibrate"):
        gate.admit()
    assert gate.calibrate(feed, step, [1, 4], rate=500, calls=20) == gate.admit(timeout_s=0) == 4
    assert gate.largest_batch(step_of(4), [1, 2]) == 2
    inside, release, run = threading.Event(), threading.Event(), model.run
    model.run = lambda inputs: (inside.set(), release.wait(), run(inputs))[2]
    (serving := threading.Thread(target=gate.run, args=[feed])).start()
    inside.wait()
    assert gate.admit(timeout_s=0.1) == 0
    release.set()
    serving.join()
    assert (next(gate.steps()), gate.calls, gate.misses) == (4, 1, 0)
    gate.close()
    assert list(gate.steps()) == []


def test_steps_give_way_and_their_caller_does_not():
    gate, before = Gate(None, slo_ms=10), os.sched_getscheduler(0)
    assert gate.train(lambda batch: (batch, os.sched_getscheduler(0)), 4) == (4, os.SCHED_IDLE)
    assert os.sched_getscheduler(0) == before
    with pytest.raises(ZeroDivisionError):
        gate.train(lambda batch: 1 / batch, 0)


def test_the_example_trains(tuned):
    script = Path(__file__).parents[2] / "examples/train_beside_serving.py"
    # At the lowest priority, its steps would starve beside other tests.
    code = f"""
import os, runpy
os.sched_setscheduler = lambda *_: None
runpy.run_path({str(script)!r}, run_name="__main__")
"""
    command = [sys.executable, "-Pc", code, tuned[0] / "out", "60000", "1000", "0.5"]
    said = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
    assert "up to 4096 fit" in said and "; 0 of " in said
