"""The admission gate, for a process that serves a tuned model and trains on the same device."""

import contextlib
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from trimfleet.client.gate.governor import Governor
from trimfleet.client.gate.interference import CoRun, Interference, Weight
from trimfleet.client.gate.weighing import weigh_model, weigh_step
from trimfleet.core.budget import require_positive
from trimfleet.core.errors import BadInputError, WrongStateError
from trimfleet.core.serving import Sampling
from trimfleet.runtime.load_generator import arrivals, percentile, serve

TrainingStep = Callable[[int], object]
"""Trains for one step, on a batch of that size."""
_Result = TypeVar("_Result")

_LOOK_EVERY_S = 0.05
# The next call of a queue begins within this long, so the device is not taken for idle before.
_SETTLING_S = 2e-4
# Larger batches are not co-run once the latency is this many times the SLO.
_HOPELESS = 1.5
# Idle threads of either side otherwise spin, and then wait whole time slices for the other's.
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "TVM_THREAD_POOL_SPIN_COUNT": "0"}


def _give_way() -> None:
    """For this thread and those that it starts. Only root could undo it."""
    with contextlib.suppress(OSError):  # Some sandboxes forbid or lack it; co-runs will tell.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _nothing_fits(runs: Sequence[CoRun], slo_ms: float) -> str:
    said = f"no batch size fits within {slo_ms:g} ms: "
    said += f"the tail latency is {runs[0].tail_ms:.3g} ms alone"
    if len(runs) > 1:
        said += f", and {runs[1].tail_ms:.3g} ms beside a batch of {runs[1].training.batch}"
    unset = [f"{k}={v}" for k, v in _NO_SPINNING.items() if os.environ.get(k, "").upper() != v]
    first = f"Start Python with {' '.join(unset)}. Failing that, give" if unset else "Give"
    return f"{said}. {first} smaller steps, a lower rate or a looser SLO."


class Gate:
    """Admits training steps between a model's calls, within its SLO.

    Serve through `run`, from any threads, and `train` for each batch size of `steps`.

    A step starts only while no call is being served, is only as large as the SLO allows, and gives
    way to the calls that arrive meanwhile.
    """

    def __init__(self, model: Any, *, slo_ms: float, percentile: float = 99.0) -> None:
        require_positive(slo_ms=slo_ms)
        Sampling(percentile).validate()
        self.model, self.slo_ms, self.percentile = model, slo_ms, percentile
        self.interference: Interference | None = None
        self.calls = self.misses = 0
        self._inference, self._governor = Weight(), Governor((), percentile)
        self._state, self._serving, self._closed = threading.Condition(), 0, False
        self._trainer = ThreadPoolExecutor(1, "training", _give_way)

    # Serving.

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        with self._state:
            self._serving += 1
        try:
            yield
        finally:
            with self._state:
                self._serving -= 1
                self._state.notify_all()

    def run(self, inputs: Mapping[str, Any], *, arrived: float | None = None) -> Any:
        """As the model's. `arrived` is on `time.monotonic`'s clock, if the request has waited."""
        arrived = time.monotonic() if arrived is None else arrived
        with self._busy():
            outputs = self.model.run(inputs)
            with self._state:
                missed = 1e3 * ((now := time.monotonic()) - arrived) > self.slo_ms
                self.calls, self.misses = self.calls + 1, self.misses + missed
                self._governor.see(now, missed=missed)
        return outputs

    # Training.

    def _calibrated(self) -> Interference:
        if self.interference is None:
            raise WrongStateError("the gate knows nothing yet. Call `calibrate` first.")
        return self.interference

    def _idle(self, timeout_s: float) -> bool:
        with self._state:
            if not self._serving:
                return True
            self._state.wait_for(lambda: not self._serving, timeout_s)
        time.sleep(_SETTLING_S)
        return not self._serving

    def admit(self, timeout_s: float = math.inf) -> int:
        """Waits until a step may start, and returns its batch size; 0 if closed, or too late."""
        self._calibrated()
        deadline = time.monotonic() + timeout_s
        while not self._closed:
            wait_s = max(0.0, min(_LOOK_EVERY_S, deadline - time.monotonic()))
            if self._idle(wait_s):
                with self._state:
                    if batch := self._governor.batch(time.monotonic()):
                        return batch
                    self._state.wait(wait_s)
            if not wait_s:
                break
        return 0

    def steps(self) -> Iterator[int]:
        return iter(self.admit, 0)

    def train(self, step: Callable[[int], _Result], batch: int) -> _Result:
        """Calls `step(batch)` in the gate's own thread, which has the lowest priority."""
        return self._trainer.submit(step, batch).result()

    def close(self) -> None:
        """Ends `steps`, from any thread. Serving goes on."""
        self._closed = True

    # The model of interference.

    def _weigh(self, step: TrainingStep, batch: int) -> Weight:
        return self.train(functools.partial(weigh_step, step), batch)

    def _co_run(
        self,
        call: Callable[[], object],
        due: Sequence[float],
        step: Callable[[], object] | None,
        server: ThreadPoolExecutor,
    ) -> float:
        def served() -> None:
            with self._busy():
                call()

        began = time.monotonic()
        serving = server.submit(serve, [(at, served) for at in due], began, began + 2 * due[-1])
        while step and not serving.done():
            if self._idle(_LOOK_EVERY_S):
                step()
        return 1e3 * percentile([latency for latency, _ in serving.result()], self.percentile)

    def calibrate(
        self,
        inputs: Mapping[str, Any],
        step: TrainingStep,
        batch_sizes: Sequence[int],
        *,
        rate: float,
        calls: int = 200,
    ) -> int:
        """Co-runs Poisson `calls`, at the `rate` a second that is expected, with real steps.

        Returns the largest batch size that fits. Call it before serving begins.
        """
        require_positive(rate=rate, calls=calls, batch_sizes=min(batch_sizes, default=0))
        call = functools.partial(self.model.run, inputs)
        due = [*itertools.islice(arrivals(rate, 0), calls)]
        weights = [self._weigh(step, batch) for batch in sorted(set(batch_sizes))]
        with ThreadPoolExecutor(1) as server:  # A model pins the thread that it runs in.
            self._inference = server.submit(weigh_model, self.model, inputs).result()
            server.submit(call).result()
            runs = [CoRun(self._inference, Weight(), self._co_run(call, due, None, server))]
            for weight in weights:
                if runs[-1].tail_ms < _HOPELESS * self.slo_ms:
                    training = functools.partial(self.train, step, weight.batch)
                    tail_ms = self._co_run(call, due, training, server)
                    runs.append(CoRun(self._inference, weight, tail_ms))
        self.interference = found = Interference(runs)
        fitting = [
            each.batch
            for each in weights
            if len(runs) > 1 and found.fits(self._inference, each, self.slo_ms)
        ]
        if not fitting:
            self.interference = None
            raise BadInputError(_nothing_fits(runs, self.slo_ms))
        with self._state:
            self._governor = Governor(fitting, self.percentile)
        return max(fitting)

    def largest_batch(self, step: TrainingStep, batch_sizes: Sequence[int]) -> int:
        """For any step, without co-running it; 0 if none fits. It runs once at each size tried."""
        found = self._calibrated()

        def fits(batch: int) -> bool:
            return found.fits(self._inference, self._weigh(step, batch), self.slo_ms)

        return max(itertools.takewhile(fits, sorted(batch_sizes)), default=0)
