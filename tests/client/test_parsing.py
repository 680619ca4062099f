"""Reading an ONNX file without the `onnx` package."""

import subprocess
import sys

import onnx
import pytest

from support.models import model, one_matmul
from trimfleet.client.onnx_files import parsing

_READ = """
import pathlib, sys
from trimfleet.client.onnx_files import model_file

print(model_file.read(pathlib.Path(sys.argv[1])).inputs[0].dtype, "onnx" in sys.modules)
"""
_BRANCHES = """g (bool c) => (float[1] y) {
    y = If<
        then_branch = a () => (float[1] t) { t = Constant<value = float[1] {1}>() },
        else_branch = b () => (float[1] e) { e = Constant<value = float[1] {2}>() }
    >(c)
}"""


def test_a_model_in_one_file_is_read_without_importing_onnx(tmp_path):
    one_matmul(path := tmp_path / "model.onnx")
    assert subprocess.check_output([sys.executable, "-c", _READ, path]) == b"float32 False\n"


@pytest.mark.parametrize("external", [False, True])
def test_an_external_tensor_is_found_inside_a_branch(external):
    branching = model(_BRANCHES)
    if external:
        constant = branching.graph.node[0].attribute[1].g.node[0]
        constant.attribute[0].t.data_location = onnx.TensorProto.EXTERNAL
    assert parsing.has_external_tensors(parsing.parsed(branching.SerializeToString())) is external
