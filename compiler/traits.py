"""A workload as each sketch sees it, in numbers from which the scheduler ranks candidates.

`filter/mechanics.py` reads them. Sizes are those at which the workload is timed.
"""

import dataclasses
import math

from trimfleet.compiler.cpu.attention import FusedAttention
from trimfleet.compiler.cpu.folding import Folding, kept_and_folded
from trimfleet.compiler.cpu.product import as_product
from trimfleet.compiler.cpu.sliding import Sliding
from trimfleet.compiler.cpu.tiled import Tiled
from trimfleet.compiler.cpu.winograd import Winograd
from trimfleet.compiler.gpu.products import GpuProduct
from trimfleet.compiler.kernel.base import BaseSketch, total_extent
from trimfleet.compiler.kernel.windows import Windows
from trimfleet.compiler.live.formulas import high, is_live, value_at
from trimfleet.compiler.sketches import BUILT_IN
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload

Traits = dict[str, int]
# In vector instructions, roughly. Any other step takes one.
_STEP_COSTS = {"core": 0, "divide": 6, "sqrt": 8, "sigmoid": 18, "tanh": 20}
_STEP_COSTS |= dict.fromkeys(("exp", "expm1", "log", "log1p"), 12)
_STEP_COSTS |= dict.fromkeys(("erf", "gelu", "gelu_tanh"), 24)


def _common(workload: Workload, target: Target) -> Traits:
    timed = workload.timed
    varying = [arg for arg in timed.args if not arg.constant]
    return {
        "lanes": target.lanes,
        "registers": target.registers,
        "live": int(bool(workload.sizes)),
        "epilogue": sum(_STEP_COSTS.get(step.op, 1) for step in workload.epilogue),
        "operands": len(varying),
        "outputs": timed.out.size,
        "input_bytes": sum(min(arg.size, arg.span) * arg.itemsize for arg in varying),
        "output_bytes": timed.out.size * timed.out.itemsize,
    }


def _tiled(workload: Workload, sketch: Tiled) -> Traits:
    microkernel = sketch.microkernel
    product = as_product(workload, microkernel, may_skirt=True)
    sizes = {
        "batches": product.batches,
        "height": product.height,
        "columns": product.columns.extent,
        "depth": product.depth,
        "run": product.run[0],
        "word_pitch": product.run[1],
        "row_pitch": product.left_rows[-1][1] if product.left_rows else 0,
        "column_pitch": product.columns.strides[-1],
    }
    return {name: abs(value_at(size, workload.sizes)) for name, size in sizes.items()} | {
        "live_height": high(product.height) if is_live(product.height) else 0,
        "group": microkernel.group,
        "integer": int(microkernel.sum == "int32"),
        "spare": microkernel.spare,
        "constant": int(workload.args[1].constant),
        "staged": int(product.staged is not None),
        "skirts": int(product.skirts),
    }


def _winograd(workload: Workload) -> Traits:
    images, columns, height, width = workload.timed.out.shape
    _, depth, taps_down, taps_across = workload.args[1].shape
    return {
        "images": images,
        "image_height": height,
        "image_width": width,
        "live_image": int(any(map(is_live, workload.out.shape))),
        "taps_down": taps_down,
        "taps_across": taps_across,
        "depth": depth,
        "columns": columns,
    }


def _attention(timed: Workload) -> Traits:
    *heads, queries, channels = timed.out.shape
    depth, keys = timed.args[1].shape[-2:]
    sizes = {"height": queries, "columns": keys, "depth": depth, "channels": channels}
    return sizes | {"batches": math.prod(heads)}


def _sliding(timed: Workload) -> Traits:
    images, channels, *outer, width = timed.out.shape
    windows = Windows(timed)
    return {
        "images": images,
        "channels": channels,
        "image_height": math.prod(outer),
        "image_width": width,
        "taps_down": math.prod(windows.window.size[:-1]),
        "taps_across": windows.window.size[-1],
        "stride": windows.window.stride[-1],
        "weighted": int(windows.weights is not None),
        "input_itemsize": timed.args[0].itemsize,
        "channel_pitch": abs(timed.args[0].strides[1]),
    }


def _folding(timed: Workload) -> Traits:
    kept, folded, along = kept_and_folded(timed)
    return {"kept": total_extent(kept), "folded": total_extent(folded), "along": int(along)}


def traits_of(sketch: BaseSketch, workload: Workload, target: Target) -> Traits:
    """Empty where the knobs are not modelled: for a plug-in's sketch, for MetaSchedule's, and for a
    GPU's other than its products.
    """
    if isinstance(sketch, GpuProduct):
        return dataclasses.asdict(sketch.traits(workload, target))
    if sketch not in BUILT_IN:
        return {}
    own: Traits = {}
    if isinstance(sketch, Tiled):
        own = _tiled(workload, sketch)
    elif isinstance(sketch, Winograd):
        own = _winograd(workload)
    elif isinstance(sketch, FusedAttention):
        own = _attention(workload.timed)
    elif isinstance(sketch, Sliding):
        own = _sliding(workload.timed)
    elif isinstance(sketch, Folding):
        own = _folding(workload.timed)
    return _common(workload, target) | own
