"""The ranges that a torch program was exported for, as sizes to ask for."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence

from trimfleet.client.onnx_files.model_file import Bounds, ModelFile
from trimfleet.client.sizes import ranging
from trimfleet.client.sizes.asked import Asked
from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import symbols_of
from trimfleet.core.ranges import Range
from trimfleet.core.text.size_text import LARGEST, Between, Size, between


def _range(bounds: Bounds) -> Size | None:
    """torch's least size is 0 unless one is given, and few models take empty inputs."""
    if bounds.high is None or bounds.high > LARGEST:
        return None
    return between(max(1, bounds.low), bounds.high)


def _unsettled(file: ModelFile, asked: Asked) -> list[str]:
    shaped = symbols_of([each for each in file.inputs if each.name in asked.shapes])
    settled = {*shaped, *asked.dims, *ranging.declared_sums(file.inputs)}
    return [symbol for symbol in symbols_of(file.inputs) if symbol not in settled]


def with_exported(file: ModelFile, asked: Asked) -> Asked:
    """With the range of each size that has a greatest value, and that the caller left open.

    A size such as `2*n` has gaps, which a range cannot have. So it gets none, and neither does `n`.
    """
    unsettled = _unsettled(file, asked)
    formulas = [each for each in unsettled if ranging.is_formula(each) and "+" not in each]
    tied = set(formulas).union(*map(ranging.names_in, formulas))
    found = {n: _range(file.bounds[n]) for n in unsettled if n in file.bounds and n not in tied}
    ranges = {name: size for name, size in found.items() if size}
    return dataclasses.replace(asked, dims={**ranges, **asked.dims})


def _wants_ranges(asked: Asked) -> bool:
    sizes = [*asked.dims.values(), *(size for shape in asked.shapes.values() for size in shape)]
    return bool(asked.usual) or any(isinstance(size, Between) for size in sizes)


def if_wanted(file: ModelFile, asked: Asked, model: str) -> Asked:
    """`with_exported`, once the caller has given a range or a usual size. Otherwise a warning.

    A program's bounds are often far wider than its requests, and too wide to check or compile.
    """
    exported = with_exported(file, asked)
    if _wants_ranges(asked):
        return exported
    if unused := [f"--dim {n}={size}" for n, size in exported.dims.items() if n not in asked.dims]:
        warnings.warn(
            f"{model} has dynamic sizes, but is tuned for one value of each. For a model that "
            f"takes them all, add {' '.join(unused)}, or narrower ranges.",
            stacklevel=2,
        )
    return asked


def require_every_range(file: ModelFile, asked: Asked) -> None:
    """For a caller who marked the sizes as dynamic in this very call, and so expects ranges."""
    for symbol in _unsettled(file, asked):
        if ranging.is_formula(symbol):
            cause = "is no sum of other sizes, so it cannot follow them. Give it a Dim of its own."
        else:
            cause = (
                f"has no greatest value. Give its torch.export.Dim a max, or add "
                f"dims={{{symbol!r}: (1, 256)}}."
            )
        raise BadInputError(f"the dynamic size {symbol!r} {cause}")


def example_sizes(file: ModelFile, symbols: Collection[str]) -> dict[str, int]:
    """What the program's example inputs have for these sizes."""
    inputs = (each for each in file.inputs if each.name in file.examples)
    pairs = (pair for each in inputs for pair in each.named(file.examples[each.name].shape))
    return {symbol: size for symbol, size in pairs if symbol in symbols and size}


def require_exported(file: ModelFile, ranges: Sequence[Range]) -> None:
    """Beyond a size's bounds, the trace may have taken the wrong branch.

    torch itself lets a size whose least value is 2 be 0 or 1 too.
    """
    by_axis = {axis: each for each in ranges for axis in each.axes}
    for symbol, own in file.bounds.items():
        for asked in filter(None, map(by_axis.get, ranging.axes_named(file.inputs, symbol))):
            too_low = not asked.terms and own.low > max(2, asked.low)
            if too_low or asked.high > (own.high or asked.high):
                raise BadInputError(
                    f"{asked.name} has the range {asked.low}..{asked.high}, but the program was "
                    f"exported for {own.low}..{own.high or ''}. Narrow the range, or export it "
                    "with a wider Dim."
                )
