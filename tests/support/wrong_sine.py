"""Has the importer take a sine for a cosine."""

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

onnx_frontend.Sin.get_converter = lambda _: lambda bb, inputs, *_: relax.op.cos(inputs[0])
