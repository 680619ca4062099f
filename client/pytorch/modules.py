"""Exports a torch module, and keeps the form of its arguments and results for later calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from trimfleet.client.onnx_files.model_file import Answers, ModelFile
from trimfleet.client.pytorch import exporting, torch_dims, torch_state
from trimfleet.core.errors import BadInputError


def _by_name(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's leaves, the same whether they were given by position or by keyword."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise BadInputError(f"the inputs do not fit the module's forward: {error}") from None
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name)
    return {
        ".".join(str(key).strip("[]'.") for key in path): leaf
        for path, leaf in pytree.tree_flatten_with_path(arguments)[0]
    }


def _tensors(tree: Any) -> list[Any]:
    return list(filter(torch.is_tensor, pytree.tree_leaves(tree)))


def _with_tensors(tree: Any, tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), tree)


@dataclass(frozen=True)
class Interface:
    """How a module's arguments and results map to its export's flat inputs and outputs.

    `fixed` are the arguments that are no tensors. `is_tensor` tells outputs from Nones.
    """

    signature: inspect.Signature
    inputs: tuple[str, ...]
    fixed: Mapping[str, Any]
    structure: Any
    is_tensor: tuple[bool, ...]

    def feed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = _by_name(self.signature, args, kwargs)
        feed = {name: leaf for name, leaf in given.items() if torch.is_tensor(leaf)}
        if feed.keys() != set(self.inputs):
            raise BadInputError(
                f"the module was tuned for the tensors {list(self.inputs)}, but got {list(feed)}"
            )
        for name in (given.keys() | self.fixed.keys()) - feed.keys():
            now, then = given.get(name), self.fixed.get(name)
            if now is not then and now != then:
                raise BadInputError(
                    f"the module was tuned for {name}={then!r}, not {now!r}. Only tensors may "
                    "change between calls; tune it again for that value."
                )
        return feed

    def result(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if is_tensor else None for is_tensor in self.is_tensor]
        return pytree.tree_unflatten(leaves, self.structure)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Wraps a module to take and return flat tensors, so that their order in the export is ours."""

    def __init__(self, module: Any, call: Any) -> None:
        super().__init__()
        self.module = module
        self._call_with = functools.partial(_with_tensors, call)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args, kwargs = self._call_with(tensors)
        return tuple(_tensors(self.module(*args, **kwargs)))


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    training = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for each, flag in training:
            each.training = flag


def _copied(tree: Any) -> Any:
    """A module may write to its inputs, and one tensor may be given for two of them."""
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def _as_call(examples: Any, keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments."""
    if isinstance(examples, Mapping):
        return (), {**examples, **keywords}
    return tuple(examples) if isinstance(examples, tuple | list) else (examples,), dict(keywords)


def calibration_feeds(
    interface: Interface, samples: Iterable[Any], keywords: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Each sample as arrays by input name. `keywords` supply the arguments that it lacks."""
    feeds = []
    for number, each in enumerate(samples):
        args, kwargs = _as_call(each, {})
        try:
            feed = interface.feed(args, {**keywords, **kwargs})
        except BadInputError as error:
            raise BadInputError(
                f"in calibration sample {number}: {error}. Each sample must be like the example "
                "inputs: of their batch size, and without labels."
            ) from None
        # Copied, since a loader may fill one buffer again and again.
        feeds.append({name: exporting.as_array(tensor).copy() for name, tensor in feed.items()})
    return feeds


def verifier(
    module: Any, examples: Any, keywords: Mapping[str, Any], file: ModelFile
) -> Callable[[Mapping[str, Any]], Answers]:
    """A `ModelFile.verify` for the module's export."""
    call = _copied(_as_call(examples, keywords))

    def verify(feed: Mapping[str, Any]) -> Answers:
        pairs = zip(file.inputs, _tensors(call), strict=True)
        tensors = [torch.tensor(feed[each.name], device=like.device) for each, like in pairs]
        failure = "the module fails on these inputs"
        with _evaluating(module), exporting.explained(failure, "Check them."):
            outputs = _copied(_Flat(module, call)(*tensors))
        return exporting.require_match(file.path, feed, outputs)

    return verify


def _traced(flat: _Flat, tensors: Sequence[Any], specs: Sequence[Any] | None) -> Any:
    """`specs` has each tensor's part of `dynamic_shapes`."""
    failure = "torch.export cannot trace the module"
    advice = "Control flow and sizes must not depend on the values of tensors."
    if specs is None:
        with exporting.explained(failure, advice):
            return torch.export.export(flat, tuple(_copied(tensors)))
    advice += " The module must work alike at all the sizes in dynamic_shapes."
    with exporting.explained(failure, advice):
        examples = torch_dims.traceable(_copied(tensors), specs)
        return torch.export.export(flat, examples, dynamic_shapes=(tuple(specs),))


def export(
    module: Any, examples: Any, keywords: Mapping[str, Any], path: Path, dynamic_shapes: Any = None
) -> tuple[Interface, ModelFile, Answers]:
    """Writes the module as ONNX, and also returns the examples as arrays, with its outputs."""
    if not isinstance(module, torch.nn.Module):
        raise BadInputError(
            f"tune takes a torch.nn.Module, not a {type(module).__name__}. For a file, use "
            "Client.submit or `trimfleet tune`."
        )
    call, signature = _copied(_as_call(examples, keywords)), inspect.signature(module.forward)
    named = _by_name(signature, *call)
    if not (tensors := _tensors(call)):
        raise BadInputError("the example inputs hold no torch tensor. Give those of one call.")
    name_of = {id(leaf): name for name, leaf in named.items()}
    names = tuple(name_of[id(tensor)] for tensor in tensors)
    feed = dict(zip(names, map(exporting.as_array, tensors), strict=True))
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection knows the caller's tensors.
        with exporting.explained("dynamic_shapes does not fit the examples", "Check it."):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *_as_call(examples, keywords))
    specs = None
    if dynamic_shapes is not None:
        specs = torch_dims.by_tensor(dynamic_shapes, signature, call, tensors)
    with _evaluating(module):
        held = torch_state.held_tensors(module)
        with exporting.explained("the module fails on the example inputs", "Check them."):
            args, kwargs = _copied(call)
            leaves, structure = pytree.tree_flatten(_copied(module(*args, **kwargs)))
        others = [leaf for leaf in leaves if leaf is not None and not torch.is_tensor(leaf)]
        if others or not _tensors(leaves):
            raise BadInputError(
                f"the module returns a {type(others[0] if others else None).__name__}, and only "
                "tensors can be compiled, alone or in tuples, lists and dicts. For a transformers "
                "model, give use_cache=False."
            )
        program = _traced(_Flat(module, call), tensors, specs)
        # What only the first call sets is a cache, so state is looked for in a second one.
        if held.keys() != (held := torch_state.held_tensors(module)).keys():
            with exporting.explained("the module fails on a second call", "It must keep no state."):
                args, kwargs = _copied(call)
                module(*args, **kwargs)
        replaced = held.keys() ^ torch_state.held_tensors(module).keys()
        exporting.require_stateless(program, names, replaced)
        file = exporting.to_onnx(program, path, names)
    if specs is not None:
        file = torch_dims.named(file, program, torch_dims.given_names(file, specs))
        file = torch_dims.with_least_sizes(file, specs)
    answers = exporting.require_match(path, feed, _tensors(leaves))
    fixed = {name: leaf for name, leaf in named.items() if name not in names}
    is_tensor = tuple(leaf is not None for leaf in leaves)
    return Interface(signature, names, fixed, structure, is_tensor), file, answers
