"""From torch to ONNX, checked against torch's own outputs. Imported only when it is needed."""

import contextlib
import dataclasses
import io
import itertools
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from trimfleet.client.onnx_files import model_file
from trimfleet.client.onnx_files.model_file import Answers, ModelFile
from trimfleet.client.pytorch import torch_dims, torch_state
from trimfleet.core.errors import BadInputError, TrimfleetError, brief
from trimfleet.core.tolerance import tolerance


@contextlib.contextmanager
def explained(what: str, advice: str) -> Iterator[None]:
    """torch reports a failure at length, in logs and in a chain of errors. This leaves one."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except (TrimfleetError, MemoryError):
        raise
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        said = brief(Exception(str(root).strip().split("\n\n")[0])).rstrip(".")
        raise BadInputError(f"{what}: {type(root).__name__}: {said}. {advice}") from None
    finally:
        logging.disable(disabled)


def as_array(tensor: Any) -> Any:
    if tensor.dtype == torch.bfloat16:
        raise BadInputError("bfloat16 is unsupported. Convert the model with .float() or .half().")
    return tensor.detach().cpu().numpy()


def _name_inputs(graph: Any, names: Sequence[str]) -> None:
    """torch names other values after their operators and outputs, which must then give way."""
    others = [
        *graph.initializers.values(),
        *(v for node in graph.all_nodes() for v in node.outputs),
    ]
    taken = {value.name for value in others}.union(names)
    for value in (each for each in others if each.name in names):
        free = next(n for i in itertools.count(1) if (n := f"{value.name}_{i}") not in taken)
        value.name = free
        taken.add(free)
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def to_onnx(program: Any, path: Path, inputs: Sequence[str]) -> ModelFile:
    with explained("torch cannot convert the model to ONNX", "Rewrite it without that operator."):
        exported = torch.onnx.export(program, dynamo=True, verbose=False)
        _name_inputs(exported.model.graph, inputs)
        # Stack traces would upload the user's source lines, and make every edit a new model.
        ClearMetadataAndDocStringPass()(exported.model)
        exported.save(path)
    return model_file.read(path)


def require_match(path: Path, feed: Mapping[str, Any], expected: Sequence[Any]) -> Answers:
    """The fleet checks against ONNX Runtime, which would share any fault of the export."""
    wanted = [as_array(tensor) for tensor in expected]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    with explained("ONNX Runtime cannot run the export", "Without it, no result can be checked."):
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        found = session.run(None, dict(feed))
    advice = "A model must be in eval mode, use no random numbers, and keep no state between calls."
    if len(found) != len(wanted):
        raise BadInputError(
            f"the export has {len(found)} outputs, and torch gives {len(wanted)} tensors. {advice}"
        )
    for number, pair in enumerate(zip(found, wanted, strict=True)):
        got, want = map(torch.tensor, pair)
        each = floor = 0.0
        if want.is_floating_point() and want.numel():
            each, floor = tolerance(want.itemsize, float(want.nan_to_num(0, 0, 0).abs().max()))
        try:
            torch.testing.assert_close(got, want, rtol=each, atol=floor, equal_nan=True)
        except AssertionError as error:
            raise BadInputError(
                f"the export to ONNX differs from torch in output {number}: "
                f"{brief(error).rstrip('.')}. {advice}"
            ) from None
    return Answers(feed, wanted)


def require_stateless(program: Any, inputs: Sequence[str], replaced: Collection[int] = ()) -> None:
    with explained("torch cannot follow what the module writes", "Keep no state between calls."):
        torch_state.require_stateless(program, inputs, replaced)


def read_program(path: Path, scratch: Path) -> ModelFile:
    """Unpickles, and so runs whatever code the file holds."""
    advice = (
        "It must be whole, and written by torch.export.save of a torch no newer than "
        f"{torch.__version__}, from a model that takes and returns tensors, tuples and dicts."
    )
    with explained(f"torch cannot load {path}", advice), path.open("rb") as opened:
        program = torch.export.load(opened)
    specs = program.graph_signature.input_specs
    arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
    variable = [each.name for each in arguments if not isinstance(each, ConstantArgument)]
    try:
        require_stateless(program, variable)
        file = to_onnx(program, scratch / "model.onnx", variable)
        leaves = pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
        values = {each.name: leaf for each, leaf in zip(arguments, leaves, strict=False)}
        names = [each.name for each in file.inputs] if leaves else []
        examples = {name: as_array(torch.as_tensor(values[name])) for name in names}
    except BadInputError as error:
        raise BadInputError(f"{path}: {error}") from None

    def verify(feed: Mapping[str, Any]) -> Answers:
        if file.inputs and not feed:
            raise BadInputError("it holds no example inputs. Give a sample with --inputs.")
        flat = [torch.tensor(feed[a.name]) if a.name in feed else a.value for a in arguments]
        args, kwargs = pytree.tree_unflatten(flat, program.call_spec.in_spec)
        advice = "Give sizes and values that it was exported for."
        with explained("the program refuses the inputs", advice), torch.no_grad():
            outputs = pytree.tree_leaves(program.module()(*args, **kwargs))
        tensors = [torch.as_tensor(output) for output in outputs if output is not None]
        return require_match(file.path, feed, tensors)

    named = torch_dims.named(file, program, torch_dims.batch_name(file))
    return dataclasses.replace(named, examples=examples, verify=verify)
