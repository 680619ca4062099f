"""The Open Inference Protocol, against a real process."""

import gzip
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support import manual, partitioned
from support.native import X
from support.processes import eventually
from support.ranged_models import normal
from support.served import JSON_LENGTH, as_binary, as_json, as_message, described, raw, started
from trimfleet.runtime import load
from trimfleet.server.protocol.wire import inference_pb2 as wire
from trimfleet.transport import channels

Code = grpc.StatusCode
ODD = '<b>"é\x1b\n%2F{}'
EVERY_TYPE = {
    "float": np.array([[1.5, -3e38]], "f4"),
    "double": np.array([[1e300, 2]]),
    "float16": np.array([[0.5, 65504]], "f2"),
    "bool": np.array([[True, False]]),
    "string": np.array([['é,["', ""]], object),
    **{
        name: np.array([[np.iinfo(name).min, np.iinfo(name).max]], name)
        for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    },
}
TYPED = {f"in_{name}": array for name, array in EVERY_TYPE.items()}
OUTPUTS = [{"name": f"out_{name}"} for name in EVERY_TYPE]
SMALL = {"x": normal(1, 1, 64)}


def every_type(folder):
    """Gives each input back, and also has a sequence among its outputs."""
    inputs, outputs = (", ".join(f"{t}[1,2] {s}_{t}" for t in EVERY_TYPE) for s in ("in", "out"))
    nodes = " ".join(f"out_{t} = Identity(in_{t})" for t in EVERY_TYPE)
    text = f"""g ({inputs}) => ({outputs}, float[1,8] y, seq(float[1,2]) several) {{
        {nodes}  a = MatMul(in_float, w)  y = Tanh(a)  several = SequenceConstruct(in_float)
    }}"""
    partitioned.delivered(partitioned.model(text, w=(2, 8)), folder)
    return folder / "out"


@pytest.fixture(scope="module")
def server(tmp_path_factory, fixed, ranged):
    home = tmp_path_factory.mktemp("server")
    for name, folder in {"fixed": fixed, "ranged": ranged, ODD: fixed}.items():
        (home / name).symlink_to(folder)
    slos = ("--slo", "1h", "--slo", f"{ODD}=1us")
    with started(home, "fixed/", "./ranged", ODD, *slos, cwd=home) as made:
        yield made


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    home = tmp_path_factory.mktemp("typed")
    with started(home, ".", cwd=every_type(home)) as made:
        yield made


@pytest.fixture(scope="module")
def stub(server):
    with server.stub() as made:
        yield made


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as raised:
        call(request, timeout=60)
    return raised.value.code(), raised.value.details()


def test_health_and_metadata(server, stub):
    assert stub.ServerLive(wire.ServerLiveRequest()).live
    assert stub.ServerReady(wire.ServerReadyRequest()).ready
    assert stub.ModelReady(wire.ModelReadyRequest(name="fixed", version="1")).ready
    assert not stub.ModelReady(wire.ModelReadyRequest(name="fixed", version="2")).ready
    with channels.channel(server.grpc) as channel:
        checked = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert checked.status == checked.SERVING
    for path in ("health/live", "health/ready", "models/fixed/versions/1/ready"):
        assert server.ask(f"/v2/{path}").status == 200
    about = server.ask("/v2").json
    assert "binary_tensor_data" in about["extensions"]
    assert MessageToDict(stub.ServerMetadata(wire.ServerMetadataRequest())) == about
    assert server.ask("/v2/models/fixed").json["outputs"][0]["shape"] == [1, 32, 12, 12]
    varying = {"name": "y", "datatype": "FP32", "shape": [-1, -1, 64]}
    metadata = server.ask("/v2/models/ranged").json
    assert (metadata["inputs"], metadata["outputs"]) == ([varying | {"name": "x"}], [varying])
    got = stub.ModelMetadata(wire.ModelMetadataRequest(name="ranged"))
    assert got == wire.ModelMetadataResponse(**metadata)
    config = server.ask("/v2/models/ranged/config").json
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, -1, 64]}]
    got = stub.ModelConfig(wire.ModelConfigRequest(name="ranged"))
    assert got.config == wire.ModelConfig(**config)


