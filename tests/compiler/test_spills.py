"""A tile that is admitted keeps its sums in registers throughout its inner loop."""

import re

import msgspec
import pytest

from support.kernels import CPU
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import code_of
from trimfleet.compiler.cpu import tiled
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target

AVX2, AVX512 = "x86-64-v3", "x86-64-v4"
FLOATS, BYTES = ("float32",) * 3, ("uint8", "int8", "int32")


def spills(isa, dtypes, **knobs):
    """The inner loop's instructions that move a vector to or from the stack."""
    target = Target.of(msgspec.structs.replace(CPU, isa=isa), 2)
    rows, columns, (left, right, out) = 16 * knobs["rows"], 6 * target.lanes, dtypes
    args = (
        w.Arg.dense((rows, 1536), dtype=left),
        w.Arg.dense((1536, columns), constant=True, dtype=right),
    )
    result = w.Arg.dense((rows, columns), dtype=out)
    workload = w.Workload(w.Matmul(), args, (w.Step("core"),), result)
    start = space_of(workload, target).starts[0]
    candidate = msgspec.structs.replace(start, knobs=start.knobs | {"depth": 256} | knobs)
    _, assembly = msgspec.structs.astuple(code_of(workload, candidate, target))
    blocks = re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE)
    inner = max(blocks, key=lambda block: block.count("madd"))
    loop = re.split(r"^\tj\w+", inner, flags=re.MULTILINE)[0]
    assert loop.count("madd") >= knobs["rows"] * knobs["vectors"] * knobs["unroll"]
    return [line for line in loop.splitlines() if "mm" in line and "(%rsp)" in line]


@pytest.mark.parametrize(
    ("isa", "dtypes", "rows", "vectors", "unroll"),
    [
        (AVX512, FLOATS, 8, 3, 4),
        (AVX512, FLOATS, 12, 2, 4),
        (AVX2, FLOATS, 6, 2, 4),
        (AVX512, BYTES, 6, 2, 4),
        (AVX2, BYTES, 5, 2, 2),
        (AVX2, BYTES, 3, 2, 4),
    ],
)
def test_an_admitted_tile_does_not_spill(isa, dtypes, rows, vectors, unroll):
    assert spills(isa, dtypes, rows=rows, vectors=vectors, unroll=unroll) == []


@pytest.mark.parametrize(("unroll", "depth"), [(2, 0), (4, 256)])
def test_an_unrolled_integer_tile_that_would_spill_is_declined(unroll, depth, monkeypatch):
    knobs = {"rows": 5, "vectors": 2, "unroll": unroll, "depth": depth}
    with pytest.raises(InvalidCandidateError, match="registers"):
        spills(AVX2, BYTES, **knobs)
    monkeypatch.setattr(tiled, "require_registers", lambda *_: None)
    assert spills(AVX2, BYTES, **knobs)
