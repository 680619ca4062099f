"""What a candidate's knobs come to on its workload and CPU: tile fit, register pressure, cache
footprints and the threads' balance. Unlike the knobs, these carry over to other shapes and CPUs.
On a GPU they are occupancy, spills and bank conflicts.

Each function takes many candidates of one sketch at once, as an array for each knob. The traits
are those of `compiler/traits.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimfleet.core.gpu.products import ProductBlocks, ProductTraits
from trimfleet.core.subject import Subject

Columns = Mapping[str, NDArray[np.int64]]
"""Candidates of one sketch: each knob's values, by its name."""
Each = Any
"""A number for each candidate, or one for all."""

_WORD_BYTES, _PAGE_BYTES = 4, 4096
# The sketches' own limits.
_TILED_STACK_BYTES, _WINOGRAD_STACK_BYTES = 128 * 1024, 512 * 1024
# Of a usual core, in cycles and in bytes a cycle. The network learns what these leave out.
_LATENCY, _UNITS, _TILE_CYCLES, _LAUNCH_CYCLES, _FAR_BYTES = 4, 2, 20, 2000, 20
# A byte from memory costs as much as this many more from the last cache.
_MEMORY_PENALTY = 1
# Features are logarithms to base two. Losses of a few percent matter, so they are stretched.
_STRETCH = 8


@dataclass
class Mechanics:
    """The `features` of some candidates, a rough count of their `cycles`, and whether their sketch
    would have `declined` them.
    """

    features: dict[str, Each] = field(default_factory=dict)
    cycles: Each = 1.0
    declined: Each = False

    def flags(self, **values: Each) -> None:
        self.features |= {name: 2.0 * value for name, value in values.items()}

    def sizes(self, **values: Each) -> None:
        self.features |= {name: np.log2(np.maximum(v, 2.0**-8)) for name, v in values.items()}

    def losses(self, **factors: Each) -> None:
        """Each is the factor, from one up, by which something lengthens the work."""
        self.features |= {name: _STRETCH * np.log2(factor) for name, factor in factors.items()}


def _parts(whole: Each, part: Each) -> Each:
    return np.maximum(1, np.ceil(whole / part))


def _registers(m: Mechanics, t: SimpleNamespace, needed: Each) -> None:
    m.declined = m.declined | (needed > t.registers)
    m.features["register_pressure"] = 6 * np.minimum(needed / t.registers, 1.5)
    m.features["free_registers"] = np.clip(t.registers - needed, -2, 6)


def _register_tile(
    m: Mechanics, t: SimpleNamespace, k: Columns, height: Each, depth: Each
) -> tuple[Each, Each, Each]:
    """Of a product with `t.columns`: its tiles down and across, and one's cycles."""
    rows, vectors = k["rows"], k["vectors"]
    tiles, panels = _parts(height, rows), _parts(t.columns, vectors * t.lanes)
    mean_rows = height / tiles
    sums = mean_rows * vectors
    step = np.maximum(np.maximum(sums, mean_rows + vectors) / _UNITS, _LATENCY)
    spare = getattr(t, "spare", 0)
    if spare:  # Unrolled, a separate multiplication and addition take two registers for each sum.
        spare = np.where(k["unroll"] > 1 + (k["depth"] > 0), rows * vectors, spare)
    _registers(m, t, rows * vectors + 1 + np.where(rows > 1, vectors, 0) + spare)
    m.sizes(tile_rows=mean_rows, tile_sums=sums, tile_depth=depth, tiles=tiles, panels=panels)
    m.sizes(loads_a_sum=(mean_rows + vectors) / sums, unrolled=rows * vectors * k["unroll"])
    m.sizes(product_rows=height, product_columns=t.columns, product_depth=t.depth)
    m.sizes(turns=depth / k["unroll"])
    m.losses(empty_columns=panels * vectors * t.lanes / t.columns, stalls=_UNITS * step / sums)
    m.flags(two_heights=height % tiles > 0, ragged_unroll=depth % k["unroll"] > 0)
    m.flags(ragged_vector=t.columns % t.lanes > 0)
    return tiles, panels, depth * step + sums + _TILE_CYCLES


def _footprints(m: Mechanics, t: SimpleNamespace, **held_bytes: Each) -> None:
    for name, size in held_bytes.items():
        m.sizes(**{f"{name}_in_l1": size / t.l1_bytes, f"{name}_in_l2": size / t.l2_bytes})


