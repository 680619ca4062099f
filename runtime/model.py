"""A tuned model in memory."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import STRING, Manifest, Port
from trimfleet.core.ranges import Range
from trimfleet.core.text.units import format_shape


class Model(ABC):
    """A tuned model that is ready to run, as `load` makes it.

    Several threads may call `run` at once; they share the weights. `manifest` holds the folder's
    manifest.json, as attributes.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._names = {port.name for port in manifest.inputs}

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Arrays by ONNX input name, to a list of new arrays in ONNX output order.

        A CUDA model also takes DLPack tensors on its GPU, which never pass through the host. If
        it is given any, its outputs stay on the GPU, as DLPack tensors.
        """
        return self._run(self._in_order(inputs))

    def timed_calls(self, inputs: Mapping[str, Any]) -> list[tuple[str, float]]:
        """Runs the model once, and returns each kernel call's symbol and seconds, in order."""
        return self._timed(self._in_order(inputs))

    def _in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        ports = self.manifest.inputs
        if not isinstance(inputs, Mapping) or inputs.keys() != self._names:
            raise wrong_inputs(ports, inputs)
        return [inputs[port.name] for port in ports]

    @abstractmethod
    def _run(self, values: Sequence[Any]) -> list[Any]: ...

    @abstractmethod
    def _timed(self, values: Sequence[Any]) -> list[tuple[str, float]]: ...


def wrong_inputs(ports: Sequence[Port], inputs: object) -> BadInputError:
    """The error for `inputs` that are not a dict with exactly the ports' names."""
    names = [port.name for port in ports]
    if isinstance(inputs, Mapping):
        return BadInputError(f"the model takes the inputs {names}, but got {list(inputs)}")
    kind = type(inputs).__name__
    return BadInputError(f"the model takes a dict with the inputs {names}, but got {kind}")


def validated(port: Port, tensor: Any, ranges: Sequence[Range] = ()) -> Any:
    """Returns the tensor, if it has the port's shape and type.

    The sizes of axes that have `ranges` are left to `require_within`.
    """
    shape: list[int | str] = list(port.shape)
    for each in ranges:
        for axis in (axis for axis in each.axes if axis.input == port.name):
            shape[axis.index] = f"{each.low}..{each.high}"
    pairs = zip(shape, tensor.shape, strict=False)
    if len(tensor.shape) != len(shape) or any(isinstance(n, int) and n != m for n, m in pairs):
        raise BadInputError(
            f"input {port.name!r} has shape {format_shape(tuple(tensor.shape))}, but the model was "
            f"tuned for {format_shape(tuple(shape))}. Reshape it, or tune again with --shape."
        )
    if port.dtype == STRING:
        if tensor.dtype.kind not in "OU":
            raise BadInputError(f"input {port.name!r} is {tensor.dtype}, but the model takes str")
    elif tensor.dtype != port.dtype:
        raise BadInputError(
            f"input {port.name!r} is {tensor.dtype}, but the model takes {port.dtype}. "
            f"Convert it with .astype('{port.dtype}')."
        )
    return tensor
