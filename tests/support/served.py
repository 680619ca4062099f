"""A real `trimfleet serve`, and plain clients of its two ports."""

import contextlib
import http.client
import json
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from support import programs
from support.processes import TRIMFLEET
from trimfleet.server.protocol.rest_bodies import JSON_LENGTH
from trimfleet.server.protocol.tensors import DATATYPES
from trimfleet.server.protocol.wire import inference_pb2 as wire
from trimfleet.server.protocol.wire.inference_pb2_grpc import GRPCInferenceServiceStub
from trimfleet.transport import channels


def described(name, array):
    datatype = DATATYPES.get(array.dtype.name, "BYTES")
    return {"name": name, "datatype": datatype, "shape": list(array.shape)}


def raw(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(len(s).to_bytes(4, "little") + s for s in map(str.encode, array.flat))


def as_message(model, feed, **fields):
    inputs = [described(*each) for each in feed.items()]
    contents = list(map(raw, feed.values()))
    return wire.ModelInferRequest(
        model_name=model, inputs=inputs, raw_input_contents=contents, **fields
    )


def as_json(feed, **fields):
    inputs = [described(name, array) | {"data": array.tolist()} for name, array in feed.items()]
    return {"inputs": inputs, **fields}


def as_binary(feed, **fields):
    """A body and its headers."""
    inputs = [
        described(name, array) | {"parameters": {"binary_data_size": len(raw(array))}}
        for name, array in feed.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}, **fields})
    return text.encode() + b"".join(map(raw, feed.values())), {JSON_LENGTH: len(text)}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    json: dict
    binary: bytes

    @staticmethod
    def of(connection):
        response = connection.getresponse()
        body = response.read()
        end = int(response.headers.get(JSON_LENGTH, len(body)))
        is_text = response.headers["Content-Type"].startswith("text/")
        parsed = body.decode() if is_text else json.loads(body[:end])
        return Reply(response.status, response.headers, parsed, body[end:])


@dataclass
class Server:
    grpc: str
    http: str
    process: Popen = None
    log: Path = None
    tls: object = None

    @contextlib.contextmanager
    def stub(self, credentials=None):
        with channels.channel(self.grpc, credentials) as channel:
            yield GRPCInferenceServiceStub(channel)

    def connection(self):
        if self.tls:
            made = http.client.HTTPSConnection(self.http, timeout=60, context=self.tls)
        else:
            made = http.client.HTTPConnection(self.http, timeout=60)
        return contextlib.closing(made)

    def ask(self, path, body=None, headers=None, method=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connection() as connection:
            connection.request(
                method or ("GET" if body is None else "POST"), path, body, headers or {}
            )
            return Reply.of(connection)

    def infer(self, model, body, headers=None):
        return self.ask(f"/v2/models/{model}/infer", body, headers)

    def answer(self, model, feed):
        """The bytes of a float32 model's outputs, as one flat array."""
        reply = self.infer(model, *as_binary(feed))
        assert reply.status == 200, reply.json
        return np.frombuffer(reply.binary, np.float32)

    @contextlib.contextmanager
    def half_sent(self, model, feed):
        """A request that lacks its last byte. Yields a function that finishes it."""
        body, headers = as_binary(feed)
        before = self.metric("in_flight_bytes")
        with self.connection() as connection:
            headers["Content-Length"] = len(body)
            connection.request("POST", f"/v2/models/{model}/infer", body[:-1], headers)
            programs.eventually(lambda: self.metric("in_flight_bytes") == before + len(body) - 1)

            def finish():
                connection.send(body[-1:])
                return Reply.of(connection)

            yield finish

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics").json)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        wanted = f"trimfleet_server_{name}", labels
        (value,) = (each.value for each in self.metrics() if (each.name, each.labels) == wanted)
        return value


def free_addresses():
    while len(found := {programs.free_address(), programs.free_address()}) < 2:
        pass
    return found


@contextlib.contextmanager
def started(folder, *args, **options):
    """Its log is in `folder`, and must have no traceback at the end."""
    server = Server(*free_addresses(), log=folder / "server.log")
    command = (TRIMFLEET, "serve", "--listen", server.grpc, "--http", server.http, *args)
    with programs.serving(server.log, *command, **options) as server.process:
        yield server
    assert "Traceback" not in server.log.read_text(), server.log.read_text()