def _divide(
    m: Mechanics, t: SimpleNamespace, k: Columns, items: Each, cycles: Each, far: Each
) -> None:
    """Shares `items` among the threads. `far` counts the bytes read from beyond a core's caches."""
    shares, epilogue = k["shares"], t.epilogue * t.outputs / t.lanes / _UNITS
    threads = np.where(shares == 0, 1, t.threads)
    idle = _parts(items, threads) * threads / items
    work = cycles + epilogue + far / _FAR_BYTES
    m.cycles = work * idle / threads + np.where(shares == 0, 0, _LAUNCH_CYCLES)
    m.flags(serial=shares == 0, stealing=shares < 0, interleaved=np.log2(np.maximum(shares, 1)))
    m.sizes(items_a_thread=items / t.threads, item_cycles=work / items, cycles=work)
    m.sizes(far_bytes_a_cycle=far / cycles, epilogue_share=epilogue / cycles)
    m.losses(idle_threads=idle)


def _reads(t: SimpleNamespace, size: Each, passes: Each, held: Each) -> Each:
    """Bytes from afar, of `size` read in several passes, between which `held` must stay in L2."""
    missed = np.clip(2 * held / t.l2_bytes - 1, 0, 1)
    return size * (1 + missed * np.maximum(passes - 1, 0))


def _weight_reads(
    t: SimpleNamespace, k: Columns, weights: Each, blocks: Each, panel: Each, block_inputs: Each
) -> Each:
    """Threads that divide the panels each read their own weights. Otherwise each reads them all."""
    return np.where(
        k["panels_outer"] == 1,
        _reads(t, weights, blocks, panel + block_inputs),
        _reads(t, weights, blocks, weights + block_inputs) + weights * (t.threads - 1),
    )


def _from_memory(m: Mechanics, t: SimpleNamespace, weight_bytes: Each, cycles: Each) -> Each:
    """In far bytes, the cost of fetching weights if the model's outgrow the last cache."""
    footprint = np.maximum(getattr(t, "footprint_bytes", t.l3_bytes), weight_bytes)
    cold = np.clip(footprint / max(1, t.l3_bytes), 0, 1)
    m.flags(cold=2 * cold)
    m.sizes(cold_bytes_a_cycle=cold * weight_bytes / cycles)
    return _MEMORY_PENALTY * cold * weight_bytes


def _tiled(m: Mechanics, t: SimpleNamespace, k: Columns) -> None:
    height, columns, whole = max(1, t.height), max(1, t.columns), max(1, t.depth)
    t.columns, depth = columns, np.where(k["depth"] > 0, k["depth"], whole)
    tiles, panels, tile_cycles = _register_tile(m, t, k, height, depth)
    parts, blocks, by_panels = whole / depth, _parts(tiles, k["block"]), k["panels_outer"] == 1
    width_bytes, sharers = k["vectors"] * t.lanes * _WORD_BYTES, tiles / blocks
    most_tiles = _parts(tiles, blocks)
    if t.live_height:
        most_tiles = np.minimum(k["block"], _parts(t.live_height, k["rows"]))
    partial = np.where(parts > 1, most_tiles, 1) * k["rows"] * width_bytes
    m.declined = m.declined | (partial > _TILED_STACK_BYTES)

    weights, panel = whole * columns * _WORD_BYTES, whole * width_bytes
    inputs = min(t.input_bytes / max(1, t.batches), height * whole * _WORD_BYTES)
    block_inputs = inputs / blocks
    _footprints(m, t, panel=depth * width_bytes, block_inputs=block_inputs / parts)
    _footprints(m, t, weights=weights, inputs=inputs, partial=partial)
    weight_reads = _weight_reads(t, k, weights, blocks, panel, block_inputs)
    input_reads = np.where(
        by_panels,
        _reads(t, inputs, panels, inputs + panel) + inputs * (t.threads - 1),
        _reads(t, inputs, panels, block_inputs + panel),
    )
    m.sizes(sharers=sharers, blocks=blocks, parts=parts, run=t.run, batches=t.batches)
    m.sizes(weight_passes=weight_reads / weights, input_passes=input_reads / inputs)
    m.sizes(output_run_bytes=width_bytes / _WORD_BYTES * t.output_bytes / t.outputs)
    m.flags(panels_outer=by_panels, prefetch=k["prefetch"], ragged_run=t.run % k["unroll"] > 0)
    m.flags(constant=t.constant, staged=t.staged, skirts=t.skirts, integer=t.integer)
    m.flags(group=np.log2(t.group), spare=t.spare, scattered_output=t.column_pitch > 1)
    m.flags(scattered_input=t.word_pitch > 1)
    # Rows that lie a multiple of a page apart compete for one set of the first cache.
    pitch = np.gcd(t.row_pitch * _WORD_BYTES, _PAGE_BYTES)
    m.sizes(rows_a_set=k["rows"] * pitch / _PAGE_BYTES)
    items = max(1, t.batches) * panels * blocks
    far = t.batches * (weight_reads + input_reads) + t.output_bytes
    cycles = items * sharers * parts * tile_cycles
    far = far + _from_memory(m, t, t.constant * t.batches * weights, cycles)
    _divide(m, t, k, items, cycles, far)


