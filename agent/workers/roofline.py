"""Measures what a CPU can do at best: multiply-adds from registers, and reading memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from trimfleet.agent.workers import timing
from trimfleet.compiler.build import generate, split_low_level
from trimfleet.compiler.cpu.microkernels import FMA, PMADDWD, Microkernel, fastest
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import FLOAT_BYTES
from trimfleet.core.model import Roofline
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import aligned
from trimfleet.runtime.threads import use_threads
from trimfleet.runtime.vm import shared

_SUMS, _STEPS = 12, 200_000
_ROUNDS = 40
_LEAST_READ_BYTES, _MOST_FOOTPRINT_BYTES = 2**25, 2**29


def _best_seconds(
    target: Target,
    floats: int,
    passes: int,
    steps: int,
    term: Callable[..., ir.Expr],
    microkernel: Microkernel = FMA,
) -> float:
    """Each thread updates its sums `steps` times in each pass, by `term(sum, data, offset)`."""
    b, data = ir.Builder(target.threads), ir.declare("data", floats, microkernel.sum)
    b.llvm, lanes = microkernel.llvm, target.lanes
    with b.shared_loop(target.threads, "thread", 1) as thread:
        start = b.let(thread * (floats // target.threads))
        sums = [b.register(ir.load(data, start + i * lanes, lanes)) for i in range(_SUMS)]
        with b.loop(passes, "pass"), b.loop(steps, "step") as step:
            for i, total in enumerate(sums):
                total.set(term(total.get(), data, start + (step * _SUMS + i) * lanes))
        for i, total in enumerate(sums):
            b.store(data, start + i * lanes, total.get())
    function = tirx.PrimFunc([data], b.body()).with_attr("global_symbol", "peak")
    tvm_target = target.for_tvm(flags=microkernel.flags)
    host, _ = split_low_level(tvm.IRModule({"peak": function}), tvm_target)
    kernel: Any = generate(host, tvm_target)["peak"]
    (tensor,) = shared(aligned([np.zeros(floats, microkernel.sum)]))
    return min(timing.in_turns([lambda: kernel(tensor)], 1, _ROUNDS)[0])


def _gflops(target: Target, microkernel: Microkernel) -> float:
    def multiplied(total: ir.Expr, *_: object) -> ir.Expr:
        words = ir.reinterpreted(total, microkernel.word)
        return microkernel.multiply_add(words, words, total)

    words = _SUMS * target.lanes * target.threads
    seconds = _best_seconds(target, words, 1, _STEPS, multiplied, microkernel)
    return 2 * microkernel.group * words * _STEPS / seconds / 1e9


def _gb_per_s(target: Target, footprint_bytes: int) -> float:
    stride = _SUMS * target.lanes * target.threads
    steps = max(1, footprint_bytes // FLOAT_BYTES // stride)
    size = FLOAT_BYTES * steps * stride
    passes = ir.ceil_div(_LEAST_READ_BYTES, size)

    def added(total: ir.Expr, data: ir.Buffer, at: ir.Expr) -> ir.Expr:
        return total + ir.load(data, at, target.lanes)

    return passes * size / _best_seconds(target, steps * stride, passes, steps, added) / 1e9


@contextlib.contextmanager
def _on_all_cores(threads: int) -> Iterator[None]:
    """These kernels are compiled in memory, and so run on TVM's pool."""
    use_threads(threads)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) == threads:
        # The pool's threads have the other cores. A short timing is over before the system would
        # have moved this one out of their way.
        os.sched_setaffinity(0, cores[:1])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def measure_roofline(target: Target, weight_bytes: int) -> Roofline:
    precisions = Precision.INT8, Precision.BFLOAT16
    narrow = {str(each): fastest(each, target, seven_bit=True) for each in precisions}
    if fastest(Precision.INT8, target) is PMADDWD:  # Weights of eight bits are widened for it.
        narrow["int16"] = PMADDWD
    in_cache = target.threads * target.cpu.l2_bytes // 2
    footprint_bytes = min(max(weight_bytes, in_cache), _MOST_FOOTPRINT_BYTES)
    with _on_all_cores(target.threads):
        return Roofline(
            gflops=_gflops(target, FMA),
            weight_gb_per_s=_gb_per_s(target, footprint_bytes),
            cache_gb_per_s=_gb_per_s(target, in_cache),
            narrow_gflops={name: _gflops(target, each) for name, each in narrow.items() if each},
        )
