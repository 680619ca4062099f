"""The stage that times a suite beside the peer that its `option` names, if any.

Beside `torch.compile` it reports only on that, since an earlier stage has done so on ours.
"""

import functools
import math
import statistics
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.gpu_check.host import energy
from benchmarks.gpu_check.host.contender import Answer, Contender, LostError, Request
from benchmarks.gpu_check.host.results import (
    COMPILED,
    CONTROL,
    OURS,
    Compared,
    Metered,
    Timed,
)
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.host.tuning import standings_of
from benchmarks.gpu_check.networks import Floats
from benchmarks.gpu_check.plan import ROOT, Plan
from trimfleet.core.precision import Precision

RECORDED = "ONNX Runtime"
_MODEL_ROUNDS, _MODEL_TURN_S = 15, 0.02
_LAYER_ROUNDS, _LAYER_TURN_S = 7, 0.003
_ANSWER_S, _OVERTIME_S = 20, 2
# A contender may take this share of what is left of the stage to get ready.
_READYING_SHARE = 0.8
_ALLOWED_ERROR = {
    Precision.FLOAT32: 1e-4,
    Precision.TF32: 1e-2,
    Precision.FLOAT16: 1e-2,
    Precision.BFLOAT16: 5e-2,
}


def _error(got: Floats, wanted: Floats) -> float:
    if got.shape != wanted.shape:
        return math.inf
    return float(np.linalg.norm(got.astype(float) - wanted) / np.linalg.norm(wanted))


class Race:
    """One suite's contenders. One that is lost is reported, and the others go on."""

    def __init__(self, stage: Stage, plan: Plan) -> None:
        self._stage, self._suite, self._peer = stage, plan.suites[stage.suite], stage.option
        self._contenders = {OURS: Contender(stage.command("ours"))}
        if self._peer != COMPILED:
            self._contenders[CONTROL] = Contender(stage.command("ours"))
        if self._peer:
            self._contenders[self._peer] = Contender(stage.command("peer"))

    def _ask(self, name: str, request: Request, patience_s: float = _ANSWER_S) -> Answer | None:
        if name not in self._contenders:
            return None
        if name == self._peer:  # The stage must not be killed for its sake.
            patience_s = min(patience_s, self._stage.left_s + _OVERTIME_S)
        try:
            return self._contenders[name].ask(request, patience_s)
        except LostError as lost:
            del self._contenders[name]
            what = (
                "the model"
                if request.layer is None
                else self._suite.layers[request.layer].task.name
            )
            if name == self._peer:
                self._stage.absent(f"{name} on {what}: {lost}", name if lost.late else "")
            else:
                self._stage.problem(f"{name} on {what}: {lost}")
            return None

    def _in_turns(self, requests: dict[str, Request], rounds: int) -> dict[str, list[float]]:
        """The seconds of those that lasted. The order flips, since going first may matter."""
        seconds: dict[str, list[float]] = {name: [] for name in requests}
        for number in range(rounds):
            for name in reversed(requests) if number % 2 else requests:
                if answer := self._ask(name, requests[name]):
                    seconds[name].append(answer.seconds)
        return {name: times for name, times in seconds.items() if len(times) == rounds}

    def _timed(self, name: str, seconds: dict[str, list[float]]) -> Timed:
        low, median, high = statistics.quantiles(seconds[name], method="inclusive")
        timed = Timed(self._suite.name, name, 1e6 * median, (high - low) / median)
        if name != OURS and OURS in seconds:
            pairs = zip(seconds[OURS], seconds[name], strict=True)
            timed.ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        return timed

    def time_model(self) -> dict[str, float]:
        """Returns the median seconds of the contenders that this stage reports on."""
        requests = {}
        # One at a time, or cuDNN would choose its algorithms on a busy GPU.
        for name in list(self._contenders):
            if answer := self._ask(name, Request(), _READYING_SHARE * self._stage.left_s):
                requests[name] = Request(runs=math.ceil(_MODEL_TURN_S / answer.seconds))
        seconds = self._in_turns(requests, _MODEL_ROUNDS)
        names = [name for name in seconds if self._peer != COMPILED or name == COMPILED]
        for name in names:
            self._stage.results.add(self._timed(name, seconds))
        return {name: statistics.median(seconds[name]) for name in names if name != CONTROL}

    def compare_outputs(self, names: list[str]) -> None:
        """After the timing, so that a kernel that goes wrong when it is repeated is found too."""
        outputs = {RECORDED: np.load(ROOT / self._suite.expected)}
        for name in names:
            path = Path(self._stage.scratch, "output.npy")
            if self._ask(name, Request(save=str(path))):
                outputs[name] = np.load(path)
        pairs = [(name, RECORDED) for name in names if name in outputs]
        if OURS in outputs and self._peer in outputs:
            pairs.append((OURS, self._peer))
        wrong: set[str] = set()
        for name, against in pairs:
            error, allowed = (
                _error(outputs[name], outputs[against]),
                _ALLOWED_ERROR[self._suite.precision],
            )
            right = error <= (allowed if against == RECORDED else 2 * allowed)  # Both have rounded.
            known = error if math.isfinite(error) else None
            self._stage.results.add(Compared(self._suite.name, name, against, right, known))
            if not right and not wrong & {name, against}:
                wrong.add(name)
                report = self._stage.problem if name == OURS else self._stage.absent
                report(f"the output of {name} differs from that of {against} by {error:.2g}")

    def meter(self, seconds: dict[str, float]) -> None:
        meters, problem = energy.meters_of(self._stage.card())
        if not meters:
            self._stage.absent(f"no energy: {problem}")
            return
        for name, each_s in seconds.items():
            if self._stage.left_s < energy.WORK_S:
                self._stage.absent(f"no time was left for the energy of {name}")
                continue
            work = functools.partial(
                self._ask, name, Request(runs=math.ceil(energy.WORK_S / each_s))
            )
            answer, watts = energy.watts_during(work, meters)
            if answer and watts:
                mj = 1e3 * watts * answer.seconds
                self._stage.results.add(Metered(self._suite.name, name, mj, watts))
            elif answer:
                self._stage.absent(f"the meter gave no figure for {name}")

    def time_layers(self) -> None:
        """Ours with its epilogue, beside torch's bare operator. So the comparison favours torch."""
        for place, layer in enumerate(self._suite.layers):
            if not self._stage.left_s:
                self._stage.absent(f"{len(self._suite.layers) - place} layers were not reached")
                return
            if not (ours := self._ask(OURS, Request(place))):
                return
            runs = math.ceil(_LAYER_TURN_S / ours.seconds)
            request = Request(place, runs, ours.copies, ours.launches)
            names = (OURS, self._peer) if layer.core else (OURS,)
            seconds = self._in_turns(dict.fromkeys(names, request), _LAYER_ROUNDS)
            for name in seconds:
                timed = replace(
                    self._timed(name, seconds), task=layer.task.name, calls=layer.task.weight
                )
                if name == OURS:
                    standings = standings_of(self._stage, layer)
                    timed.candidate = (standings.best or layer.kernels[0].candidate).key
                    timed.trials = standings.spent
                self._stage.results.add(timed)


def main() -> None:
    stage = Stage.given()
    race = Race(stage, Plan.read())
    seconds = race.time_model()
    race.compare_outputs(list(seconds))
    race.meter(seconds)
    if stage.option != COMPILED:
        race.time_layers()


if __name__ == "__main__":
    main()