def _winograd(m: Mechanics, t: SimpleNamespace, k: Columns) -> None:
    down, across, by_panels = k["tile_height"], k["tile_width"], k["panels_outer"] == 1
    points = (down + t.taps_down - 1) * (across + t.taps_across - 1)
    patches = max(1, t.images) * _parts(t.image_height, down) * _parts(t.image_width, across)
    tiles, panels, tile_cycles = _register_tile(m, t, k, patches, t.depth)
    blocks, width_bytes = _parts(tiles, k["block"]), k["vectors"] * t.lanes * _WORD_BYTES
    evened = np.minimum(tiles, _parts(blocks, t.threads) * t.threads)
    most_tiles = k["block"] if t.live_image else _parts(tiles, blocks)
    blocks = np.where(by_panels | (k["shares"] == 0), blocks, evened)
    products = points * (most_tiles * k["rows"] * width_bytes + 128)
    m.declined = m.declined | (products > _WINOGRAD_STACK_BYTES)
    if not t.live_image:  # Tiles are evened out, so only some heights can occur.
        m.declined = m.declined | (k["rows"] != _parts(patches, tiles))

    weights = points * t.depth * t.columns * _WORD_BYTES
    inputs = points * patches * t.depth * _WORD_BYTES
    block_inputs, panel = inputs / blocks, points * t.depth * width_bytes
    _footprints(m, t, panel=panel, block_inputs=block_inputs, weights=weights, inputs=inputs)
    _footprints(m, t, partial=points * patches / blocks * width_bytes)
    weight_reads = _weight_reads(t, k, weights, blocks, panel, block_inputs)
    input_reads = np.where(
        by_panels,
        _reads(t, inputs, panels, inputs + panel) + inputs * t.threads,
        _reads(t, inputs, panels, block_inputs + panel) - inputs,
    )
    transforms = points * patches * (t.depth + t.columns) / t.lanes * np.sqrt(points) / _UNITS
    multiplying = points * tiles * panels * tile_cycles
    m.sizes(sharers=tiles / blocks, blocks=blocks, points=points)
    m.sizes(weight_passes=weight_reads / weights, input_passes=1 + input_reads / inputs)
    m.sizes(transform_share=transforms / multiplying)
    m.losses(empty_pixels=patches * down * across * t.columns / max(1, t.outputs))
    m.flags(panels_outer=by_panels, prefetch=k["prefetch"], constant=1)
    far = weight_reads + input_reads + t.input_bytes + t.output_bytes
    far = far + _from_memory(m, t, weights, multiplying + transforms)
    _divide(m, t, k, np.where(by_panels, panels, 1) * blocks, multiplying + transforms, far)


def _attention(m: Mechanics, t: SimpleNamespace, k: Columns) -> None:
    height, t.columns = max(1, t.height), max(1, t.columns)
    tiles, panels, tile_cycles = _register_tile(m, t, k, height, t.depth)
    blocks = _parts(tiles, k["block"])
    value_panels = _parts(t.channels, k["vectors"] * t.lanes)
    value_vectors, rows = _parts(t.channels, value_panels * t.lanes), height / tiles
    step = np.maximum(np.maximum(rows * value_vectors, rows + value_vectors) / _UNITS, _LATENCY)
    softmax = 10 * rows * t.columns / t.lanes
    cycles = tiles * (panels * tile_cycles + value_panels * t.columns * step + softmax)
    keys_and_values = t.columns * (t.depth + t.channels) * _WORD_BYTES
    _footprints(m, t, partial=height / blocks * t.columns * _WORD_BYTES, weights=keys_and_values)
    m.sizes(sharers=tiles / blocks, blocks=blocks, value_sums=rows * value_vectors)
    m.losses(empty_channels=value_panels * value_vectors * t.lanes / t.channels)
    heads = max(1, t.batches)
    _divide(m, t, k, heads * blocks, heads * cycles, t.input_bytes + t.output_bytes)


