"""The contender that runs a suite in the host's torch, eagerly or through `torch.compile`.

It gets what ours gets: a CUDA graph, the clock of device events, and the same copies of a layer's
weights. Its input is already in its precision and layout, whereas ours converts a float32 one.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks.gpu_check.host.contender import Request, Work, host_seconds, serve
from benchmarks.gpu_check.host.results import COMPILED
from benchmarks.gpu_check.host.stage import Stage
from benchmarks.gpu_check.networks import EPSILON, Floats, Network, Node
from benchmarks.gpu_check.plan import Core, Plan, Suite
from trimfleet.core.precision import Precision

_DTYPES = {Precision.FLOAT16: torch.float16, Precision.BFLOAT16: torch.bfloat16}
_CORES: dict[str, Callable[..., Any]] = {
    "conv": functional.conv2d,
    "linear": functional.linear,
    "matmul": torch.matmul,
    "attention": functional.scaled_dot_product_attention,
    "max_pool": functional.max_pool2d,
    "mean": torch.mean,
    "softmax": torch.softmax,
    "norm": functional.layer_norm,
}
_WARM_UP_CALLS = 3
Place = Callable[..., Any]
"""Puts a tensor on the device, in the suite's precision."""


def _placed(device: str, dtype: Any, tensor: Any, *, is_image: bool) -> Any:
    layout = torch.channels_last if is_image else torch.contiguous_format
    return tensor.to(device, dtype).clone(memory_format=layout)


def _attention(x: Any, heads: int) -> Any:
    batch, tokens, _ = x.shape
    queries, keys, values = x.view(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    found = functional.scaled_dot_product_attention(queries, keys, values)
    return found.transpose(1, 2).reshape(batch, tokens, -1)


def _operator(node: Node, parameters: list[Any]) -> Callable[..., Any]:
    stride, groups, shape = node.stride, node.groups, node.weights
    operators: dict[str, Callable[..., Any]] = {
        "conv": lambda x: functional.conv2d(x, *parameters, stride, shape[-1] // 2, 1, groups),
        "linear": lambda x: functional.linear(x, *parameters),
        "norm": lambda x: functional.layer_norm(x, shape, parameters[0], parameters[1], EPSILON),
        "attention": lambda x: _attention(x, groups),
        "max_pool": lambda x: functional.max_pool2d(x, 3, 2, 1),
        "mean": lambda x: x.mean((2, 3)),
        "softmax": lambda x: torch.softmax(x, -1),
        "add": torch.add,
        "relu": torch.relu,
        "gelu": functional.gelu,
    }
    return operators[node.op]


def _forward(network: Network, place: Place) -> Callable[[Any], Any]:
    last_reader = {value: n for n, node in enumerate(network.nodes) for value in node.inputs}
    steps = []
    for number, node in enumerate(network.nodes):
        arrays = list(network.parameters(number + 1))
        if node.op == "linear":
            arrays[0] = arrays[0].T
        parameters = [place(torch.from_numpy(x), is_image=x.ndim == 4) for x in arrays]
        spent = tuple(value for value in node.inputs if last_reader[value] == number)
        steps.append((_operator(node, parameters), node.inputs, spent))

    def forward(x: Any) -> Any:
        values = [x]
        for operator, inputs, spent in steps:
            values.append(operator(*[values[value] for value in inputs]))
            for value in spent:  # Its memory is then used again, while it is still in the cache.
                values[value] = None
        return values[-1]

    return forward


class _Replayed:
    """A call that makes `launches` runs. On a GPU it is captured as a graph."""

    def __init__(self, call: Callable[[], Any], device: str, request: Request) -> None:
        self.copies, self.launches = request.copies, request.launches
        self._call, self._graph = call, None  # The call keeps its tensors alive for the graph.
        if device == "cpu":
            self._output = call()
            return
        # cuDNN chooses its algorithms now, on the stream that is about to be captured.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                call()
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._output = call()

    def seconds(self, runs: int) -> float:
        replays = max(1, round(runs / self.launches))
        if self._graph is None:
            return host_seconds(self._call, replays) / self.launches
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # Untimed, as in ours. The others are queued while it runs.
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / (replays * self.launches)

    def output(self) -> Floats:
        found: Floats = self._output.float().cpu().numpy()
        return found


def _layer(core: Core, place: Place, request: Request) -> Callable[[], Any]:
    is_image = core.op in ("conv", "max_pool", "mean")
    tensors = [place(torch.randn(shape), is_image=is_image) for shape in core.shapes]
    rotation = [list(tensors) for _ in range(request.copies)]
    if core.constant is not None:
        weights = tensors[core.constant] / math.sqrt(tensors[core.constant][0].numel())
        for arguments in rotation:
            arguments[core.constant] = weights.clone()
    function = functools.partial(_CORES[core.op], **core.options)

    def call() -> None:
        for number in range(request.launches):
            function(*rotation[number % len(rotation)])

    return call


def _prepare(suite: Suite, device: str, compiled: bool, request: Request) -> Work:
    place = functools.partial(_placed, device, _DTYPES.get(suite.precision, torch.float32))
    if request.layer is not None:
        core = suite.layers[request.layer].core
        assert core is not None
        return _Replayed(_layer(core, place, request), device, request)
    forward, x = _forward(suite.network, place), torch.from_numpy(suite.network.input())
    if compiled:
        forward = torch.compile(forward, fullgraph=True, dynamic=False)
    return _Replayed(functools.partial(forward, place(x, is_image=x.ndim == 4)), device, request)


def main() -> None:
    stage, plan = Stage.given(), Plan.read()
    suite, device = plan.suites[stage.suite], "cuda" if plan.device.gpu else "cpu"
    print(f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}", file=sys.stderr)
    if device == "cpu":
        torch.set_num_threads(plan.device.threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = suite.precision is Precision.TF32
    torch.backends.cuda.matmul.allow_tf32 = suite.precision is Precision.TF32
    serve(functools.partial(_prepare, suite, device, stage.option == COMPILED))


if __name__ == "__main__":
    main()