def test_every_encoding_gives_the_runtime_s_answer(server, stub, fixed):
    (want,) = load(fixed).run(feed := {"x": X})
    answer = stub.ModelInfer(as_message("fixed", feed, id=ODD, model_version="1"))
    assert (answer.id, answer.model_name, answer.model_version) == (ODD, "fixed", "1")
    assert list(answer.raw_output_contents) == [want.tobytes()]
    assert tuple(answer.outputs[0].shape) == want.shape
    nested, flat = as_json(feed, id=ODD), as_json(feed, id=ODD)
    flat["inputs"][0]["data"] = X.ravel().tolist()
    for body in (nested, flat, json.dumps(nested, indent=4)):
        reply = server.infer("fixed/versions/1", body).json
        assert reply["outputs"] == [described("y", want) | {"data": want.ravel().tolist()}]
        assert reply["id"] == ODD
    for padding in range(4):  # The tensor begins at each alignment.
        assert server.infer("fixed", *as_binary(feed, id="a" * padding)).binary == want.tobytes()
    body, headers = as_binary(feed)
    for encoding, packed in {"gzip": gzip.compress(body), "deflate": zlib.compress(body)}.items():
        reply = server.infer("fixed", packed, headers | {"Content-Encoding": encoding})
        assert reply.binary == want.tobytes()
    assert server.infer("fixed", iter([body[:9], body[9:]]), headers).binary == want.tobytes()


def test_clients_at_once_get_their_own_answers(server, stub, ranged):
    model = load(ranged)

    def ask(number):
        feed = {"x": normal(1 + number % 3, 4, 64) * np.float32(number / 50)}
        if number % 2:
            got = server.answer("ranged", feed)
        else:
            (answer,) = stub.ModelInfer(as_message("ranged", feed)).raw_output_contents
            got = np.frombuffer(answer, np.float32)
        np.testing.assert_allclose(got, model.run(feed)[0].ravel(), 1e-4, 1e-4)

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(ask, range(120)))


def test_every_type_comes_back_unchanged(typed):
    want = list(map(raw, TYPED.values()))
    with typed.stub() as stub:
        answer = stub.ModelInfer(as_message("out", TYPED, outputs=OUTPUTS[::-1]))
    assert list(answer.raw_output_contents) == want[::-1]
    assert typed.infer("out", *as_binary(TYPED, outputs=OUTPUTS)).binary == b"".join(want)
    outputs = typed.infer("out", as_json(TYPED, outputs=OUTPUTS)).json["outputs"]
    for got, array in zip(outputs, TYPED.values(), strict=True):
        assert got == described(got["name"], array) | {"data": array[0].tolist()}
    mixed = [{"name": "out_int8", "parameters": {"binary_data": False}}, {"name": "out_bool"}]
    reply = typed.infer("out", *as_binary(TYPED, outputs=mixed))
    assert (reply.json["outputs"][0]["data"], reply.binary) == ([-128, 127], b"\1\0")


def test_typed_contents(server, stub, ranged):
    tensor = described("x", SMALL["x"]) | {"contents": {"fp32_contents": SMALL["x"].ravel()}}
    answer = stub.ModelInfer(wire.ModelInferRequest(model_name="ranged", inputs=[tensor]))
    assert answer.raw_output_contents[0] == load(ranged).run(SMALL)[0].tobytes()


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("int8", [0, 128], "beyond the range of INT8"),
        ("uint64", [0, -1], "beyond the range of UINT64"),
        ("int64", [0, 10**30], "INT64"),
        ("float16", [0, 1e6], "beyond the range of FP16"),
        ("int32", [0, 1.5], "not a list of INT32"),
        ("bool", [0, 2], "not a list of BOOL"),
        ("string", [1, 2], "not a list of BYTES"),
        ("string", [["a"], ["b", "c"]], "not of its shape"),
        ("string", ["a"], "has 1 values"),
    ],
)
def test_a_value_that_its_type_cannot_hold(typed, name, data, said):
    body = as_json(TYPED, outputs=OUTPUTS)
    body["inputs"][list(EVERY_TYPE).index(name)]["data"] = data
    reply = typed.infer("out", body)
    assert reply.status == 400 and said in reply.json["error"]


def test_what_an_encoding_cannot_carry(typed):
    assert "'several' is a sequence" in typed.infer("out", as_json(TYPED)).json["error"]
    assert "several" not in str(typed.ask("/v2/models/out").json)
    feed = TYPED | {"in_float": np.array([[np.nan, 1]], "f4")}
    reply = typed.infer("out", *as_binary(feed, outputs=OUTPUTS, parameters={}))
    assert reply.status == 400 and "NaN" in reply.json["error"]
    with typed.stub() as stub:
        for strings in (b"\1\0\0\0\xff" * 2, b"\xff\xff\xff\xffa", b"\0" * 12, b"\0" * 4):
            request = as_message("out", TYPED, outputs=OUTPUTS)
            request.raw_input_contents[list(EVERY_TYPE).index("string")] = strings
            code, said = refusal(stub.ModelInfer, request)
            assert code == Code.INVALID_ARGUMENT and "in_string" in said


