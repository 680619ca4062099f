"""Checks of the GPU's timing and of a delivered model. They run where `on_gpu`'s checks do."""

import collections
import contextlib
import ctypes
import threading
import time
from unittest import mock

import numpy as np
import pytest
import tvm

from support import models
from support.cases import assert_like_onnx_runtime
from support.kernels import link_model
from support.on_gpu import STAND_IN, here
from trimfleet.agent.workers import gpu_call, harness, kernel_run, sandbox, timing
from trimfleet.agent.workers.steps import Built, Run
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import build_kernel
from trimfleet.compiler.check.reference import MismatchError, reference
from trimfleet.compiler.spaces import space_of
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.manifest import GRAPH_ENTRY
from trimfleet.runtime import cudart, load, vm
from trimfleet.runtime.cuda import gpu_device

_COUNTED = ("launches", "graph_launches", "copies", "pageable_copies", "allocations", "waits")
_ROWS, _WEIGHTS = w.Arg.dense((4, 8)), w.Arg.dense((8, 8), constant=True)
_PRODUCT = w.Workload(w.Matmul(), (_ROWS, _WEIGHTS), (w.Step("core"),), _ROWS)


@contextlib.contextmanager
def _asks_the_driver_for(**wanted):
    """Only the stand-in counts. What is not named must not happen."""
    if not STAND_IN:
        yield
        return
    count = ctypes.CDLL("libcuda.so.1").fake_cuda_count
    before = {what: count(what.encode()) for what in _COUNTED}
    yield
    made = {what: count(what.encode()) - before[what] for what in _COUNTED}
    assert made == dict.fromkeys(_COUNTED, 0) | wanted


def _delivered(path, folder):
    linker, chosen = link_model(path, folder, here())
    linker.complete(chosen, folder / "out")
    return load(folder / "out")


def check_model(folder):
    path = models.tiny_cnn(folder / "m.onnx")
    model, device = _delivered(path, folder), gpu_device()
    assert_like_onnx_runtime(model, path, 1e-4)
    images = np.random.default_rng(0).standard_normal((12, 1, 3, 16, 16), np.float32)
    wanted = [model.run({"x": x})[0] for x in images]
    assert len({each.tobytes() for each in wanted}) == len(images)
    tensors, results = [tvm.runtime.tensor(x, device) for x in images], {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: model.run({"x": tensors[i]})[0]}))
        for i in range(len(images))
    ]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    for i, want in enumerate(wanted):
        assert results[i].__dlpack_device__() == (2, 0)
        np.testing.assert_array_equal(results[i].numpy(), want)
    lent = [tvm.runtime.from_dlpack(results.pop(i)) for i in range(len(images))]
    model.run({"x": tensors[0]})
    np.testing.assert_array_equal([each.numpy() for each in lent], wanted)
    del lent
    for x in (images[1], tensors[1]):
        with _asks_the_driver_for(graph_launches=1, copies=2, waits=1):
            model.run({"x": x})
    assert len(model.timed_calls({"x": images[0]})) >= len(model.manifest.kernels)
    np.testing.assert_array_equal(model.run({"x": images[2]})[0], wanted[2])
    with _asks_the_driver_for(graph_launches=1 + 1 + 3, copies=2, waits=2):
        assert vm.device_seconds(model, {"x": images[0]}, 3) > 0
    for wrong, said in ((images[0, 0], "has shape 3x16x16"), (images[0].astype(float), "float64")):
        with pytest.raises(BadInputError, match=said):
            model.run({"x": tvm.runtime.tensor(wrong, device)})
    with pytest.raises(UnsuitableHostError, match="no GPU 99"):
        load(folder / "out", gpu=99)
    _check_memory_is_its_own(model, tensors[3], wanted[3])


def _check_memory_is_its_own(model, tensor, wanted):
    """Runs the entry that 0.1.0's runtime calls. Its memory comes from TVM's shared pool."""
    machine, taken = vm.VirtualMachine(model._library, gpu_device()), []

    def note(_function, name, before, result, *_):
        if name == "vm.builtin.alloc_tensor" and not before:
            taken.append(result)
        return 0

    machine.set_instrument(note)
    (found,) = machine[GRAPH_ENTRY](tensor, model._arguments[-1])
    np.testing.assert_array_equal(found.numpy(), wanted)
    assert len(taken) > 1
    before = [each.numpy() for each in taken]
    model.run({"x": np.ones((1, 3, 16, 16), np.float32)})
    for each, was in zip(taken, before, strict=True):
        np.testing.assert_array_equal(each.numpy(), was)


