"""With ranges, a random graph is right at every size that is tried, or is refused."""

import os

import onnx
import pytest

from support.live_models import assert_right_at_many_sizes, build_ranged, feed_of, input_shapes
from support.random_graphs import random_graph
from trimfleet.compiler.graph.source import cpu_session
from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import Axis, Range

GRAPHS = int(os.environ.get("TRIMFLEET_LIVE_GRAPHS", "40"))
FURTHEST = 6


def ranges_taken(model, folder):
    """For each axis of the first input, the sizes around its own at which the source runs."""
    loose, x, ranges = onnx.ModelProto(), model.graph.input[0], []
    loose.CopyFrom(model)
    loose.graph.input[0].type.tensor_type.ClearField("shape")
    session = cpu_session(loose.SerializeToString(), folder)

    def end(axis, size, step):
        for tried in range(size + step, max(0, size + step * FURTHEST), step):
            shapes = input_shapes(model, [Range("n", 0, 0, (axis,))], {"n": tried})
            try:
                session.run(None, feed_of(model, shapes))
            except Exception:  # Its errors share no base.
                break
            size = tried
        return size

    for index, dim in enumerate(x.type.tensor_type.shape.dim):
        low, high = (end(Axis(x.name, index), dim.dim_value, step) for step in (-1, 1))
        if low < high:
            ranges.append(Range(f"n{index}", low, high, (Axis(x.name, index),)))
    return ranges


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graph(seed, tmp_path, record_property):
    model, _ = random_graph(seed, ranged=True)
    if not (ranges := ranges_taken(model, tmp_path)):
        return
    for each in ranges:
        model.graph.input[0].type.tensor_type.shape.dim[each.axes[0].index].dim_param = each.name
    try:
        _, built = build_ranged(model, ranges, tmp_path)
    except BadInputError as refusal:
        record_property("refused", str(refusal))
        return
    assert_right_at_many_sizes(built, model, ranges, tmp_path, tolerance=1e-3, most=25)
