"""Refuses a torch program that keeps state between calls, which a tuned model cannot do."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.user_text import listed

_WRAPPED = "module."  # Starts the names of a module's tensors, once it is wrapped for the export.
_MOST_NAMED = 8
# By operator, the arguments of which only the shape and the type matter.
_UNREAD = {
    **dict.fromkeys(("copy", "fill", "zero", "sym_size", "_assert_tensor_metadata"), (0,)),
    **dict.fromkeys(("empty_like", "zeros_like", "ones_like", "full_like"), (0,)),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), (0,)),
    **dict.fromkeys(("type_as", "expand_as", "view_as", "reshape_as"), (1,)),
}
_MOVES = ("alias", "select", "slice", "select_scatter", "slice_scatter")


def held_tensors(module: Any) -> dict[int, Any]:
    """Those that its attributes hold, by address. Holding them keeps the addresses apart."""
    leaves = pytree.tree_leaves([list(vars(each).values()) for each in module.modules()])
    return {
        leaf.data_ptr(): leaf.detach()
        for leaf in filter(torch.is_tensor, leaves)
        if not torch.nn.parameter.is_lazy(leaf) and leaf.layout is torch.strided
    }


def _operator(node: Any) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _writes(program: Any) -> bool:
    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    schemas = (getattr(node.target, "_schema", None) for graph in graphs for node in graph.nodes)
    return any(schema and schema.is_mutable for schema in schemas)


def _read_by(node: Any) -> list[Any]:
    unread: tuple[int, ...] = _UNREAD.get(_operator(node), ())
    if _operator(node) == "_native_batch_norm_legit_functional" and node.args[5]:
        unread = (3, 4)  # In training, the running figures only flow into their next values.
    read = [arg for n, arg in enumerate(node.args) if n not in unread], dict(node.kwargs)
    return [leaf for leaf in pytree.tree_leaves(read) if isinstance(leaf, torch.fx.Node)]


def _has_fixed_shape(node: Any) -> bool:
    value = node.meta.get("val")
    return torch.is_tensor(value) and all(isinstance(size, int) for size in value.shape)


def _reaches(graph: Any, start: str, outputs: Collection[str]) -> bool:
    """Whether an output depends on what the placeholder `start` held before the call.

    Slices are followed by element, since a module may write part of a buffer and read that back.
    """
    masks: dict[Any, Any] = {}

    def mask(node: Any) -> Any:
        return masks.get(node, torch.tensor(False)).expand(node.meta["val"].shape).contiguous()

    for node in graph.nodes:
        if node.name != start and not any(each in masks for each in _read_by(node)):
            continue
        if _operator(node) in _MOVES and all(map(_has_fixed_shape, node.all_input_nodes)):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), mask)
            if (moved := node.target(*args, **kwargs)).any():
                masks[node] = moved
        else:
            masks[node] = torch.tensor(True)
    return any(node.name in outputs for node in masks)


def require_stateless(program: Any, inputs: Sequence[str], replaced: Collection[int] = ()) -> None:
    """`inputs` name the tensors that it takes. `replaced` are the addresses of tensors that the
    module swaps for others in a call, which torch.export does not always record.
    """
    if _writes(program):
        program = program.run_decompositions({})  # Turns writes into outputs.
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    outputs = [s.arg.name for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
    written = {
        (spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target)
        for spec in signature.output_specs
        if spec.kind.name.endswith("MUTATION")
    }
    given = [s.arg for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
    given = [arg.name for arg in given if not hasattr(arg, "value")]
    if changed := [n for n, arg in zip(inputs, given, strict=True) if (True, arg) in written]:
        raise BadInputError(
            f"the module changes its input {listed(list(map(repr, changed)), _MOST_NAMED)} in "
            "place, and a tuned model leaves its inputs as they are. Work on a .clone(), and "
            "return what the caller needs."
        )

    def is_changed(target: str | None) -> bool:
        held = stored.get(target)
        swapped = replaced and isinstance(held, torch.Tensor) and held.data_ptr() in replaced
        return bool(swapped) or (False, target) in written

    state = [
        repr(spec.target.removeprefix(_WRAPPED))
        for spec in signature.input_specs
        if is_changed(spec.target) and _reaches(program.graph, spec.arg.name, outputs)
    ]
    if state:
        raise BadInputError(
            f"the module changes {listed(state, _MOST_NAMED)} in each call, and its outputs depend "
            "on that. A tuned model keeps no state between calls. Take the state as an input, and "
            "return its next value."
        )
