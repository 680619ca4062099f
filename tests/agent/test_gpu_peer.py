"""ONNX Runtime's CUDA provider, as the peer of a GPU's model."""

import importlib.metadata

import numpy as np
import onnx
import onnxruntime
import pytest

from support import gpu_peers, gpus, models
from trimfleet.agent.workers import cuda_provider, gpu_peer
from trimfleet.core.precision import Precision

without_it = pytest.mark.skipif(
    cuda_provider.PROVIDER in onnxruntime.get_available_providers(),
    reason="onnxruntime-gpu is installed",
)


@pytest.fixture(scope="module")
def there(tmp_path_factory):
    with gpus.process_with(gpus.stand_in_host(tmp_path_factory.mktemp("driver"))) as call:
        yield call


@pytest.mark.parametrize(
    ("precision", "tf32", "said"),
    [
        (Precision.FLOAT32, "0", "without TF32"),
        (Precision.TF32, "1", "with TF32"),
        (Precision.FLOAT16, "1", "in float16, with"),
        (Precision.BFLOAT16, "1", "in float16, since"),
    ],
)
def test_it_gets_a_graph_and_the_jobs_precision(there, tmp_path, precision, tf32, said):
    note, settings, error = there(gpu_peers.compared, tmp_path, precision)
    assert said in note and "with a CUDA graph and pinned copies" in note
    assert settings == {"use_tf32": tf32, "enable_cuda_graph": "1"}
    assert 1e-5 < error < 1e-2 if "float16" in said else error < 1e-6


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"fault": "refuses graphs"}, "refused a CUDA graph (some nodes are on the CPU"),
        ({"fault": "fails in capture"}, "refused a CUDA graph (an operator waits"),
        ({"fixed": False}, "no CUDA graph, since"),
    ],
)
def test_without_a_graph_it_still_runs_and_the_note_says_why(there, tmp_path, case, said):
    note, settings, error = there(gpu_peers.compared, tmp_path, **case)
    assert said in note and settings == {"use_tf32": "0"} and error < 1e-6


def test_the_cpu_provider_is_never_timed_in_its_place(there, tmp_path):
    note, _, error = there(gpu_peers.compared, tmp_path, fault="falls back")
    assert error is None and "not timed" in note and "did not start" in note


def test_external_weights_are_converted_too(tmp_path):
    model = onnx.load(models.one_matmul(tmp_path / "m.onnx"))
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0])
    onnx.save(model, tmp_path / "e", save_as_external_data=True, location="w", size_threshold=0)
    (converted,) = onnx.load(gpu_peer.in_float16(tmp_path / "e", tmp_path / "h")).graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(converted), weights.astype("float16"))


@without_it
def test_a_missing_provider_is_explained(monkeypatch):
    assert cuda_provider.problem() == "onnxruntime-gpu is not installed"
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name])
    peer = gpu_peer.gpu_peer(None, Precision.FLOAT32, None, {}, None)
    assert peer.run is None and "overwritten" in peer.note and "pip uninstall" in peer.note


@without_it
def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda_provider.PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "cuda_version", "99.0")
    assert "for CUDA 99" in cuda_provider.load() and "libcublas.so.99" in cuda_provider.load()
