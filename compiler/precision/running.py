"""Runs many drafts of one model in ONNX Runtime, node by node as they are written."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx
import onnxruntime

from trimfleet.compiler.graph import source, weights
from trimfleet.compiler.graph.draft import Draft
from trimfleet.compiler.precision.accuracy import Feed
from trimfleet.core.errors import BadInputError, brief
from trimfleet.runtime.tensors import Array

_LARGE = 1024


@contextlib.contextmanager
def blaming_the_sample() -> Iterator[None]:
    """Around a run in ONNX Runtime, whose failure on a user's sample is the user's to mend."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Its errors share no base.
        raise BadInputError(
            f"ONNX Runtime cannot run the model on one of the samples: {brief(error)}"
        ) from None


class DraftRunner:
    """Runs drafts of one model in ONNX Runtime.

    Large weights enter a session as inputs, so it opens quickly and holds no copy of them.
    """

    def __init__(self, model: onnx.ModelProto, blobs: Path) -> None:
        self._weights = {
            tensor.name: weights.array_of(tensor, blobs)
            for tensor in model.graph.initializer
            if tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) >= _LARGE
        }
        self._options = source.session_options(1, blobs)
        self._options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def open(self, draft: Draft, values: Sequence[str] = ()) -> Callable[[Feed], list[Array]]:
        """A function from a sample to the named values, or else to the model's outputs."""
        fed = self._weights | {n: x for n, x in draft.constants.items() if x.size >= _LARGE}
        model = draft.model(without=fed)
        for name, array in fed.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
        if values:
            del model.graph.output[:]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values)
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), self._options, ["CPUExecutionProvider"]
        )

        def run(feed: Feed) -> list[Array]:
            with blaming_the_sample():
                return list(session.run(None, feed | fed))

        return run
