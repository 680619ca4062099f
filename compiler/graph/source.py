"""Opens an ONNX file, fixes its shapes, and simplifies it for the importer."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx
import onnx.version_converter
import onnxruntime
from google.protobuf.message import DecodeError

from trimfleet.compiler.graph import weights
from trimfleet.compiler.graph.support import OLDEST_OPSET, nodes_of, opsets_of, require_upgradable
from trimfleet.core.errors import BadInputError, LimitError, brief
from trimfleet.core.input_shapes import resolve
from trimfleet.core.inputs import Input, Shape, declared_sizes, require_inputs
from trimfleet.core.manifest import STRING, Port
from trimfleet.core.model import InputShape
from trimfleet.core.ranges import Range
from trimfleet.runtime.tensors import Array

_UNWANTED_REWRITES = [
    # It wraps a product in reshapes, which would keep the next steps from fusing with it.
    "MatMulAddFusion",
    # These change what a model computes for some values, which a sample may not have.
    *("DoubleQDQPairsRemover", "ClipQuantRewrite", "ReluQuantRewrite", "WeightBiasQuantization"),
    *("QDQPropagationTransformer", "DivMulFusion", "CastChainElimination", "FuseReluClip"),
]
# Smaller constants, such as shapes and axes, stay in the model, where shape inference reads them.
_LARGE_BYTES = 2**16
# By default a pool spins for 60 ms after a run. This still spans the gaps within and between runs.
_SPIN_US = "5000"
_CPU = "CPUExecutionProvider"
_TYPES = re.compile("bool|u?int(8|16|32|64)|float(16|32|64)")
_LACKS = re.compile(
    "NOT_IMPLEMENTED|official support|Unsupported model IR version|not a registered function"
)


def open_model(path: Path, max_nodes: float) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise BadInputError("this is not an ONNX file, or it was cut off") from None
    if not model.graph.output:
        raise BadInputError("this is not an ONNX model: it has no graph with outputs")
    nodes = len([*nodes_of(model.graph), *(n for f in model.functions for n in nodes_of(f))])
    if nodes > max_nodes:
        raise LimitError(
            f"the model has {nodes} nodes, over the limit of {max_nodes} that `max_nodes` in the "
            "agent's config sets"
        )
    weights.require_only_blobs(model)
    return model


def at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """A copy, by ONNX's version converter."""
    newer = onnx.version_converter.convert_version(model, opset)
    del newer.graph.value_info[:]  # It leaves new values without a type.
    return newer


def upgraded_to(model: onnx.ModelProto, opset: int, preface: str = "") -> onnx.ModelProto:
    """As `at_opset`, but a failure is the user's to mend. `preface` begins that message."""
    try:
        return at_opset(model, opset)
    except MemoryError:
        raise
    except Exception as error:  # Its errors share no base.
        raise BadInputError(
            f"{preface}the model cannot be upgraded from opset {opsets_of(model)['']}: "
            f"{brief(error)}. Export it with opset {opset} or later."
        ) from None


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Older opsets broadcast by other rules, which neither the importer nor a reference knows."""
    if opsets_of(model).get("", OLDEST_OPSET) >= OLDEST_OPSET:
        return model
    require_upgradable(model)
    return upgraded_to(model, OLDEST_OPSET)


def is_numeric(dtype: object) -> bool:
    """Whether it is one of numpy's own booleans, integers or floats."""
    return bool(_TYPES.fullmatch(str(dtype)))


def runtime_lacks(error: Exception) -> bool:
    """Whether ONNX Runtime failed for want of an opset or a kernel, not by the model's fault."""
    return bool(_LACKS.search(str(error)))


def uses_float16(model: onnx.ModelProto) -> bool:
    half = onnx.TensorProto.FLOAT16
    types = [value.type.tensor_type.elem_type for value in model.graph.input]
    types += [a.i for node in nodes_of(model.graph) for a in node.attribute if a.name == "to"]
    return half in types


def is_float16(model: onnx.ModelProto) -> bool:
    """Whether most of its floats are float16: by the weights, or else by the inputs."""
    half, full = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    counts: Counter[int] = Counter(value.type.tensor_type.elem_type for value in model.graph.input)
    for tensor in weights.tensors_in(model):
        counts[tensor.data_type] += math.prod(tensor.dims)
    return counts[half] > counts[full]


