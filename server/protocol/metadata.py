"""What the server says of itself and its models. The keys are those of both JSON and gRPC."""

import contextlib
import importlib.metadata
from typing import Any

import numpy as np

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Port
from trimfleet.core.ranges import free
from trimfleet.server.engine.profiling import input_shapes_at
from trimfleet.server.engine.runs import CallByCall
from trimfleet.server.engine.served import LoadedModel
from trimfleet.server.protocol.signature import Signature
from trimfleet.server.protocol.tensors import DATATYPES

MODEL_VERSION = "1"
SERVER = {
    "name": "trimfleet",
    "version": importlib.metadata.version("trimfleet"),
    "extensions": ["binary_tensor_data", "model_configuration"],
}
_VARIES = -1
Shaped = list[tuple[Port, list[int]]]


def _inputs(served: LoadedModel) -> Shaped:
    bounds = Signature(served.manifest).bounds
    return [
        (port, [low if low == high else _VARIES for low, high in bounds[port.name]])
        for port in served.manifest.inputs
    ]


def _output_shapes_at(served: LoadedModel, sizes: dict[str, int]) -> list[tuple[int, ...]]:
    """A native model works them out without running, so no page of these arrays is touched."""
    manifest = served.manifest
    shapes = input_shapes_at(manifest, sizes)
    feed = {port.name: np.empty(shapes[port.name], port.dtype) for port in manifest.inputs}
    return [array.shape for array in served.runnable.prepare(feed).outputs]


def _outputs(served: LoadedModel) -> Shaped:
    """The manifest has only the sample's sizes. Those that change with a range vary."""
    manifest = served.manifest
    unknown = [(port, [_VARIES] * len(port.shape)) for port in manifest.outputs]
    if manifest.partitioned or (manifest.ranges and not isinstance(served.runnable, CallByCall)):
        return unknown
    sample = [port.shape for port in manifest.outputs]
    seen = [sample]
    for each in free(manifest.ranges):
        found = []
        for size in (each.low, each.high):
            with contextlib.suppress(BadInputError):
                found.append(_output_shapes_at(served, {each.name: size}))
        if len(found) < 2 and all(shapes == sample for shapes in found):
            return unknown
        seen += found
    return [
        (port, [axis[0] if len(set(axis)) == 1 else _VARIES for axis in zip(*shapes, strict=True)])
        for port, *shapes in zip(manifest.outputs, *seen, strict=True)
    ]


def model_metadata(served: LoadedModel) -> dict[str, Any]:
    def described(ports: Shaped) -> list[dict[str, Any]]:
        return [
            {"name": port.name, "datatype": DATATYPES[port.dtype], "shape": shape}
            for port, shape in ports
            if port.dtype in DATATYPES
        ]

    return {
        "name": served.name,
        "versions": [MODEL_VERSION],
        "platform": "trimfleet",
        "inputs": described(_inputs(served)),
        "outputs": described(_outputs(served)),
    }


def model_config(served: LoadedModel) -> dict[str, Any]:
    """The same in Triton's words. With a `max_batch_size` of 0, `dims` has every axis."""

    def described(tensors: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {
                "name": tensor["name"],
                "data_type": f"TYPE_{tensor['datatype'].replace('BYTES', 'STRING')}",
                "dims": tensor["shape"],
            }
            for tensor in tensors
        ]

    metadata = model_metadata(served)
    return {
        "name": served.name,
        "platform": metadata["platform"],
        "backend": metadata["platform"],
        "max_batch_size": 0,
        "input": described(metadata["inputs"]),
        "output": described(metadata["outputs"]),
    }
