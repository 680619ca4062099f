"""The ways to serve a set of models that `make bench-serve` compares."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import onnxruntime

from benchmarks.harness import THREADS
from benchmarks.serve_models import Tenant
from trimfleet.runtime import load
from trimfleet.server import Engine, Rules

Way = Sequence[Callable[[float], Future[Any]]]
"""For each model, a function that submits a request, given the moment at which it arrived."""

FIXED_BLOCKS = {
    "1 call": Rules(block_calls=1, picks_versions=False),
    "6 calls": Rules(block_calls=6, ends_early=False, picks_versions=False),
}
WITH_VERSIONS = Rules(block_calls=0)
ADAPTIVE = replace(WITH_VERSIONS, picks_versions=False)
AS_PUBLISHED = replace(ADAPTIVE, ends_early=False, lends_cores=False, late_go_last=False)
LEFT_OUT = {
    "no early end": replace(ADAPTIVE, ends_early=False),
    "no lent cores": replace(ADAPTIVE, lends_cores=False),
    "late in turn": replace(ADAPTIVE, late_go_last=False),
    "none of the three": AS_PUBLISHED,
}


def _queued(runs: Sequence[Callable[[], Any]], callers: int | None, stack: ExitStack) -> Way:
    """One queue with so many `callers`, or without any, a thread for each model."""
    shared = callers and stack.enter_context(ThreadPoolExecutor(callers))
    queues = [shared or stack.enter_context(ThreadPoolExecutor(1)) for _ in runs]
    pairs = zip(queues, runs, strict=True)
    return [functools.partial(_submit, queue, run) for queue, run in pairs]


def _submit(queue: ThreadPoolExecutor, run: Callable[[], Any], arrived: float) -> Future[Any]:
    return queue.submit(run)


def _settings(
    runs: Callable[[int, bool], list[Callable[[], Any]]], stack: ExitStack
) -> dict[str, Way]:
    """`runs` takes the threads of a model, and whether other models run at the same time."""
    single = runs(1, True)
    return {
        "one queue": _queued(runs(THREADS, False), 1, stack),
        "one queue, a core a request": _queued(single, THREADS, stack),
        "a thread each, on one core": _queued(single, None, stack),
        "a thread each, on all cores": _queued(runs(THREADS, True), None, stack),
    }


def onnx_runtime(tenants: Sequence[Tenant], stack: ExitStack) -> dict[str, Way]:
    """Its idle threads spin by default, on cores that another session needs."""

    def run(tenant: Tenant, threads: int, crowded: bool) -> Callable[[], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if crowded:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(str(tenant.source), options)
        return functools.partial(session.run, None, tenant.feed)

    return _settings(lambda *setting: [run(each, *setting) for each in tenants], stack)


def first_come(tenants: Sequence[Tenant], stack: ExitStack) -> dict[str, Way]:
    def runs(threads: int, crowded: bool) -> list[Callable[[], Any]]:
        models = (load(each.folder, threads=threads) for each in tenants)
        return [functools.partial(m.run, t.feed) for m, t in zip(models, tenants, strict=True)]

    return _settings(runs, stack)


def _to_engine(engine: Engine, name: str, feed: Mapping[str, Any], arrived: float) -> Future[Any]:
    return engine.submit(name, feed, arrived=arrived)


def through(engine: Engine, tenants: Sequence[Tenant]) -> Way:
    for each in tenants:
        engine.add(each.name, each.folder, each.target_s)
    return [functools.partial(_to_engine, engine, each.name, each.feed) for each in tenants]
