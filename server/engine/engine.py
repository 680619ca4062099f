"""The engine: takes requests for several models, and answers each through a future."""

import asyncio
import ctypes
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from trimfleet.core.errors import BadInputError, TrimfleetError, UnavailableError, WrongStateError
from trimfleet.core.system.host import usable_threads
from trimfleet.runtime import load
from trimfleet.runtime.choosing import choose
from trimfleet.runtime.native import NativeModel
from trimfleet.runtime.tensors import Array
from trimfleet.server.engine import batching
from trimfleet.server.engine.dispatcher import MOST_CORES, Dispatcher, RunWhole, Submission
from trimfleet.server.engine.policy import Profile, Rules, VersionChoice, choose_versions
from trimfleet.server.engine.profiling import elements_at, measure_costs
from trimfleet.server.engine.runs import CallByCall, Feed, OneBlock, Run, Runnable
from trimfleet.server.engine.served import Batch, LoadedModel, no_such_model

# Without a target, a model gets this many times its latency, and at least so many seconds.
_DEFAULT_LATENCIES, _LEAST_DEFAULT_S = 10, 0.1
# A run that measures a model is due this much later, so other requests overtake it.
_MEASURING_S = 1.0


@dataclass(frozen=True)
class Activity:
    """What an engine has done since it began. `batched` counts requests that joined another.

    `other_versions` counts the calls that ran another kernel than their plan's own. `slowdown` is
    how much longer than in their profiles calls have lately taken. `deciding_s` is the time that
    was spent between blocks.
    """

    blocks: int
    blocks_ended_early: int
    other_versions: int
    batched: int
    slowdown: float
    deciding_s: float


class _Answer(Future[list[Any]]):
    """A request's future. Cancelling it takes the request out of the queue, unless it has begun."""

    withdraw: Callable[[Future[Any]], None]

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self.withdraw(self)
        return cancelled


