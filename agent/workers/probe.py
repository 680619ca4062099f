"""A child's experiments on itself: does a kernel work here, how fast, and what is it kept from?"""

import os
import resource
import socket
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trimfleet.agent.workers import timing
from trimfleet.agent.workers.environment import PASSED_VARIABLES, SET_VARIABLES
from trimfleet.agent.workers.harness import harness_for
from trimfleet.agent.workers.steps import Built, Calibrate, Probe, Probed
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import build_kernel
from trimfleet.compiler.cpu.tiled import Tiled
from trimfleet.compiler.gpu.products import GpuTiled
from trimfleet.compiler.lowering import LOWERING_VERSION
from trimfleet.compiler.spaces import PLAIN_VERSION, all_sketches
from trimfleet.compiler.target import Target
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.space import PLAIN, Candidate
from trimfleet.core.trial import Calibration

_SIDE = 128
_ROUNDS, _WINDOW_S = 25, 0.002


def _standard(target: Target) -> tuple[w.Workload, Candidate]:
    """A matrix product with the same work for each thread, all of it in the caches."""
    shares = target.gpu.multiprocessors // 4 + 1 if target.gpu else target.threads
    rows = w.Arg.dense((_SIDE * shares, _SIDE))
    weights = w.Arg.dense((_SIDE, _SIDE), constant=True)
    workload = w.Workload(w.Matmul(), (rows, weights), (w.Step("core"),), rows)
    sketch = GpuTiled() if target.gpu else Tiled()
    knobs = dict(sketch.starts(workload, target)[0])
    return workload, Candidate(workload.digest, sketch.name, sketch.version, knobs)


def build_standard_kernel(target: Target, path: Path) -> None:
    build_kernel(*_standard(target), target, path)


def _standard_call(target: Target, built: str = "") -> timing.Call:
    if not built:
        build_standard_kernel(target, Path(built := "standard.o"))
    workload, candidate = _standard(target)
    harness = harness_for(
        workload, [np.ones(arg.span, np.float32) for arg in workload.args], target
    )
    (call,) = harness.calls([Built(candidate, built)])
    call()
    if not (harness.output() == _SIDE).all():
        raise UnsuitableHostError("a known kernel computes wrong values here. Reinstall TVM.")
    return call


def calibrate(step: Calibrate, target: Target) -> Calibration:
    call = _standard_call(target, step.kernel)
    runs = timing.runs_in(_WINDOW_S, timing.mean_seconds(call, 10))
    low, median, high = np.percentile(timing.in_turns([call], runs, _ROUNDS), [25, 50, 75])
    return Calibration(1e6 * float(median), float((high - low) / median))


def _refused(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except PermissionError:
        return True
    return False


def _fork() -> None:
    os.waitpid(os.fork() or os._exit(0), 0)


def probe(step: Probe, target: Target) -> Probed:
    _standard_call(target)
    state = Path(step.state_file)
    own = {*PASSED_VARIABLES, *SET_VARIABLES}
    began_with = Path("/proc/self/environ").read_bytes().decode(errors="replace").split("\0")
    isolation = {
        "no_network": _refused(lambda: socket.socket(type=socket.SOCK_DGRAM).close()),
        "no_keys": not step.key or _refused(Path(step.key).read_bytes),
        "no_state": _refused(state.read_bytes),
        "no_writes_outside": _refused(lambda: state.open("ab").close()),
        "no_processes": _refused(_fork),
        "file_size": resource.getrlimit(resource.RLIMIT_FSIZE)[1] != resource.RLIM_INFINITY,
        "clean_environment": {entry.partition("=")[0] for entry in began_with if entry} <= own,
    }
    sketches = {sketch.name: sketch.version for sketch in all_sketches() if sketch.suits(target)}
    return Probed(sketches | {PLAIN: PLAIN_VERSION, "lowering": LOWERING_VERSION}, isolation)
