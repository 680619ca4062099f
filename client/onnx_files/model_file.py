"""Makes sure that a file is an ONNX model whose weights are there, and finds its inputs."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimfleet.client.onnx_files.parsing import has_external_tensors, parsed
from trimfleet.client.upload import Upload
from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import Input, declared_sizes
from trimfleet.core.manifest import ELEMENT_TYPES, STRING

_EXPORT = "Export it with torch.onnx.export, or with torch.export.save to a file named .pt2"
_ZIP = b"PK\x03\x04"
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull`",
    _ZIP: f"a zip archive, such as a PyTorch checkpoint. {_EXPORT}",
    b"\x80\x02": f"a pickle, such as a PyTorch checkpoint. {_EXPORT}",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"<": "a web page or XML, not a model. Download the raw file",
}
_MAX_BYTES = 2**31 - 1


@dataclass(frozen=True)
class Answers:
    """The `outputs` that torch gives for the `inputs`."""

    inputs: Mapping[str, Any]
    outputs: Sequence[Any]


@dataclass(frozen=True)
class Bounds:
    """The range that torch exported a size for. Without `high`, it has no greatest value."""

    low: int
    high: int | None


@dataclass(frozen=True)
class ModelFile:
    """An ONNX file that has been read, and its inputs.

    A model that was converted has its source's `examples` of inputs, and `verify`, which raises
    unless it matches that source on the inputs given, and returns the source's answers. Its
    `bounds` are by the size's name.
    """

    path: Path
    inputs: tuple[Input, ...]
    has_external_weights: bool
    examples: Mapping[str, Any] = field(default_factory=dict)
    verify: Callable[[Mapping[str, Any]], Answers] | None = None
    bounds: Mapping[str, Bounds] = field(default_factory=dict)

    def uploads(self) -> tuple[Upload, list[Upload]]:
        """The model, and the shards of its weights. A model in one file goes as it is."""
        if not self.has_external_weights:
            return Upload.of_file(self.path), []
        from trimfleet.client.onnx_files import weights

        return weights.packed(self.path)


def _start(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise BadInputError(f"{path} is not a file. Give the model's file itself.")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if not start:
        raise BadInputError(f"{path} is empty. Export or download the model again.")
    return start.removeprefix(b"\xef\xbb\xbf")


def _refuse_lookalikes(path: Path, start: bytes, wanted: str) -> None:
    for sign, what in _LOOKALIKES.items():
        if start.startswith(sign):
            raise BadInputError(f"{path} is not {wanted}: it is {what}.")


def require_program(path: Path) -> None:
    """Refuses what is plainly no .pt2 file, before torch spends seconds on loading."""
    if not (start := _start(path)).startswith(_ZIP):
        _refuse_lookalikes(path, start, "an exported program")
    if not zipfile.is_zipfile(path):
        raise BadInputError(
            f"{path} is not an exported program, or it was cut off. Use torch.export.save."
        )


def _read(path: Path) -> bytes:
    _refuse_lookalikes(path, _start(path), "an ONNX model")
    if path.stat().st_size > _MAX_BYTES:
        raise BadInputError(
            f"{path} is over 2 GiB, which no single ONNX file can be. Make its weights external."
        )
    return path.read_bytes()


def _dtype(element_type: int) -> str | None:
    """The name of a tensor's type, from its number in ONNX. None if no type has that number."""
    for name, number in ELEMENT_TYPES.items():
        if number == element_type:
            return name
    import onnx  # Slow, and most models need none of it.

    if element_type == onnx.TensorProto.STRING:
        return STRING
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    return str(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def _input(value: Any, path: Path) -> Input:
    tensor = value.type.tensor_type
    if (dtype := _dtype(tensor.elem_type)) is None:
        raise BadInputError(
            f"{path}: input {value.name!r} is not a tensor, which is unsupported. Export the model "
            "with tensors in the place of sequences, maps and optionals."
        )
    return Input(value.name, declared_sizes(tensor), dtype)


def read(path: Path) -> ModelFile:
    """External weights are looked for beside the model, and not read."""
    model = parsed(_read(path))
    if not (model.graph.output and model.opset_import):
        raise BadInputError(
            f"{path} is not an ONNX model, or it was cut off. Export or download it again."
        )
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = (_input(value, path) for value in model.graph.input if value.name not in constants)
    spans = []
    if has_external_tensors(model):
        from trimfleet.client.onnx_files import weights

        spans = weights.spans_of(path)
        weights.warn_of_links(spans, path)
    return ModelFile(path, tuple(inputs), bool(spans))
