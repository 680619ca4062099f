"""Serves a tuned MobileNet under Poisson load while torch trains a network on the same cores."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from benchmarks import harness, models
from trimfleet.client.gate import Gate
from trimfleet.runtime import load
from trimfleet.runtime.load_generator import arrivals, percentile

SERVED, TRAINED, RATE, SECONDS, ROUNDS = "mobilenet_v1", "smallcnn", 25.0, 20, 3
BATCH_SIZES, SLO_OVER_ALONE = (1, 2, 4, 8, 16, 32), 2.0
_Way = tuple[
    Callable[[float], object], Callable[[Future[Any]], Iterator[int]], Callable[[int], object]
]
"""How a call is served, which batch sizes are trained meanwhile, and how."""


def _trainer() -> Callable[[int], None]:
    network, inputs = models.build(TRAINED)
    images = torch.randn(max(BATCH_SIZES), *inputs["x"].shape[1:])
    optimiser = torch.optim.SGD(network.parameters(), lr=0.01)
    labels = torch.arange(len(images)) % 10

    def step(batch: int) -> None:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images[:batch]), labels[:batch]).backward()
        optimiser.step()

    return step


def _latencies(call: Callable[[float], object], seed: int) -> list[float]:
    began, latencies = time.monotonic(), []
    for due in itertools.takewhile(lambda moment: moment < SECONDS, arrivals(RATE, seed)):
        time.sleep(max(0.0, began + due - time.monotonic()))
        call(began + due)
        latencies.append(1e3 * (time.monotonic() - began - due))
    return latencies


def measure() -> harness.Figures:
    model, step = load(harness.tune(SERVED, "--trials", "0")[0]), _trainer()
    feed, server = harness.onnx_runtime(SERVED)[0], ThreadPoolExecutor(1)
    server.submit(model.run, feed).result()
    slo_ms = SLO_OVER_ALONE * percentile(
        server.submit(_latencies, lambda _: model.run(feed), 99).result(), 99
    )
    gate = Gate(model, slo_ms=slo_ms)
    batch = gate.calibrate(feed, step, BATCH_SIZES, rate=RATE)

    def ungated(size: int, serving: Future[Any]) -> Iterator[int]:
        return itertools.takewhile(lambda _: size and not serving.done(), itertools.repeat(size))

    def gated(serving: Future[Any]) -> Iterator[int]:
        while not serving.done():
            yield from filter(None, [gate.admit(timeout_s=0.1)])

    def direct(_: float) -> object:
        return model.run(feed)

    yielding, unasked = functools.partial(gate.train, step), functools.partial(ungated, batch)
    ways: dict[str, _Way] = {
        "alone": (direct, functools.partial(ungated, 0), step),
        "gated": (lambda arrived: gate.run(feed, arrived=arrived), gated, yielding),
        "priority_only": (direct, unasked, yielding),
        "ungated": (direct, unasked, step),
    }
    latencies, trained = {name: list[float]() for name in ways}, dict.fromkeys(ways, 0)
    for seed, (name, (call, batches, train)) in itertools.product(
        range(1, ROUNDS + 1), ways.items()
    ):
        serving = server.submit(_latencies, call, seed)
        for size in batches(serving):
            train(size)
            trained[name] += size
        latencies[name] += serving.result()
    figures = {"slo_ms": slo_ms, "batch": batch, "calls": len(latencies["gated"])}
    for name, seen in latencies.items():
        figures[f"{name}_violations"] = sum(ms > slo_ms for ms in seen) / len(seen)
        figures[f"{name}_examples_per_s"] = trained[name] / (ROUNDS * SECONDS)
    return figures
