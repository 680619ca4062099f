"""Builds a model once for ranges of sizes, and compares it with ONNX Runtime at many of them."""

import itertools
import random

import numpy as np
import onnx

from support.kernels import build_model
from trimfleet.compiler.graph.source import cpu_session
from trimfleet.core.model import InputShape
from trimfleet.core.ranges import Axis, Range, free, shapes_at


def ranges_of(model, ends):
    """`ends` has two for each size that the inputs name; or the names whose sum it is."""
    axes = {}
    for value in model.graph.input:
        for index, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param:
                axes.setdefault(dim.dim_param, []).append(Axis(value.name, index))
    ranges = []
    for name, own in axes.items():
        terms = ends[name] if isinstance(ends[name][0], str) else ()
        low, high = map(sum, zip(*(ends[term] for term in terms or [name]), strict=True))
        ranges.append(Range(name, low, high, tuple(own), terms))
    return ranges


def input_shapes(model, ranges, sizes):
    dims = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    return shapes_at(ranges, {k: tuple(n.dim_value for n in v) for k, v in dims.items()}, sizes)


def feed_of(model, shapes, seed=0):
    """Integers are from 0 to 2."""
    noise, feed = np.random.default_rng(seed), {}
    for value in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = shapes[value.name]
        values = noise.standard_normal(shape) if dtype.kind == "f" else noise.integers(0, 3, shape)
        feed[value.name] = np.asarray(values, dtype)
    return feed


def build_ranged(model, ranges, folder, **options):
    """It is first sampled in the middle of each range."""
    onnx.save(model, folder / "m.onnx")
    shapes = input_shapes(model, ranges, {r.name: (r.low + r.high + 1) // 2 for r in free(ranges)})
    np.savez(folder / "sample.npz", **feed_of(model, shapes))
    options |= {"ranges": ranges, "sample": folder / "sample.npz"}
    given = list(itertools.starmap(InputShape, shapes.items()))
    return build_model(folder / "m.onnx", folder, shapes=given, **options)


def sizes_in(ranges, most):
    """All if there are at most so many, or else the corners and a sample; in no order."""
    values = [range(each.low, each.high + 1) for each in free(ranges)]
    every, choose = list(itertools.product(*values)), random.Random(0)
    corners = itertools.product(*((each[0], each[-1]) for each in values))
    picked = dict.fromkeys((*choose.sample(every, min(most, len(every))), *corners))
    return [dict(zip((each.name for each in free(ranges)), at, strict=True)) for at in picked]


def assert_right_at_many_sizes(built, model, ranges, folder, tolerance=1e-5, most=60):
    """At those that ONNX Runtime takes, which it counts."""
    session, compared = cpu_session(model.SerializeToString(), folder), 0
    for seed, sizes in enumerate(sizes_in(ranges, most)):
        feed = feed_of(model, input_shapes(model, ranges, sizes), seed)
        try:
            expected = session.run(None, feed)
        except Exception:  # Its errors share no base.
            continue
        compared += 1
        for value, got, wanted in zip(model.graph.output, built.run(feed), expected, strict=True):
            np.testing.assert_allclose(
                got,
                wanted,
                10 * tolerance,
                tolerance,
                err_msg=f"{value.name} at {sizes}",
                strict=True,
            )
    return compared