def check_model_without_a_graph(folder):
    text = "g (float[6] x) => (int64[1,?] y) { y = NonZero(x) }"
    model = _delivered(models.save(folder / "m.onnx", text), folder)
    feeds = [np.float32(np.arange(6) < count) for count in (2, 5, 0, 3)]
    on_host = [model.run({"x": x})[0] for x in feeds]
    on_gpu = [model.run({"x": tvm.runtime.tensor(x, gpu_device())})[0] for x in feeds]
    for x, array, tensor in zip(feeds, on_host, on_gpu, strict=True):
        assert array.tolist() == tensor.numpy().tolist() == [np.flatnonzero(x).tolist()]
    assert not model.manifest.cuda_graph and vm.device_seconds(model, {"x": feeds[0]}, 2) > 0


@contextlib.contextmanager
def _as_a_runner(folder):
    """Yields a built kernel. This process must stay able to start compilers."""
    built = Built(space_of(_PRODUCT, here()).starts[0], str(folder / "kernel"))
    build_kernel(_PRODUCT, built.candidate, here(), folder / "kernel")
    with contextlib.chdir(folder), mock.patch.object(sandbox, "forbid_processes"):
        yield built


def check_timing(folder):
    expected, copies = reference(_PRODUCT), 5
    with _as_a_runner(folder) as built, mock.patch.object(gpu_call, "_LONGEST_GRAPH_S", 1e3):
        footprint = copies * _PRODUCT.weight_bytes
        tried = harness.harness_for(_PRODUCT, expected.inputs, here(), footprint)
        (call,), used = tried.calls([built]), collections.Counter()
        assert call.launches == 130
        kernel = call._kernel
        call._kernel = lambda *args: (used.update([args[1].data_ptr()]), kernel(*args))
        call.graph()
        assert sorted(used.values()) == [26, 26, 26, 26, 27]
        tried.poison()
        with _asks_the_driver_for(graph_launches=1 + 2, waits=1):
            assert timing.mean_seconds(call, 260) > 0
        assert expected.mismatch(tried.output()) == ""
        with mock.patch.object(cudart.Graph, "launch", autospec=True) as launch:
            launch.side_effect = lambda _: time.sleep(0.001)
            call.graph().seconds = lambda _: 0.004
            window = timing.sustain(call, 0.02)
        assert window.runs == 130 * launch.call_count and launch.call_count % 3 == 0
        with mock.patch.object(harness, "l2_bytes", return_value=_PRODUCT.weight_bytes):
            (call,) = harness.harness_for(_PRODUCT, expected.inputs, here(), 2**30).calls([built])
        assert len(call._rotation) == 2
        _check_a_kernel_with_workspace(built, expected)
        _check_repeats(built, folder)


def _check_a_kernel_with_workspace(built, expected):
    with mock.patch.object(harness, "takes_workspace", return_value=True):
        (call,) = harness.harness_for(_PRODUCT, expected.inputs, here()).calls([built])
    assert call.graph() is not call.graph()
    with _asks_the_driver_for(launches=1, graph_launches=2, waits=1):
        timing.mean_seconds(call, 1)


def _check_repeats(built, folder):
    """A kernel that goes wrong with its state writes nothing from some run on."""
    step = Run(here().cpu, 1, _PRODUCT.encode(), built, built, 0, str(folder / "r"), gpu=here().gpu)
    assert kernel_run.run(step, here()).measurements[0].ratio > 0
    launch = gpu_call.GpuCall._launch
    for good_runs, said in ((1, "its second run"), (20, "a run after its timing")):
        left = iter(range(good_runs, -(10**6), -1))

        def tiring(call, times=1, left=left):
            launch(call, sum(next(left) > 0 for _ in range(times)))

        with (
            mock.patch.object(gpu_call.GpuCall, "_launch", tiring),
            pytest.raises(MismatchError, match=f"{said} differs from its first in 32 of 32"),
        ):
            kernel_run.run(step, here())


def start_failure(folder, code):
    """The message for a CUDA that fails to start with this error."""
    (folder / "broken").write_text(str(code))
    with pytest.raises(UnsuitableHostError) as caught:
        gpu_device()
    return str(caught.value)