def _sliding(m: Mechanics, t: SimpleNamespace, k: Columns) -> None:
    lines, pixels, vectors = k["lines"], k["pixels"], k["vectors"]
    sums, taps = lines * pixels * vectors, t.taps_down * t.taps_across
    _registers(m, t, sums + vectors + 1)
    bands, across = _parts(t.image_height, lines), _parts(t.image_width, pixels)
    groups = _parts(t.channels, vectors * t.lanes)
    read_lines = (lines - 1) * t.stride + t.taps_down
    read_pixels = (pixels - 1) * t.stride + t.taps_across
    loads = vectors * (read_lines * read_pixels + t.weighted * taps)
    m.sizes(tile_sums=sums, loads_a_sum=loads / sums / taps, unrolled=sums * taps, taps=taps)
    m.sizes(tiles=across, panels=groups, product_rows=t.image_height, product_columns=t.channels)
    m.losses(empty_lines=bands * lines / max(1, t.image_height))
    m.losses(empty_pixels=across * pixels / max(1, t.image_width))
    m.losses(empty_columns=groups * vectors * t.lanes / max(1, t.channels))
    m.flags(channels_outer=k["channels_outer"], constant=t.weighted, strided=t.stride > 1)
    m.flags(integer=t.input_itemsize == 1, scattered_input=t.channel_pitch > 1)
    line_bytes = t.image_width * t.stride * t.channels * t.input_itemsize
    _footprints(m, t, block_inputs=read_lines * line_bytes, inputs=t.input_bytes)
    pitch = np.gcd(t.channels * t.input_itemsize, _PAGE_BYTES)
    m.sizes(rows_a_set=read_lines * read_pixels * pitch / _PAGE_BYTES)
    step = np.maximum(np.maximum(sums, loads / taps) / _UNITS, _LATENCY)
    cycles = max(1, t.outputs) / t.lanes / sums * (taps * step + _TILE_CYCLES)
    _divide(m, t, k, max(1, t.images) * bands, cycles, t.input_bytes + t.output_bytes)


def _streaming(m: Mechanics, t: SimpleNamespace, k: Columns) -> None:
    """For the sketches that pass over their input once or twice."""
    vectors = max(1, t.input_bytes, t.output_bytes) / _WORD_BYTES / t.lanes
    _footprints(m, t, inputs=t.input_bytes + t.output_bytes)
    m.sizes(tile_sums=k["vectors"], unrolled=k["vectors"] * (1 + t.epilogue))
    items = _parts(vectors, k["vectors"])
    if hasattr(t, "folded"):
        inner = max(1, t.folded if t.along else t.kept)
        items = max(1, t.kept) if t.along else _parts(inner, k["vectors"] * t.lanes)
        m.sizes(turns=inner / t.lanes / k["vectors"], product_depth=t.folded)
        m.flags(along=t.along, ragged_unroll=inner % (k["vectors"] * t.lanes) > 0)
    _divide(m, t, k, items, vectors, t.input_bytes + t.output_bytes)


def _gpu_product(traits: Mapping[str, int], k: Columns) -> Mechanics:
    t = ProductTraits(**traits)
    blocks = ProductBlocks(t, k)
    m, division = Mechanics(cycles=blocks.cycles, declined=blocks.declined), blocks.division
    m.sizes(bank_conflicts=blocks.conflicts, occupancy=blocks.occupancy, spills=1 + blocks.spills)
    m.sizes(block_threads=blocks.threads, blocks=blocks.count, parts=blocks.parts, cycles=m.cycles)
    m.sizes(items_a_thread=blocks.count / t.multiprocessors, tile_sums=division.thread_sums)
    m.sizes(product_rows=t.height, product_columns=t.columns, product_depth=t.depth)
    m.losses(
        empty_columns=blocks.tiles * k["rows"] * k["columns"] / t.batches / t.height / t.columns
    )
    m.flags(staged=t.left_loads + t.right_loads > 0, group=np.log2(_WORD_BYTES / t.operand_bytes))
    return m


_MODELS: dict[str, Callable[[Mechanics, SimpleNamespace, Columns], None]] = {
    "tiled": _tiled,
    "winograd": _winograd,
    "attention": _attention,
    "sliding": _sliding,
}


def _on_a_cpu(subject: Subject, sketch: str, knobs: Columns) -> Mechanics:
    found, t = Mechanics(), SimpleNamespace(**subject.device | subject.traits.get(sketch, {}))
    t.threads = max(2, t.threads)  # A model that was tuned on one may be run on more.
    for size in ("l1_bytes", "l2_bytes", "outputs", "input_bytes"):
        setattr(t, size, max(1, getattr(t, size)))
    _MODELS.get(sketch.partition("_")[0], _streaming)(found, t, knobs)
    found.sizes(epilogue=1 + t.epilogue, lanes=t.lanes)
    found.flags(live=t.live, residual=t.operands > 1)
    return found


def mechanics_of(subject: Subject, sketch: str, knobs: Columns) -> Mechanics:
    """Without features, unless the subject has the traits that this release gives that sketch."""
    try:
        with np.errstate(all="ignore"):
            if sketch in ("gpu_tiled", "gpu_tensor"):
                return _gpu_product(subject.traits[sketch], knobs)
            return _on_a_cpu(subject, sketch, knobs)
    except (AttributeError, LookupError, ArithmeticError, TypeError, ValueError):
        return Mechanics()  # Anyone may import records.