class Engine:
    """Runs several tuned models on one set of cores, each within its own latency target.

    By default it uses all the `cores` in this process's affinity and CPU quota. Any thread may call
    its methods. It does not survive a `fork`.

    It completes futures on a thread of its own. Given an event `loop`, it does so there, which
    saves waking a thread. Make and close it on that loop, and call `add` from another thread.
    """

    def __init__(
        self,
        cores: int | None = None,
        rules: Rules | None = None,
        *,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        most = min(len(os.sched_getaffinity(0)), MOST_CORES)
        if cores is not None and not (isinstance(cores, int) and 1 <= cores <= most):
            raise BadInputError(
                f"cores must be from 1 to {most} (the most that this process can use), "
                f"not {cores!r}"
            )
        self.cores = cores or min(usable_threads(), most)
        self._models: dict[str, LoadedModel] = {}
        self._batches: dict[int, Batch] = {}
        self._tickets, self._batched = itertools.count(1), 0
        self._lock, self._closing = threading.Lock(), threading.Lock()
        self._drained = threading.Condition(self._lock)
        self._closed = False
        self._last_activity: Activity | None = None
        self._run_whole = RunWhole(self._perform_one_block)
        self._dispatcher = Dispatcher(self.cores, rules or Rules(), self._finished)
        self._loop, self._collector = loop, threading.current_thread()
        if loop:
            loop.add_reader(self._dispatcher.pipe, self._dispatcher.collect)
        else:
            self._collector = threading.Thread(target=self._collect, daemon=True)
            self._collector.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def models(self) -> Mapping[str, LoadedModel]:
        """Those that it serves now, by name."""
        return MappingProxyType(self._models)

    def add(
        self,
        name: str,
        folder: str | os.PathLike[str],
        target_s: float | None = None,
        *,
        gpu: int = 0,
    ) -> LoadedModel:
        """Loads a tuned model, measures it, and then serves it. Other requests go on meanwhile.

        It takes the place of a model of the same name, which still answers those that it has.
        Without a target, it gets ten times its latency, and at least 100 ms.
        """
        if target_s is not None and not 0 < target_s < math.inf:
            raise BadInputError(
                f"the latency target of {name!r} must be a positive number of seconds, "
                f"not {target_s!r}"
            )
        self._require_other_thread("add")
        runnable = self._load(Path(folder), gpu)
        manifest = runnable.manifest
        choice = None
        if runnable.runner.version:
            choice = choose_versions(runnable.calls, manifest.versions, self.cores)
        measure = functools.partial(self._measure, runnable, choice)
        costs = measure_costs(runnable, self.cores, measure, choice)
        if costs.problem and name in self._models and not self._models[name].costs.problem:
            raise TrimfleetError(
                f"{folder} fails on sample inputs, so it does not replace the working model "
                f"{name!r}: {costs.problem}"
            )
        latency_s = costs.least_s(elements_at(manifest, manifest.commonest_sizes))
        target_s = target_s or max(_DEFAULT_LATENCIES * latency_s, _LEAST_DEFAULT_S)
        most_rows = 0 if runnable.exact_cores else batching.most_rows(manifest, measure, self.cores)
        served = LoadedModel(name, target_s, latency_s, most_rows, runnable, costs)
        with self._lock:
            self._require_open()
            self._models = self._models | {name: served}
        return served

    def remove(self, name: str) -> None:
        """The requests that the model has already are still answered."""
        with self._lock:
            gone = self.model(name)
            self._models = {key: each for key, each in self._models.items() if each is not gone}

    def model(self, name: str) -> LoadedModel:
        try:
            return self._models[name]
        except KeyError:
            raise no_such_model(repr(name), self._models) from None

    def submit(self, name: str, inputs: Feed, *, arrived: float | None = None) -> Future[list[Any]]:
        """As `Model.run`, but returns at once. Leave the inputs unchanged until the future is done.

        The target counts from `arrived`, a `time.monotonic()`, or else from now. Raises
        BadInputError, NotFoundError or OverloadedError at once. The future's callbacks run on the
        engine's one thread for answers, so they should be short.
        """
        served, now = self.model(name), time.monotonic()
        run, answer = served.runnable.prepare(inputs), _Answer()
        answer.withdraw = self._withdraw
        rows = len(run.inputs[0]) if served.most_rows else 0
        deadline = (now if arrived is None else arrived) + served.target_s
        batch = Batch(served.runnable, run, deadline, [(answer, rows)], served)
        with self._lock:
            self._require_open()
            served.require_room(self.cores)
            self._dispatch(self._joined(served, batch, now) if rows else batch)
        return answer

    def activity(self) -> Activity:
        with self._lock:
            return self._last_activity or self._activity()

    def close(self) -> None:
        """Refuses new requests, waits for the others' answers, and ends the threads."""
        if not self._loop:
            self._require_other_thread("close")
        with self._closing:
            if self._last_activity:
                return
            with self._lock:
                self._closed = True
            if self._loop:
                self._loop.remove_reader(self._dispatcher.pipe)
                while self._batches:
                    self._dispatcher.collect()
            with self._lock:
                self._drained.wait_for(lambda: not self._batches)
                self._last_activity, self._models = self._activity(), {}
            self._dispatcher.stop()
            if not self._loop:
                self._collector.join()
            self._dispatcher.free()

    def _collect(self) -> None:
        while self._dispatcher.collect():
            pass

    def _require_other_thread(self, method: str) -> None:
        if threading.current_thread() is self._collector:
            raise WrongStateError(
                f"`{method}` would deadlock here: it waits for requests to finish, and this is the "
                "thread that completes their futures. Call it from another thread."
            )

    def _activity(self) -> Activity:
        counts = self._dispatcher.counts()
        done = counts.blocks, counts.blocks_ended_early, counts.other_versions, self._batched
        return Activity(*done, counts.slowdown, counts.deciding_s)

    def _require_open(self) -> None:
        if self._closed:
            raise UnavailableError("the engine is closed")

    def _load(self, folder: Path, gpu: int) -> Runnable:
        """`load` would choose the model and its threads for the process's cores, not for ours."""
        chosen, manifest = choose(folder, self.cores, gpu)
        threads = max(1, min(manifest.threads, self.cores))
        model = load(chosen, threads=threads, gpu=gpu)
        if isinstance(model, NativeModel) and CallByCall.suits(model):
            return CallByCall(model)
        return OneBlock(model, threads, self.cores, self._run_whole)

    def _measure(
        self, runnable: Runnable, choice: VersionChoice | None, inputs: Feed, cores: int
    ) -> tuple[list[Array], Array]:
        seconds, answer = np.zeros(len(runnable.calls)), Future[list[Array]]()
        blank = Profile({cores: seconds}, choice)
        run, deadline = runnable.prepare(inputs), time.monotonic() + _MEASURING_S
        with self._lock:
            self._require_open()
            batch = Batch(runnable, run, deadline, [(answer, 0)], seconds=seconds)
            self._hand_over(batch, blank, 1.0, _MEASURING_S, cores)
        return answer.result(), seconds + run.seconds

    def _hand_over(
        self, batch: Batch, profile: Profile, scale: float, target_s: float, exact_cores: int
    ) -> None:
        batch.ticket, batch.profile, run = next(self._tickets), profile, batch.run
        submission = Submission(
            ctypes.addressof(batch.runnable.runner),
            profile.address,
            run.addresses and ctypes.addressof(run.addresses),
            run.values and ctypes.addressof(run.values),
            None if batch.seconds is None else batch.seconds.ctypes.data,
            *(batch.ticket, scale, batch.deadline, target_s, exact_cores),
        )
        self._batches[batch.ticket] = batch
        try:
            self._dispatcher.submit(submission)
        except MemoryError:
            del self._batches[batch.ticket]
            raise

    def _dispatch(self, batch: Batch) -> None:
        served = batch.served
        assert served
        profile, scale = served.costs.of(batch.elements)
        exact_cores = batch.runnable.exact_cores
        self._hand_over(batch, profile, scale, served.target_s, exact_cores)
        held = self.cores if batch.runnable.runner.one_at_a_time else max(1, exact_cores)
        batch.cost_s = profile.on_one_core_s * scale * held
        served.pending += len(batch.answers)
        served.backlog_s += batch.cost_s
        if batch.row_shapes:
            served.joinable[batch.row_shapes] = batch

    def _forget(self, batch: Batch) -> None:
        del self._batches[batch.ticket]
        if served := batch.served:
            served.pending -= len(batch.answers)
            served.backlog_s -= batch.cost_s
            if served.joinable.get(batch.row_shapes) is batch:
                del served.joinable[batch.row_shapes]
        if self._closed:
            self._drained.notify_all()

    def _joined(self, served: LoadedModel, batch: Batch, now: float) -> Batch:
        """The new batch, with the requests of a waiting one if it is worth joining them."""
        batch.row_shapes = tuple(array.shape[1:] for array in batch.run.inputs)
        waiting = served.joinable.get(batch.row_shapes)
        if not waiting or len(waiting.run.inputs[0]) + len(batch.run.inputs[0]) > served.most_rows:
            return batch
        deadline = min(waiting.deadline, batch.deadline)
        sizes = waiting.elements, batch.elements
        if not batching.should_join(served.costs, *sizes, deadline - now, served.target_s):
            return batch
        names = (port.name for port in served.manifest.inputs)
        arrays = batching.joined(waiting.run.inputs, batch.run.inputs)
        try:
            run: Run = served.runnable.prepare(dict(zip(names, arrays, strict=True)))
        except BadInputError:  # The model does not take every size in its range.
            return batch
        if not self._dispatcher.withdraw(waiting.ticket):
            return batch
        self._forget(waiting)
        self._batched += 1
        batch.run, batch.deadline = run, deadline
        batch.answers = waiting.answers + batch.answers
        return batch

    def _withdraw(self, answer: Future[Any]) -> None:
        """A batch stays until all of its requests are cancelled."""
        with self._lock:
            if self._closed:  # `close` may be waiting for its ticket.
                return
            batch = next((each for each in self._batches.values() if answer in each.futures), None)
            if not batch or not all(future.cancelled() for future in batch.futures):
                return
            if not self._dispatcher.withdraw(batch.ticket):
                return
            self._forget(batch)
        batch.answer(None)

    def _perform_one_block(self, ticket: int) -> None:
        batch = self._batches[ticket]
        assert isinstance(batch.runnable, OneBlock)
        batch.runnable.perform(batch.run)

    def _finished(self, ticket: int, had_memory: bool) -> None:
        with self._lock:
            self._forget(batch := self._batches[ticket])
        error = batch.run.error
        if not (error or had_memory):
            error = TrimfleetError("the host ran out of memory while it ran this request")
        batch.answer(error)
