"""The seeded inputs on which a candidate is checked and timed.

They are uniform noise, which shows any wrong index, with a few patches that show faults of
arithmetic: zeros, constant rows, a large mean, tails and NaN. No patch is subnormal or makes an
operator's result so, because some CPUs would then be slow.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trimfleet.compiler import workload as w
from trimfleet.compiler.narrow_floats import NARROW_FLOATS, rounded
from trimfleet.compiler.pointwise import SATURATE
from trimfleet.runtime.tensors import Array

# Not a short binary fraction, so its sums round. Negative, so a maximum that starts at 0 fails.
_CONSTANT = -0.7
# exp(-87) is just above the smallest normal float, and attention masks with -1e4.
_TAILS = (0, 1e-6, -1e-6, 9, -9, 20, -20, 87, -87, -1e4, math.nan)
# From this length a sum's drift exceeds the check's tolerance.
_LONG_ROW = 4096
_HALF_RANGE = 127
_KEEP_SCALE = ("add", "subtract", "maximum", "minimum", "relu", "round")
# Where a constant lies, in units of the values' size: before a saturation, and elsewhere.
_TERMS = {"add": (2, 0), "maximum": (0.6, -1.5), "minimum": (6, 2)}

Patch = Callable[[Array], Array]
"""Makes a row's new values from its noise."""


def _nearly_constant(noise: Array) -> Array:
    return np.where(noise > 0.8, noise, _CONSTANT)


def _masked(noise: Array) -> Array:
    row = np.full_like(noise, -1e4)
    row[:4] = (0, -87, -30, -np.inf)[: len(row)]
    return row