TENSOR = described("x", SMALL["x"])
BAD_TENSORS = [
    ([TENSOR | {"shape": [-1, -1, 64]}], "tuned for [1..16, 1..32, 64]"),
    ([TENSOR | {"shape": [2**62, 2**62, 64]}], "tuned for"),
    ([TENSOR | {"shape": [1] * 5000}], "4984 more"),
    ([TENSOR | {"shape": [2, 1, 64]}], "needs"),
    ([TENSOR | {"datatype": "FP64"}], "takes FP32"),
    ([TENSOR | {"name": ODD * 5000}], r"\x1b\n"),
    ([TENSOR, TENSOR], "given twice"),
    ([TENSOR] * 100, "has 100 inputs"),
    ([], "the model takes the inputs ['x'], but got []"),
]


@pytest.mark.parametrize(("inputs", "said"), BAD_TENSORS, ids=range(len(BAD_TENSORS)))
def test_a_bad_tensor_is_named(server, stub, inputs, said):
    reply = server.infer("ranged", {"inputs": [each | {"data": [0] * 64} for each in inputs]})
    assert reply.status == 400 and said in reply.json["error"]
    contents = [bytes(256)] * len(inputs)
    request = wire.ModelInferRequest(
        model_name="ranged", inputs=inputs, raw_input_contents=contents
    )
    code, details = refusal(stub.ModelInfer, request)
    assert code == Code.INVALID_ARGUMENT and said in details


def test_other_bad_grpc_requests(server, stub):
    def changed(**fields):
        return wire.ModelInferRequest(model_name="ranged", **fields)

    region = {"parameters": {"shared_memory_region": {"string_param": "r"}}}
    classes = {"name": "y", "parameters": {"classification": {"int64_param": 3}}}
    for request, said in (
        (changed(inputs=[TENSOR | region]), "shared memory"),
        (as_message("ranged", SMALL, outputs=[classes]), "classification"),
        (as_message("ranged", SMALL, outputs=[{"name": "z"}]), "no output 'z'"),
        (as_message("ranged", SMALL, outputs=[{"name": "y"}] * 2), "twice"),
        (changed(inputs=[TENSOR], raw_input_contents=[bytes(256)] * 2), "one entry for each"),
        (changed(inputs=[TENSOR | {"contents": {"int_contents": [0] * 64}}]), "fp32_contents"),
        (changed(inputs=[TENSOR]), "has 0 values"),
    ):
        code, details = refusal(stub.ModelInfer, request)
        assert code == Code.INVALID_ARGUMENT and said in details
    for request in (as_message("absent", SMALL), as_message("ranged", SMALL, model_version="2")):
        assert refusal(stub.ModelInfer, request)[0] == Code.NOT_FOUND
    for size in (2**22, 2**26):  # Too much for the model, and for the server.
        large = changed(raw_input_contents=[bytes(size)])
        assert refusal(stub.ModelInfer, large)[0] == Code.RESOURCE_EXHAUSTED
    with channels.channel(server.grpc) as channel:
        method = "/inference.GRPCInferenceService/ModelInfer"
        assert refusal(channel.unary_unary(method), b"\xff\xff")[0] == Code.INVALID_ARGUMENT
        assert refusal(channel.stream_unary(method), iter([]))[0] == Code.INVALID_ARGUMENT


def with_data(text):
    return json.dumps({"inputs": [TENSOR | {"data": "?"}]}).replace('"?"', text)


