"""What `trimfleet serve` adds to a small request, and its memory over many.

A round trip counts whole, less only the model's time alone. The clients are bare sockets, except
for the one that shows what grpcio's Python client adds.
"""

import contextlib
import json
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import psutil

from benchmarks.bare_grpc import BareCall
from benchmarks.daemons import layers
from benchmarks.harness import Figures
from benchmarks.paths import TRIMFLEET
from trimfleet.runtime import load
from trimfleet.runtime.tensors import Array
from trimfleet.server import Engine
from trimfleet.server.protocol.over_grpc import SERVICE_NAME
from trimfleet.server.protocol.rest_bodies import JSON_LENGTH
from trimfleet.server.protocol.wire import inference_pb2 as wire
from trimfleet.server.protocol.wire.inference_pb2_grpc import GRPCInferenceServiceStub

Ask = Callable[[], bytes]
"""Sends one request. What it returns ends in the output's bytes."""

_HOST = "127.0.0.1"
_ROUNDS, _A_ROUND, _SPARSE, _GAP_S = 5, 1000, 60, 0.005
_REQUESTS, _SETTLED = 200_000, 20_000


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def _serving(folder: Path, grpc_port: int, http_port: int) -> Iterator[psutil.Process]:
    command = [TRIMFLEET, "serve", str(folder), f"--listen={_HOST}:{grpc_port}"]
    command.append(f"--http={_HOST}:{http_port}")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not any("event=serving" in line for line in server.stderr or ()):
                raise RuntimeError("the server did not start")
            yield psutil.Process(server.pid)
        finally:
            server.terminate()


def _message(model: str, name: str, x: Array) -> wire.ModelInferRequest:
    request = wire.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()])
    request.inputs.add(name=name, datatype="FP32", shape=x.shape)
    return request


def _over_grpc(channel: grpc.Channel, model: str, name: str, x: Array) -> Ask:
    infer, request = GRPCInferenceServiceStub(channel).ModelInfer, _message(model, name, x)
    return lambda: bytes(infer(request).raw_output_contents[0])


def _over_bare_grpc(connection: socket.socket, model: str, name: str, x: Array) -> Ask:
    call = BareCall(connection, f"/{SERVICE_NAME}/ModelInfer")
    request = _message(model, name, x).SerializeToString()
    return lambda: call(request)


def _over_rest(connection: socket.socket, model: str, name: str, x: Array) -> Ask:
    tensor = {"name": name, "datatype": "FP32", "shape": x.shape}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
    head += f"{JSON_LENGTH}: {len(text)}\r\nContent-Length: {len(text) + x.nbytes}\r\n\r\n"
    request, answers = (head + text).encode() + x.tobytes(), connection.makefile("rb")

    def ask() -> bytes:
        connection.sendall(request)
        lines = [line.lower() for line in iter(answers.readline, b"\r\n")]
        (length,) = (line for line in lines if line.startswith(b"content-length:"))
        return answers.read(int(length.partition(b":")[2]))

    return ask


def _milliseconds(ask: Ask, count: int, gap_s: float) -> Iterator[float]:
    for _ in range(count):
        if gap_s:
            time.sleep(gap_s)
        began = time.perf_counter()
        ask()
        yield 1e3 * (time.perf_counter() - began)


def _added(asks: dict[str, Ask]) -> Figures:
    """Back to back, and with a pause before each request in which every thread falls asleep."""
    busy: dict[str, list[float]] = {name: [] for name in asks}
    sparse: dict[str, list[float]] = {name: [] for name in asks}
    for _ in range(_ROUNDS):
        for name, ask in asks.items():
            busy[name] += _milliseconds(ask, _A_ROUND, 0)
            sparse[name] += _milliseconds(ask, _SPARSE, _GAP_S)
    alone, alone_sparse = statistics.median(busy["alone"]), statistics.median(sparse["alone"])
    return {
        name: {
            "median_ms": statistics.median(busy[name]),
            "added_ms": statistics.median(busy[name]) - alone,
            "added_p99_ms": float(np.percentile(busy[name], 99)) - alone,
            "added_after_a_pause_ms": statistics.median(sparse[name]) - alone_sparse,
        }
        for name in asks
    }


def _memory(server: psutil.Process, asks: list[Ask]) -> Figures:
    found = {}
    for number in range(1, _REQUESTS + 1):
        asks[number % len(asks)]()
        if number in (_SETTLED, _REQUESTS // 2, _REQUESTS):
            found[f"mib_after_{number}"] = server.memory_info().rss / 2**20
    return found


def measure() -> Figures:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, ports = scratch / "small", (_free_port(), _free_port())
        flags = ["--trials=0", f"--out={folder}", f"--state={scratch}/state"]
        source = str(layers(scratch / "small.onnx", 0))
        subprocess.run([TRIMFLEET, "tune", source, *flags], check=True, capture_output=True)
        model, engine = load(folder), stack.enter_context(Engine())
        (port,) = engine.add("small", folder).manifest.inputs
        x = np.random.default_rng(0).standard_normal(port.shape, np.float32)
        server = stack.enter_context(_serving(folder, *ports))
        channel = stack.enter_context(grpc.insecure_channel(f"{_HOST}:{ports[0]}"))
        bare, rest = (stack.enter_context(socket.create_connection((_HOST, n))) for n in ports)
        asks: dict[str, Ask] = {
            "alone": lambda: bytes(model.run({port.name: x})[0]),
            "engine": lambda: bytes(engine.submit("small", {port.name: x}).result()[0]),
            "gRPC": _over_bare_grpc(bare, "small", port.name, x),
            "gRPC, with grpcio's client": _over_grpc(channel, "small", port.name, x),
            "REST": _over_rest(rest, "small", port.name, x),
        }
        if not all(ask().endswith(asks["alone"]()) for ask in asks.values()):
            raise RuntimeError("an answer is wrong")
        return _added(asks) | {"memory": _memory(server, [asks["gRPC"], asks["REST"]])}
