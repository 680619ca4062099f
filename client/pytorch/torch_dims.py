"""torch's dynamic sizes: from `dynamic_shapes` to each tensor's, and on to names and bounds."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from trimfleet.client.onnx_files.model_file import Bounds, ModelFile
from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import UNNAMED

_TRACEABLE = 2


def _mismatch(where: str, wanted: str) -> BadInputError:
    return BadInputError(
        f"{where} must mirror the example inputs, as for torch.export.export: give {wanted}"
    )


def _pairs(value: Any, spec: Any, where: str) -> Iterator[tuple[int, Any]]:
    """The id of each tensor in `value` that has a part of `spec`, and that part."""
    if spec is None:
        return
    if torch.is_tensor(value):
        yield id(value), spec
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key in spec:
            if key not in value:
                raise _mismatch(where, f"keys among {list(value)}, and not {key!r}")
            yield from _pairs(value[key], spec[key], f"{where}[{key!r}]")
    elif pytree.tree_is_leaf(value):
        raise _mismatch(where, "None, since only the sizes of tensors may vary")
    else:
        children = pytree.tree_leaves(value, is_leaf=lambda each: each is not value)
        if not isinstance(spec, tuple | list) or len(spec) != len(children):
            raise _mismatch(where, f"a tuple of {len(children)}, with None for what is fixed")
        for number, pair in enumerate(zip(children, spec, strict=True)):
            yield from _pairs(*pair, f"{where}[{number}]")


def by_tensor(
    dynamic_shapes: Any,
    signature: inspect.Signature,
    call: tuple[Sequence[Any], Mapping[str, Any]],
    tensors: Sequence[Any],
) -> tuple[Any, ...]:
    """The part of `dynamic_shapes` for each of the call's `tensors`, or None."""
    args, kwargs = call
    arguments = {**signature.bind_partial(*args).arguments, **kwargs}
    specs = dict(_pairs(arguments, dynamic_shapes, "dynamic_shapes"))
    return tuple(specs.get(id(tensor)) for tensor in tensors)


def _dims(spec: Any, rank: int) -> dict[int, Any]:
    """One tensor's dynamic sizes, by axis."""
    pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec or ())
    fixed = (None, torch.export.Dim.STATIC)
    return {n % rank: dim for n, dim in pairs if not isinstance(dim, int) and dim not in fixed}


def _stretched(tensor: Any, axis: int, size: int) -> Any:
    if not tensor.shape[axis]:
        return tensor.new_zeros((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def traceable(tensors: Sequence[Any], specs: Sequence[Any]) -> tuple[Any, ...]:
    """The examples with each dynamic size at 2 or more, since torch takes a 0 or a 1 as fixed."""
    dims = [_dims(spec, tensor.ndim) for tensor, spec in zip(tensors, specs, strict=True)]
    pairs = list(zip(tensors, dims, strict=True))
    small = [dim for tensor, own in pairs for n, dim in own.items() if tensor.shape[n] < _TRACEABLE]
    stretched = []
    for tensor, own in pairs:
        for axis, dim in own.items():
            if getattr(dim, "root", None) in small:  # Such as `past + 1`.
                tensor = _stretched(tensor, axis, int(dim.fn(_TRACEABLE)))
            elif tensor.shape[axis] < _TRACEABLE:
                tensor = _stretched(tensor, axis, _TRACEABLE)
        stretched.append(tensor)
    return tuple(stretched)


def given_names(file: ModelFile, specs: Sequence[Any]) -> dict[str, str]:
    """For each of torch's symbols, such as s77: its Dim's name, or else its axis, as `x.2`."""
    names: dict[str, str] = {}
    places: dict[str, str] = {}
    for each, spec in zip(file.inputs, specs, strict=True):
        dims = _dims(spec, len(each.sizes or ()))
        for index, size in enumerate(each.sizes or ()):
            if isinstance(size, int) or size == UNNAMED:
                continue
            dim = dims.get(index)
            name = getattr(getattr(dim, "root", dim), "__name__", None)
            if name and (symbol := re.search(r"[a-z]\w*", size)):
                names.setdefault(symbol[0], name)
            elif size.isidentifier():
                places.setdefault(size, f"{each.name}.{index}")
    return places | names


def batch_name(file: ModelFile) -> dict[str, str]:
    """A saved program has lost the names of its sizes. The first leading one is `batch`."""
    leading = (each.sizes[0] for each in file.inputs if each.sizes)
    first = next((size for size in leading if isinstance(size, str) and size != UNNAMED), None)
    return {first: "batch"} if first else {}


def named(file: ModelFile, program: Any, names: Mapping[str, str]) -> ModelFile:
    """The file with these `names` for the program's symbols, and with their bounds."""

    def renamed(size: Any) -> Any:
        if isinstance(size, int):
            return size
        return names.get(size) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size)

    inputs = tuple(
        dataclasses.replace(each, sizes=each.sizes and tuple(map(renamed, each.sizes)))
        for each in file.inputs
    )
    bounds = {
        renamed(str(symbol)): Bounds(
            int(ends.lower) if ends.lower.is_Integer else 0,
            int(ends.upper) if ends.upper.is_Integer else None,
        )
        for symbol, ends in program.range_constraints.items()
    }
    return dataclasses.replace(file, inputs=inputs, bounds=bounds)


def with_least_sizes(file: ModelFile, specs: Sequence[Any]) -> ModelFile:
    """torch raises the least size of `Dim.DYNAMIC` and `Dim.AUTO` to 2, whatever was asked."""
    bounds = dict(file.bounds)
    for each, spec in zip(file.inputs, specs, strict=True):
        sizes = each.sizes or ()
        for index, dim in _dims(spec, len(sizes)).items():
            own = bounds.get(symbol := str(sizes[index]))
            if own and own.low == _TRACEABLE and not hasattr(dim, "root"):
                bounds[symbol] = Bounds(min(own.low, dim.min or 0), own.high)
    return dataclasses.replace(file, bounds=bounds)
