"""Describes a workload's core to the peer."""

from benchmarks.gpu_check.plan import Core
from trimfleet.compiler import workload as w


def core_of(workload: w.Workload) -> Core | None:
    """None for one that torch has no single operator for. It covers what the networks have."""
    shapes = [tuple(arg.shape) for arg in workload.args[: workload.arity]]
    match workload.core:
        case w.Conv(window=window, groups=groups):
            return Core(
                "conv",
                shapes,
                {"stride": window.stride, "padding": window.before, "groups": groups},
                1,
            )
        case w.Matmul() if workload.args[1].constant:
            return Core("linear", [shapes[0], (shapes[1][-1], shapes[1][-2])], constant=1)
        case w.Matmul():
            return Core("matmul", shapes)
        case w.Attention():  # torch takes the keys as it takes the values.
            return Core("attention", [shapes[0], shapes[2], shapes[2]])
        case w.Pool(window=window, op="max"):
            return Core(
                "max_pool",
                shapes,
                {"kernel_size": window.size, "stride": window.stride, "padding": window.before},
            )
        case w.Pool() if set(workload.out.shape[2:]) == {1}:
            return Core("mean", shapes, {"dim": (2, 3)})
        case w.Reduce(axes=axes, op="mean"):
            return Core("mean", shapes, {"dim": axes})
        case w.Softmax(axes=(axis,)):
            return Core("softmax", shapes, {"dim": axis})
        case w.Normalize():
            return Core("norm", shapes, {"normalized_shape": shapes[0][-1:]})
    return None
