"""Overload, cancelling and slow clients. The servers run in this process, to hold the engine."""

import asyncio
import contextlib
import json
import threading

import grpc
import msgspec
import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from support.native import X
from support.processes import eventually
from support.served import Server, as_binary, as_message, free_addresses
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import STRING, Port
from trimfleet.daemons import web
from trimfleet.server import Engine
from trimfleet.server.daemon.metrics import EngineMetrics
from trimfleet.server.engine.runs import OneBlock
from trimfleet.server.protocol import json_tensors, over_grpc, over_rest, tensors
from trimfleet.server.protocol.limits import Limits, TooSlowError
from trimfleet.server.protocol.service import Service
from trimfleet.server.protocol.tally import Tally
from trimfleet.server.protocol.wire import inference_pb2 as wire
from trimfleet.transport import channels
from trimfleet.transport.credentials import Guard

FEED = {"x": X}


class Gated:
    """A model whose runs wait until it is `open`."""

    def __init__(self, model):
        self.model, self.manifest, self.open = model, model.manifest, threading.Event()

    def run(self, feed):
        assert self.open.wait(60)
        return self.model.run(feed)


def against_a_server(folder, client, limits=None):
    """Calls `client` in a thread, with the server and the event that lets its model run."""

    async def main(engine, gate):
        server, registry, guard = Server(*free_addresses()), CollectorRegistry(), Guard(None, [])
        service = Service(engine, limits or Limits(2**20, 2**30), Tally(["m"], registry))
        registry.register(EngineMetrics(engine, service.limits))
        over_grpc.add_service(port := channels.server(server.grpc, None), service, guard)
        await port.start()
        chore = asyncio.create_task(service.limits.cut_off_slow_transfers())
        try:
            with web.listening(server.http, "http") as listener:
                async with over_rest.serving(listener, service, None, guard, registry):
                    await asyncio.to_thread(client, server, gate)
        finally:
            gate.set()
            chore.cancel()
            await port.stop(None)

    async def with_engine():
        with Engine(1, loop=asyncio.get_running_loop()) as engine:
            served = await asyncio.to_thread(engine.add, "m", folder, 600)
            gated = Gated(served.runnable.model)
            served.runnable = OneBlock(gated, 1, 1, engine._run_whole)
            await main(engine, gated.open)

    asyncio.run(with_engine())


def wait_for_pending(server, count):
    eventually(lambda: server.metric("pending_requests", model="m") == count)


@pytest.mark.parametrize("full", ["queue", "memory"])
def test_overload_is_refused_at_once(fixed, monkeypatch, full):
    def client(server, gate):
        with server.stub() as stub:
            taken = [stub.ModelInfer.future(as_message("m", FEED)) for _ in range(3)]
            wait_for_pending(server, 3)
            refused = stub.ModelInfer.future(as_message("m", FEED))
            assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            reply = server.infer("m", *as_binary(FEED))
            assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
            assert server.metric("requests_total", model="m", outcome="overloaded") == 2
            gate.set()
            assert all(each.result(60).outputs for each in taken)
            assert server.answer("m", FEED).any()

    if full == "queue":
        monkeypatch.setattr("trimfleet.server.engine.served.MOST_PENDING", 3)
    limits = Limits(2 * X.nbytes, 7 * X.nbytes // 2) if full == "memory" else None
    against_a_server(fixed, client, limits)


def test_a_client_that_gives_up_leaves_the_queue(fixed):
    def client(server, gate):
        with server.stub() as stub:
            running = stub.ModelInfer.future(as_message("m", FEED))
            wait_for_pending(server, 1)
            waiting = stub.ModelInfer.future(as_message("m", FEED))
            with server.connection() as connection:
                connection.request("POST", "/v2/models/m/infer", *as_binary(FEED))
                wait_for_pending(server, 3)
            waiting.cancel()
            wait_for_pending(server, 1)
            assert server.metric("requests_total", model="m", outcome="cancelled") == 2
            gate.set()
            assert running.result(60).outputs

    against_a_server(fixed, client)


def test_a_request_that_never_arrives_is_cut_off(fixed, monkeypatch):
    def client(server, gate):
        def nothing():
            gate.wait(60)
            yield b""

        with channels.channel(server.grpc) as channel, server.half_sent("m", FEED) as finish:
            call = channel.stream_unary(f"/{over_grpc.SERVICE_NAME}/ModelInfer").future(nothing())
            monkeypatch.setattr("trimfleet.server.protocol.limits._SLOW_S", 0.05)
            assert "too long" in call.details()
            eventually(lambda: server.metric("in_flight_bytes") == 0)
            assert finish().status == 408

    monkeypatch.setattr("trimfleet.server.protocol.limits._LOOK_EVERY_S", 0.02)
    against_a_server(fixed, client)


def test_a_crowd_of_slow_transfers_loses_its_oldest(monkeypatch):
    async def main():
        limits, done = Limits(100, 400), asyncio.Event()

        async def transfer():
            async with limits.transfer():
                await done.wait()

        transfers = [asyncio.create_task(transfer()) for _ in range(4)]
        chore = asyncio.create_task(limits.cut_off_slow_transfers())
        await asyncio.wait(transfers[:2], timeout=60)
        done.set(), chore.cancel()
        return await asyncio.gather(*transfers, return_exceptions=True)

    monkeypatch.setattr("trimfleet.server.protocol.limits._LOOK_EVERY_S", 0.01)
    monkeypatch.setattr("trimfleet.server.protocol.limits._SLOW_IN_A_CROWD_S", 0)
    assert list(map(type, asyncio.run(main()))) == [TooSlowError] * 2 + [type(None)] * 2


def test_a_large_json_tensor_lets_others_run():
    async def turns_during(work):
        task, turns = asyncio.create_task(work), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        return task.result(), turns

    array, port = np.arange(10**5).reshape(100, 1000), Port("x", (100, 1000), "int64")
    text = msgspec.Raw(json.dumps(array.tolist()))
    got, turns = asyncio.run(turns_during(json_tensors.from_json(port, port.shape, text)))
    assert np.array_equal(got, array) and turns > 20
    text, turns = asyncio.run(turns_during(json_tensors.to_json(port, array)))
    assert json.loads(bytes(text)) == array.ravel().tolist() and turns > 20


def test_only_an_unaligned_tensor_is_copied():
    body, port = memoryview(bytes(64)), Port("x", (4,), "float32")
    for start in range(5):
        array = tensors.from_bytes(port, port.shape, body[start : start + 16])
        assert array.flags.aligned and np.shares_memory(array, body) == (start % 4 == 0)


@pytest.mark.parametrize(
    ("dtype", "field", "values", "said"),
    [
        ("int8", "int", [-128, 127], None),
        ("uint64", "uint64", [0, 2**64 - 1], None),
        ("bool", "bool", [True, False], None),
        (STRING, "bytes", [b"a", b""], None),
        ("uint8", "uint", [0, 256], "beyond the range"),
        ("float16", "fp32", [0, 1], "raw_input_contents"),
    ],
)
def test_typed_contents_of_other_types(dtype, field, values, said):
    contents = wire.InferTensorContents(**{f"{field}_contents": values})
    with pytest.raises(BadInputError, match=said) if said else contextlib.nullcontext():
        got = over_grpc._from_contents(Port("x", (2,), dtype), (2,), contents)
        assert got.tolist() == (["a", ""] if dtype == STRING else values)
        assert dtype in (got.dtype.name, STRING)
