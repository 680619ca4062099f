"""Every sketch is right at every live extent of small random ranges, and touches nothing beyond."""

import dataclasses
import faulthandler
import multiprocessing
import os
import signal

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from support.kernels import TARGET
from support.live_kernels import first_mismatch
from support.live_workloads import LIVE_FAMILIES
from support.workloads import near_a_start
from trimfleet.compiler import sketches
from trimfleet.compiler import workload as w
from trimfleet.compiler.cpu import microkernels
from trimfleet.compiler.cpu.tiled import Tiled
from trimfleet.compiler.kernel import builder
from trimfleet.compiler.kernel.base import CpuSketch, InvalidCandidateError
from trimfleet.compiler.live.formulas import Symbol, formula
from trimfleet.compiler.spaces import space_of
from trimfleet.core.precision import Precision
from trimfleet.core.space import PLAIN, Candidate

EXAMPLES = int(os.environ.get("TRIMFLEET_LIVE_KERNELS", "10"))
NARROW = {
    Tiled(each).name: each for each in microkernels.MICROKERNELS if each is not microkernels.FMA
}
PRODUCTS = {Precision.INT8: "int8 product", Precision.BFLOAT16: "bfloat16 product"}
FAMILIES_OF = {
    "tiled": ("matmul", "conv", "layer", "transposed conv", "typed after a product", "part"),
    "winograd": ("dense conv",),
    "attention": ("attention",),
    "sliding": ("depthwise", "pool", "int8 depthwise", "int8 pool"),
    "folding": ("fold", "int8 mean", "int8 softmax"),
    "ranging": ("extremes",),
    "streaming": ("concat", "typed", "lookup"),
    **{name: (PRODUCTS[each.precision],) for name, each in NARROW.items()},
    "tiled_pmaddubsw": ("seven-bit product",),
}
CASES = [(sketch, family) for sketch, families in FAMILIES_OF.items() for family in families]


@pytest.fixture
def offer():
    """Has every target offer a sketch, and no other."""

    def offered(sketch):
        sketch.suits = lambda target: True
        sketches.SKETCHES[:] = [sketch]

    before = list(sketches.SKETCHES)
    yield offered
    sketches.SKETCHES[:] = before


def runnable(name):
    """A copy of the sketch. Where this CPU lacks its instruction, the portable twin stands in."""
    if name not in NARROW:
        return next(type(each)() for each in sketches.BUILT_IN if each.name == name)
    return Tiled(NARROW[name] if NARROW[name].runs_on(TARGET) else NARROW[name].portable())


def assert_right(name, family, examples, *, plain=False):
    @settings(max_examples=examples + 1)
    @given(number=st.integers(0, 2**32), data=st.data())
    def any_candidate_is_right(number, data):
        assume(number)  # The first example is the simplest, where all choices are the first.
        workload, target = data.draw(LIVE_FAMILIES[family]), TARGET
        if name not in NARROW:  # Other instruction sets' tiles, compiled for this one.
            lanes, registers = data.draw(st.sampled_from([(8, 16), (16, 32), (4, 32)]))
            target = dataclasses.replace(TARGET, lanes=lanes, registers=registers)
        space = space_of(workload, target)
        assert not space.errors
        candidate = space.fallback if plain else data.draw(near_a_start(space))
        assume(candidate)
        try:
            assert first_mismatch(workload, candidate, target) == ""
        except InvalidCandidateError:
            assert candidate not in (*space.starts[:1], space.fallback)
            assume(False)

    any_candidate_is_right()


def test_no_sketch_or_family_is_left_out():
    assert FAMILIES_OF.keys() == {each.name for each in sketches.BUILT_IN if each.any_size}
    assert {family for _, family in CASES} == LIVE_FAMILIES.keys()


@pytest.mark.parametrize("sketch", FAMILIES_OF)
def test_one_candidate_is_right_at_every_size(sketch, offer):
    offer(runnable(sketch))
    assert_right(sketch, FAMILIES_OF[sketch][0], 1)


@pytest.mark.sweep
@pytest.mark.parametrize(("sketch", "family"), CASES)
def test_any_candidate_is_right_at_every_size(sketch, family, offer):
    offer(runnable(sketch))
    assert_right(sketch, family, EXAMPLES)


@pytest.mark.sweep
@pytest.mark.parametrize("family", LIVE_FAMILIES)
def test_the_fallback_is_right_at_every_size(family):
    assert_right(PLAIN, family, EXAMPLES // 4, plain=True)


LENGTH = formula(Symbol(0, 1, 9))
COPY = w.Workload(
    w.Map(), (w.Arg.dense((LENGTH,)),), (w.Step("arg", (0,)),), w.Arg.dense((LENGTH,))
)


class Copying(CpuSketch):
    """Copies `count` elements, and then does something `more`."""

    name, version = "copying", 1
    any_workload = any_size = True

    def __init__(self, count=LENGTH, more=None):
        self.count, self.more = count, more

    def fits(self, workload):
        return True

    def knobs(self, workload, target):
        return {}

    def starts(self, workload, target):
        return [{}]

    def emit(self, kernel, knobs):
        with kernel.loop(self.count, "i") as i:
            kernel.finish(None, [i, i], (0, 0), lanes=1)
        if self.more:
            self.more(kernel)


def write(place, tensor=1):
    return lambda k: k.store(k.buffers[tensor], place, builder.splat(7.0, 1))


def read(place):
    return lambda k: k.store(
        k.stack("kept", 1, volatile=True), 0, builder.load(k.buffers[0], place)
    )


def overrun_scratch(k):
    scratch = k.scratch("rows", 16 * LENGTH)
    k.store(scratch, 16 * LENGTH, builder.splat(7.0, 1))
    k.fence(scratch)


def copied():
    return first_mismatch(
        replace(COPY, sizes=(4,)), Candidate(replace(COPY, sizes=(4,)).digest, "copying", 1)
    )


@pytest.mark.parametrize(
    ("sketch", "said"),
    [
        (Copying(count=LENGTH - LENGTH // 7), "at (7,) on 2 threads, 1 of 7 outputs are wrong"),
        (Copying(more=write(0, tensor=0)), "at (1,), an input was changed"),
    ],
)
def test_a_wrong_kernel_is_found_out(sketch, said, offer):
    offer(sketch)
    assert copied().startswith(said)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "more",
    [None, write(LENGTH), write(-1), read(LENGTH), read(-1), overrun_scratch],
    ids=["within", "writes after", "writes before", "reads after", "reads before", "scratch"],
)
def test_one_element_out_of_bounds_is_a_crash(more, offer):
    def run():
        faulthandler.disable()
        assert copied() == ""

    offer(Copying(more=more))
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode == (-signal.SIGSEGV if more else 0)
