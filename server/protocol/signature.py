"""What a model takes and gives, and the checks of a request that come before its data is read."""

import math
from collections.abc import Container, Sequence, Sized
from typing import Any

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import STRING, Manifest, Port
from trimfleet.core.text.user_text import listed
from trimfleet.server.protocol.tensors import DATATYPES

_UNSUPPORTED = {
    "shared_memory_region": "shared memory",
    "classification": "classification",
    "sequence_id": "sequence",
}
_MOST_QUOTED, _MOST_LISTED = 200, 16


def quoted(text: str) -> str:
    """A client's text for an error's message, escaped and cut short."""
    return repr(text[:_MOST_QUOTED]) + ("..." if len(text) > _MOST_QUOTED else "")


def refuse_extensions(*parts: Any) -> None:
    """Checks the `parameters` of a request and its tensors.

    Ignoring one of these would give an answer other than the one that was asked for.
    """
    for part in parts:
        for key in part.parameters or ():
            if key in _UNSUPPORTED:
                raise BadInputError(
                    f"this server lacks the {_UNSUPPORTED[key]} extension. Leave `{key}` out."
                )


def _require_tensor(port: Port, side: str, advice: str) -> None:
    if port.dtype not in DATATYPES:
        raise BadInputError(
            f"{side} {port.name!r} is a sequence or a map, which the Open Inference Protocol "
            f"cannot carry. {advice}"
        )


class Signature:
    """A model's inputs and outputs, as requests are checked against them.

    `bounds` has the lowest and the highest size of each axis of each input. `most_values` is how
    many the largest request has. It is infinite if some are strings, which may be of any length.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._inputs = {port.name: port for port in manifest.inputs}
        self._outputs = {port.name: (place, port) for place, port in enumerate(manifest.outputs)}
        self.bounds = {port.name: [(n, n) for n in port.shape] for port in manifest.inputs}
        for each in manifest.ranges:
            for axis in each.axes:
                self.bounds[axis.input][axis.index] = each.low, each.high
        counts = (math.prod(high for _, high in axes) for axes in self.bounds.values())
        has_strings = any(port.dtype == STRING for port in manifest.inputs)
        self.most_values = math.inf if has_strings else sum(counts)

    def require_few(self, inputs: Sized, outputs: Sized) -> None:
        """Before anything goes through a request's tensors, which could be millions."""
        if max(len(inputs) - len(self._inputs), len(outputs) - len(self._outputs)) > _MOST_LISTED:
            raise BadInputError(
                f"the request has {len(inputs)} inputs and {len(outputs)} outputs, but the model "
                f"has {len(self._inputs)} and {len(self._outputs)}"
            )

    def input(self, name: str, datatype: str, shape: tuple[int, ...], seen: Container[str]) -> Port:
        """The port that takes this tensor. `seen` has the names of the request's earlier ones."""
        if (port := self._inputs.get(name)) is None:
            names = listed(list(map(repr, self._inputs)), _MOST_LISTED)
            raise BadInputError(f"there is no input {quoted(name)}. The inputs are: {names}.")
        if name in seen:
            raise BadInputError(f"input {name!r} is given twice")
        _require_tensor(port, "input", "Run this model with trimfleet.runtime.load instead.")
        if datatype != DATATYPES[port.dtype]:
            raise BadInputError(
                f"input {name!r} is {quoted(datatype)}, but the model takes {DATATYPES[port.dtype]}"
            )
        if shape != port.shape:
            self._require_within(name, shape)
        return port

    def _require_within(self, name: str, shape: tuple[int, ...]) -> None:
        bounds = self.bounds[name]
        pairs = zip(shape, bounds, strict=False)
        if len(shape) != len(bounds) or not all(low <= n <= high for n, (low, high) in pairs):
            taken = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in bounds)
            raise BadInputError(
                f"input {name!r} has shape [{listed(shape, _MOST_LISTED)}], but the model was "
                f"tuned for [{taken}]"
            )

    def outputs(self, names: Sequence[str]) -> list[tuple[int, Port]]:
        """The place and the port of each that is named, or of all if none is."""
        chosen = {}
        for name in names or self._outputs:
            if name not in self._outputs:
                known = listed(list(map(repr, self._outputs)), _MOST_LISTED)
                raise BadInputError(f"there is no output {quoted(name)}. The outputs are: {known}.")
            if name in chosen:
                raise BadInputError(f"output {name!r} is asked for twice")
            chosen[name] = self._outputs[name]
            _require_tensor(chosen[name][1], "output", "List only the other outputs in `outputs`.")
        return list(chosen.values())