def _with_nan(noise: Array) -> Array:
    return np.where(np.arange(len(noise)) == len(noise) // 3, np.nan, noise)


def _row_patches(core: w.Reduce | w.Softmax | w.Normalize) -> Sequence[Patch]:
    """The most telling comes first, since there may be rows for only some."""
    match core:
        case w.Normalize():
            return (
                lambda noise: noise + 256,
                lambda noise: np.full_like(noise, 100.3),
                np.zeros_like,
            )
        case w.Softmax():
            return (_nearly_constant, _masked, lambda noise: noise + 1000, lambda noise: noise * 30)
        case w.Reduce(op="sum" | "mean"):
            return (_nearly_constant, np.zeros_like)
        case _:
            return (lambda noise: noise + (-2 if core.op == "max" else 2), _with_nan)


def _patch_rows(core: w.Reduce | w.Softmax | w.Normalize, x: Array) -> None:
    """Patches at most half of the rows, or a single row if it is long."""
    kept = x.ndim - len(core.axes)
    rows = np.moveaxis(x, core.axes, range(kept, x.ndim))
    count = math.prod(rows.shape[:kept])
    patches = _row_patches(core)[: max(count // 2, x.size >= _LONG_ROW)]
    for number, patch in enumerate(patches, count // 3):
        index = tuple(map(int, np.unravel_index(number, rows.shape[:kept])))
        row = rows[index] if index else rows
        row[...] = patch(row.reshape(-1)).reshape(row.shape)


def _patch_bands(x: Array, axes: Sequence[int]) -> None:
    """A band of zeros and a constant one, across the longest of `axes`.

    They keep away from the edges, where they would hide wrong padding.
    """
    lines = np.moveaxis(x, max(axes, key=x.shape.__getitem__), 0)
    width, middle = len(lines) // 8, len(lines) // 2
    lines[middle - width : middle] = 0
    lines[middle : middle + width] = _CONSTANT


def _patch_product(workload: w.Workload, x: Array, weights: Array) -> None:
    """One output channel gets equal weights: over the constant band, its sum is apt to drift."""
    if isinstance(workload.core, w.Conv):
        _patch_bands(x, range(2, x.ndim))
        channels, depth = weights, weights[0].size
    else:
        _patch_bands(x, [x.ndim - 2])
        channels, depth = np.moveaxis(weights, -1, 0), weights.shape[-2]
    if len(channels) >= 8:
        channels[len(channels) // 2] = -2 / depth


def _is_float(arg: w.Arg) -> bool:
    return arg.dtype == "float32" or arg.dtype in NARROW_FLOATS


def _noise(random: np.random.Generator, arg: w.Arg, *, is_quantised: bool) -> Array:
    """Most integers are small, so that some are equal. The rest are of any size, and overflow.

    Quantised values take their whole range evenly.
    """
    if _is_float(arg):
        return random.random(arg.span, np.float32) * 2 - 1
    if arg.dtype == "bool":
        return random.integers(0, 2, arg.span, np.uint8)
    limits = np.iinfo(arg.dtype)
    if is_quantised and arg.itemsize == 1:
        return random.integers(limits.min, limits.max, arg.span, arg.dtype, endpoint=True)
    small = random.integers(-2, 3, arg.span).astype(arg.dtype)
    any_size = random.integers(limits.min, limits.max, arg.span, endpoint=True).astype(arg.dtype)
    return np.where(random.random(arg.span) < 0.75, small, any_size)


def _patch_indices(random: np.random.Generator, indices: Array, rows: int) -> None:
    """All but a few fall within the table."""
    within = random.integers(0, min(rows, np.iinfo(indices.dtype).max), len(indices))
    kept = np.arange(len(indices)) % 8 == 5
    indices[~kept] = within[~kept]


def _is_quantised(workload: w.Workload) -> bool:
    reads_bytes = not isinstance(workload.core, w.Map) and workload.args[0].dtype == "uint8"
    return reads_bytes or any(step.op == SATURATE for step in workload.epilogue)


def _patch_bytes(workload: w.Workload, x: Array, weights: Array) -> None:
    """A band of the largest inputs meets a channel of the lowest weights, where a pair of products
    overflows 16 bits. A depthwise convolution's weights become whole numbers, as in a model.
    """
    if workload.depthwise:
        weights[...] = np.rint(weights * _HALF_RANGE)
    is_conv = isinstance(workload.core, w.Conv)
    lines = np.moveaxis(x, 2 if is_conv else -2, 0)
    channels = weights if is_conv else np.moveaxis(weights, -1, 0)
    lines[len(lines) // 2 : len(lines) // 2 + len(lines) // 4] = 255
    if len(channels) >= 8:
        channels[len(channels) // 2] = -128


def _counted_in_steps(epilogue: Sequence[w.Step]) -> set[int]:
    """The steps whose values reach a saturation at their own scale."""
    found: set[int] = set()
    for index, step in reversed(list(enumerate(epilogue))):
        if step.op == SATURATE or (index in found and step.op in _KEEP_SCALE):
            found.update(step.inputs)
    return found


def _scale_factors(workload: w.Workload, inputs: Sequence[Array]) -> None:
    """Sizes the epilogue's factors and terms, so that values spread over a byte's range before a
    saturation, and are near one before an activation.

    With noise for them nearly all outputs would saturate, and hide what the core computed.
    """
    core_size = _HALF_RANGE if workload.args[0].dtype == "uint8" else 1.0
    if isinstance(workload.core, w.Conv | w.Matmul) and core_size > 1:
        core_size *= _HALF_RANGE / 2 * math.sqrt(workload.flops / workload.out.size / 2)
    in_steps, sizes = _counted_in_steps(workload.epilogue), list[float]()
    for index, step in enumerate(workload.epilogue):
        if step.op in ("core", "arg"):
            is_byte = step.op == "arg" and workload.args[step.inputs[0]].itemsize == 1
            sizes.append(core_size if step.op == "core" else _HALF_RANGE if is_byte else 1.0)
            continue
        size = _HALF_RANGE if step.op == SATURATE else max(sizes[i] for i in step.inputs)
        wanted = _HALF_RANGE / 4 if index in in_steps else 1.0
        *others, last = (workload.epilogue[i] for i in step.inputs)
        if others and last.op == "arg" and workload.args[last.inputs[0]].dtype == "float32":
            values, size = inputs[last.inputs[0]], sizes[step.inputs[0]]
            if step.op in ("multiply", "divide"):
                values[:] = (1 + values / 2) * (wanted / size) ** (
                    1 if step.op == "multiply" else -1
                )
                size = wanted
            elif step.op in _TERMS and workload.args[last.inputs[0]].constant:
                values[:] = (_TERMS[step.op][index not in in_steps] + values / 2) * wanted
        sizes.append(size)


def _values_of(workload: w.Workload) -> list[Array]:
    """Floats of every width are float32 here."""
    random, core = np.random.default_rng(0), workload.core
    is_quantised = _is_quantised(workload)
    inputs = [_noise(random, arg, is_quantised=is_quantised) for arg in workload.args]
    views = [arg.view(flat) for arg, flat in zip(workload.args, inputs, strict=True)]
    if workload.args[0].dtype == "uint8" and not isinstance(core, w.Lookup):
        if isinstance(core, w.Conv | w.Matmul):
            _patch_bytes(workload, *views[:2])
        if workload.seven_bit:
            inputs[1] //= 2
    elif isinstance(core, w.Attention):
        inputs[1] *= 6 / math.sqrt(views[0].shape[-1])  # Some keys then get most of the weight.
    elif isinstance(core, w.Extremes):  # In the corners, which a wrong bound would miss.
        views[0][(0,) * views[0].ndim], views[0][(-1,) * views[0].ndim] = -2, 2
    elif isinstance(core, w.Conv | w.Matmul):
        # Keeps sums near one, where activations are neither flat nor overflowing.
        inputs[1] *= 3 / math.sqrt(workload.flops / workload.out.size / 2)
        _patch_product(workload, *views[:2])
    elif isinstance(core, w.Reduce | w.Softmax | w.Normalize):
        _patch_rows(core, views[0])
    elif isinstance(core, w.Pool):
        _patch_bands(views[0], range(2, views[0].ndim))
        if core.op == "max" and workload.out.size >= 8:
            views[0][tuple(size // 3 for size in views[0].shape)] = np.nan
    elif isinstance(core, w.Lookup):
        _patch_indices(random, inputs[1], views[0].shape[core.axis])
    if is_quantised:
        _scale_factors(workload, inputs)
    for number in range(workload.arity, len(inputs)):
        arg, flat = workload.args[number], inputs[number]
        # Each argument's tails are elsewhere, so that they meet ordinary values.
        start = len(flat) // 4 + number * len(_TAILS)
        if not arg.constant and _is_float(arg) and start + len(_TAILS) <= len(flat) // 2:
            flat[start : start + len(_TAILS)] = _TAILS
    return inputs


def inputs_of(workload: w.Workload) -> list[Array]:
    """A flat buffer for each argument, of its type of storage."""
    inputs = _values_of(workload)
    if not workload.multiplies_integers:  # Kernels that round then give what the others do.
        count = w.operands_of(workload.core)
        inputs[:count] = (rounded(x, workload.precision) for x in inputs[:count])
    for number, arg in enumerate(workload.args):
        if arg.dtype in NARROW_FLOATS:
            inputs[number] = inputs[number].astype(arg.dtype).view(arg.storage)
    return inputs
