"""Triton's config.pbtxt for a model.onnx, as Triton's ONNX Runtime backend wants it."""

from collections.abc import Iterator
from pathlib import PurePosixPath

import onnx
from google.protobuf.text_encoding import CEscape

from trimfleet.core.errors import BadInputError

FIRST_LINE = b"# Written by `trimfleet export`.\n"
LAST_LINE = b"# The next export replaces what is above this line, and keeps what is below it.\n"
_RENAMED = {"FLOAT16": "FP16", "FLOAT": "FP32", "DOUBLE": "FP64"}
_ALIKE = ("BOOL", "STRING", *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)))


def _quoted(text: str) -> str:
    return f'"{CEscape(text, as_utf8=True)}"'  # type: ignore[arg-type]


def _port(role: str, port: onnx.ValueInfoProto) -> str:
    def refusal(problem: str) -> BadInputError:
        return BadInputError(
            f"Triton cannot serve the {role} {port.name!r}, which {problem}. Change or remove it "
            "in the source model and tune that, or run this one in ONNX Runtime itself."
        )

    kind, tensor = port.type.WhichOneof("value") or "unknown", port.type.tensor_type
    if kind != "tensor_type":
        raise refusal(f"is not a tensor ({kind.removesuffix('_type')})")
    element = onnx.TensorProto.DataType.Name(tensor.elem_type)
    if element not in (*_RENAMED, *_ALIKE):
        raise refusal(f"is of the type {element.lower()}")
    if not tensor.HasField("shape"):
        raise refusal("has an unknown number of axes")
    dims = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    if 0 in dims:
        raise refusal("is always empty")
    # Triton refuses an empty `reshape` without batching. The backend makes a scalar of [1] itself.
    fields = f"data_type: TYPE_{_RENAMED.get(element, element)} dims: {dims or [1]}"
    return f"{role} {{ name: {_quoted(port.name)} {fields} }}"


def ports_of(model: onnx.ModelProto) -> Iterator[str]:
    """A line for each input that a caller must give, and for each output."""
    # The backend wants exactly the sizes that ONNX Runtime infers, which the file may leave open.
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    weights = {each.name for each in graph.initializer}
    yield from (_port("input", each) for each in graph.input if each.name not in weights)
    outputs = {each.name: each for each in graph.output}  # A name may repeat.
    yield from (_port("output", each) for each in outputs.values())


def config_of(
    name: str, version: int, ports: list[str], threads: int, library: PurePosixPath
) -> bytes:
    """The backend hands `library` to dlopen as it is, so that is a path on the server."""
    lines = [
        f"name: {_quoted(name)}",
        'backend: "onnxruntime"',
        "max_batch_size: 0",
        f"version_policy {{ specific {{ versions: [{version}] }} }}",
        *ports,
        "instance_group { kind: KIND_CPU count: 1 }",
        f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{threads}" }} }}',
        f"model_operations {{ op_library_filename: {_quoted(str(library))} }}",
    ]
    return FIRST_LINE + "".join(f"{line}\n" for line in lines).encode() + LAST_LINE