BINARY, LENGTH = as_binary(SMALL)
GZIP = {"Content-Encoding": "gzip"}
BAD_BODIES = {
    "empty": (b"", {}, 400, "cannot read"),
    "not UTF-8": (b'{"id": "\xff", "inputs": []}', {}, 400, "cannot read"),
    "no inputs": ("{}", {}, 400, "`inputs`"),
    "deep": (with_data("[" * 10**5 + "]" * 10**5), {}, 400, "too deeply"),
    "NaN": (with_data("[NaN]"), {}, 400, "no NaN"),
    "nulls": (with_data(json.dumps([None] * 64)), {}, 400, "not a list of FP32"),
    "many values": (with_data(json.dumps([0] * 10**5)), {}, 400, "more values"),
    "a long value": (with_data(f"[0.{'1' * 10**5}]"), {}, 400, "overlong"),
    "no data": (json.dumps({"inputs": [TENSOR]}), {}, 400, "either `data`"),
    "no header": (BINARY, {}, 400, JSON_LENGTH),
    "negative header": (BINARY, {JSON_LENGTH: -1}, 400, JSON_LENGTH),
    "wordy header": (BINARY, {JSON_LENGTH: "all"}, 400, JSON_LENGTH),
    "short": (BINARY[:-1], LENGTH, 400, "255 bytes"),
    "long": (BINARY + b"\0", LENGTH, 400, "no input"),
    "not gzip": (BINARY, GZIP, 400, "not valid gzip"),
    "cut gzip": (gzip.compress(BINARY)[:-4], GZIP | LENGTH, 400, "not valid gzip"),
    "brotli": (BINARY, {"Content-Encoding": "br"}, 400, "gzip or deflate"),
    "bomb": (gzip.compress(bytes(2**24), 1), GZIP, 413, "this model's inputs"),
    "claimed": (b"", {"Content-Length": 2**40}, 413, "max_request"),
    "chunks": ([bytes(2**20)] * 5, {}, 413, "this model's inputs"),
    "another site": (BINARY, LENGTH | {"Host": "example.com"}, 403, "localhost"),
    "classes": (
        *as_binary(SMALL, outputs=[{"name": "y", "parameters": {"classification": 1}}]),
        *(400, "classification extension"),
    ),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_gets_an_error_and_holds_nothing(server, case):
    body, headers, status, said = BAD_BODIES[case]
    reply = server.infer("ranged", body, headers)
    assert reply.status == status and said in reply.json["error"]
    assert server.metric("in_flight_bytes") == 0


def test_wrong_paths_and_methods(server):
    for path in ("/", "/v2/models/absent", "/v2/models/fixed/versions/2", "/v2/models/fixed/stats"):
        reply = server.ask(path)
        assert reply.status == 404 and reply.json["error"]
    assert server.infer("%ff%00", b"").status == 404
    for reply, allowed in (
        (server.ask("/v2/models/fixed/infer"), "POST"),
        (server.ask("/v2/health/live", method="DELETE"), "GET, HEAD"),
    ):
        assert (reply.status, reply.headers["Allow"]) == (405, allowed) and reply.json["error"]


def test_a_client_may_ask_before_it_sends(server):
    with channels.connect(server.http, 60) as client:
        head = "POST /v2/models/fixed/infer HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue"
        client.sendall(f"{head}\r\nContent-Length: 2\r\n\r\n".encode())
        assert client.recv(25, socket.MSG_WAITALL) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"{}")
        assert client.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 400"


def test_a_client_that_stalls_and_vanishes_harms_no_other(server):
    before = server.metric("requests_total", model="fixed", outcome="cancelled")
    with server.half_sent("fixed", {"x": X}):
        assert server.answer("fixed", {"x": X}).any()
    eventually(lambda: server.metric("in_flight_bytes") == 0)
    assert server.metric("requests_total", model="fixed", outcome="cancelled") == before + 1


def test_metrics_and_logs_keep_a_name_as_text(server):
    server.answer(quote(ODD), {"x": X})
    server.infer(quote(ODD), "{}"), server.infer("absent", "{}")
    assert server.metric("requests_total", model=ODD, outcome="ok") == 1
    assert server.metric("requests_total", model=ODD, outcome="bad_request") == 1
    assert server.metric("request_seconds_count", model=ODD) == 1
    assert server.metric("late_requests_total", model=ODD) == 1
    assert server.metric("late_requests_total", model="fixed") == 0
    assert server.metric("target_seconds", model="fixed") == 3600
    assert server.metric("blocks_total") > 0
    assert {each.labels.get("model", "") for each in server.metrics()} == {
        "",
        "fixed",
        "ranged",
        ODD,
    }
    lines = server.log.read_text().splitlines()
    assert all(line.startswith("timestamp=") and line.isprintable() for line in lines)
    assert sum("below the model's latency" in line for line in lines) == 1
    assert sum("up to 16 rows" in line for line in lines) == 1


def test_the_metrics_are_in_the_manual(server):
    names = {each.name.removeprefix("trimfleet_") for each in server.metrics()}
    ours = {name for name in names if name.startswith("server_")}
    parts = ("_created", "_bucket", "_count", "_sum")
    assert {n for n in ours if not n.endswith(parts)} <= set(manual.spans("docs/monitoring.md"))


def test_native_models_need_no_heavy_library(server):
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "/numpy/" in mapped
    assert [name for name in ("torch", "onnx", "onnxruntime", "tvm") if f"/{name}/" in mapped] == []
