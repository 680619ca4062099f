"""TVM's ONNX importer, less the converters that hide an elementwise operator from fusion."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from trimfleet.compiler.graph import weights

STANDARD_DOMAINS = ("", "ai.onnx")


def _clip(attrs: dict[str, Any], x: Any, low: Any = None, high: Any = None) -> Any:
    dtype = str(x.ty.dtype.dtype)
    for op, bound, name in ((relax.op.maximum, low, "min"), (relax.op.minimum, high, "max")):
        if name in attrs and math.isfinite(attrs[name]):  # Before opset 11.
            bound = relax.const(attrs[name], dtype)
        if bound is not None:
            x = op(x, bound)
    return x


def _chain(op: Any) -> Callable[..., Any]:
    return lambda attrs, *inputs: functools.reduce(op, inputs)


_CONVERTERS = {
    "Clip": _clip,
    "Max": _chain(relax.op.maximum),
    "Min": _chain(relax.op.minimum),
    "Sum": _chain(relax.op.add),
}


class _Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    weight_folders: Sequence[Path] = ()

    def _parse_array(self, tensor: onnx.TensorProto) -> Any:
        if onnx.external_data_helper.uses_external_data(tensor):
            return tvm.runtime.tensor(weights.mapped(tensor, *self.weight_folders))
        return super()._parse_array(tensor)

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        if op_name in _CONVERTERS and str(getattr(inputs[0].ty, "dtype", "")).endswith("float32"):
            return self.bb.normalize(_CONVERTERS[op_name](attrs, *inputs))
        return super()._convert_operator(op_name, inputs, attrs, opset)


def known_operators() -> set[str]:
    return {*onnx_frontend._get_convert_map(), "If"}


def to_relax(model: onnx.ModelProto, *weight_folders: Path) -> Any:
    opset = next((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), 1)
    with warnings.catch_warnings(action="ignore"):
        importer = _Importer({}, "float32")
        importer.weight_folders = weight_folders
        return importer.from_onnx(model.graph, opset)
