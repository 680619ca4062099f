"""Random workloads as a GPU's model has them: in any precision, with narrow tensors."""

from hypothesis import strategies as st
from msgspec.structs import replace

from support.narrow_workloads import NARROW_FAMILIES
from support.workloads import FAMILIES
from trimfleet.compiler import workload as w
from trimfleet.compiler.narrow_floats import NARROW_FLOATS
from trimfleet.core.precision import Precision

TENSOR_PRECISIONS = (Precision.TF32, Precision.FLOAT16, Precision.BFLOAT16)
GPU_FAMILIES = FAMILIES | {name: NARROW_FAMILIES[name] for name in ("attention", "rms norm")}


def stored_as(arg, precision):
    is_narrow = precision in NARROW_FLOATS and not arg.constant
    return replace(arg, other_dtype=str(precision)) if is_narrow else arg


def in_precision(workload, precision, narrow=None):
    """`narrow` says of each tensor whether it is stored in the precision. By default all are."""
    chosen = zip(workload.tensors, narrow or [True] * len(workload.tensors), strict=True)
    *args, out = (stored_as(arg, precision) if is_narrow else arg for arg, is_narrow in chosen)
    workload = replace(workload, args=tuple(args), out=out)
    multiplies = workload.kind in ("conv", "matmul", "attention")
    return workload.rounding_to(precision) if multiplies else workload


@st.composite
def narrowed(draw, workloads, precision):
    workload = draw(workloads)
    likely = st.sampled_from([True, True, False])
    return in_precision(workload, precision, [draw(likely) for _ in workload.tensors])


def matmul(rows, depth, columns):
    args = (w.Arg.dense((rows, depth)), w.Arg.dense((depth, columns), constant=True))
    return w.Workload(w.Matmul(), args, (w.Step("core"),), w.Arg.dense((rows, columns)))


def convolution(inputs, outputs, side):
    """3x3, padded, with its channels last."""
    x, out = (w.Arg.dense((1, n, side, side), w.channels_last(4)) for n in (inputs, outputs))
    core = w.Conv(w.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), 1, (1, 1))
    weights = w.Arg.dense((outputs, inputs, 3, 3), constant=True)
    return w.Workload(core, (x, weights), (w.Step("core"),), out)


def attention(heads, queries, keys, width, *, clears_nan=False):
    """With a mask, and with the heads side by side as a transformer has them."""
    q, v = (w.Arg.dense((heads, n, width), (1, 0, 2)) for n in (queries, keys))
    k = w.Arg.dense((heads, width, keys), (2, 0, 1))
    mask = w.Arg.of((heads, queries, keys), (0, keys, 1))
    steps = (w.Step("core"), w.Step("arg", (3,)), w.Step("add", (0, 1)))
    return w.Workload(w.Attention(steps, 4, clears_nan), (q, k, v, mask), (w.Step("core"),), q)