def set_sizes(tensor: onnx.TypeProto.Tensor, sizes: Sequence[int | str]) -> None:
    """In place. A live size is given by its name. The axes keep their denotations."""
    if len(tensor.shape.dim) != len(sizes):
        del tensor.shape.dim[:]
        tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in sizes)
    tensor.shape.SetInParent()  # A scalar has a shape too.
    for dim, size in zip(tensor.shape.dim, sizes, strict=True):
        setattr(dim, "dim_param" if isinstance(size, str) else "dim_value", size)


def _fix_shape(value: onnx.ValueInfoProto, given: Mapping[str, Shape]) -> Port:
    tensor = value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        raise BadInputError(
            f"input {value.name!r} is not a tensor, which is unsupported. Export the model with "
            "a tensor in the place of each sequence, map or optional."
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    is_text = tensor.elem_type == onnx.TensorProto.STRING
    if not (is_numeric(dtype) or is_text):
        raise BadInputError(
            f"input {value.name!r} has the type {dtype}, which is unsupported. Export the model "
            "with float16, float32 or integer inputs."
        )
    declared = Input(value.name, declared_sizes(tensor), STRING if is_text else str(dtype))
    shape = resolve([declared], given, dims={}, sampled={}, defaults={})[value.name]
    set_sizes(tensor, shape)
    return Port(value.name, shape, declared.dtype)


def fix_shapes(
    model: onnx.ModelProto, shapes: Sequence[InputShape], ranges: Sequence[Range] = ()
) -> tuple[Port, ...]:
    """Fixes the inputs' sizes in place, except those with ranges, which get the ranges' names.

    Initialisers listed as inputs are not inputs.
    """
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    given = {shape.name: shape.sizes for shape in shapes}
    names = [value.name for value in inputs]
    require_inputs(names, given)
    ports, problems = [], []
    for value in inputs:
        try:
            ports.append(_fix_shape(value, given))
        except BadInputError as error:
            problems.append(str(error))
    if problems:
        raise BadInputError("\n".join(problems))
    for each in ranges:
        for axis in each.axes:
            dims = inputs[names.index(axis.input)].type.tensor_type.shape.dim
            dims[axis.index].dim_param = each.name
    del graph.input[:]
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # Before 4, initialisers had to be inputs.
    return tuple(ports)


def session_options(threads: int, blobs: Path) -> onnxruntime.SessionOptions:
    """`blobs` is the folder of the model's file, where its external weights are."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(blobs)
    )
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or int8 sums may saturate.
    return options


def cpu_session(
    model: str | bytes, blobs: Path, threads: int = 1, *, optimised: bool = False
) -> onnxruntime.InferenceSession:
    """For a model's path or bytes. Unless `optimised`, it runs the nodes as they are written."""
    options = session_options(threads, blobs)
    options.add_session_config_entry("session.intra_op.spin_duration_us", _SPIN_US)
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, [_CPU])


def _pads_a_maximum(model: onnx.ModelProto) -> bool:
    """ONNX Runtime would make such zeros the pool's own padding, which never wins."""
    padded = {node.output[0] for node in nodes_of(model.graph) if node.op_type == "Pad"}
    return any(n.op_type == "MaxPool" and n.input[0] in padded for n in nodes_of(model.graph))


def simplified(
    model: onnx.ModelProto, blobs: Path, scratch: Path
) -> tuple[onnx.ModelProto, Callable[[dict[str, Array]], list[Array]]] | None:
    """Folds constants, shape arithmetic and batch norms, by ONNX Runtime's portable rewrites.

    Those have faults, so the result comes with a function that runs it, to be checked. External
    weights stay so, in `scratch` or in `blobs`. None for a model that the rewrites fail on, or that
    is float16, whose operators they would take apart. The importer then does the folding.
    """
    if is_float16(model):
        return None
    options = session_options(1, blobs)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.optimized_model_filepath = str(scratch / "simplified.onnx")
    if weights.external(model):
        key = "session.optimized_model_external_initializers"
        options.add_session_config_entry(f"{key}_file_name", "simplified.data")
        options.add_session_config_entry(f"{key}_min_size_in_bytes", str(_LARGE_BYTES))
    unwanted = [*_UNWANTED_REWRITES, "Pad_Fusion"] if _pads_a_maximum(model) else _UNWANTED_REWRITES
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [_CPU], disabled_optimizers=unwanted
        )
    except MemoryError:
        raise
    except Exception:  # Its errors share no base. The reference finds out if the model is valid.
        return None
    result = onnx.load(options.optimized_model_filepath, load_external_data=False)
    return result, functools.partial(session.run, None)
