"""Calls a server with Triton's own clients: `triton_client.py GRPC HTTP MODEL=CASES.npz...`.

It runs in build/triton-client, which has no trimfleet. An array of a file is named CASE/in/NAME or
CASE/out/NAME, as `support.triton.save_cases` writes them.
"""

import collections
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tritonclient import grpc, http
from tritonclient.utils import np_to_triton_dtype

ROUNDS, THREADS_A_WAY = 5, 2
WAYS = ("grpc", "binary", "json", "gzip")


def cases_in(argument):
    model, _, path = argument.partition("=")
    cases = collections.defaultdict(lambda: {"in": {}, "out": {}})
    for key, array in np.load(path).items():
        case, side, name = key.split("/", 2)
        cases[case][side][name] = array
    return [(model, case["in"], case["out"]) for case in cases.values()]


def check(client, way, model, feed, wanted):
    module, inputs = grpc if way == "grpc" else http, []
    as_text = {"binary_data": False} if way == "json" else {}
    for name, array in feed.items():
        inputs.append(module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **as_text)
    options = {"request_compression_algorithm": "gzip"} if way == "gzip" else {}
    if way == "json":
        options["outputs"] = [http.InferRequestedOutput(name, **as_text) for name in wanted]
    result = client.infer(model, inputs, request_id=way, **options)
    for name, want in wanted.items():
        tolerance = 1e-4 * float(np.abs(want).max(initial=0)) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(result.as_numpy(name), want, 0, tolerance, strict=True)


def ask(way, address, cases):
    with (grpc if way == "grpc" else http).InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert not client.is_model_ready("absent")
        options = {"as_json": True} if way == "grpc" else {}
        for model, feed, _ in cases:
            assert client.is_model_ready(model, "1")
            metadata = client.get_model_metadata(model, **options)
            config = client.get_model_config(model, **options)
            for inputs in (metadata["inputs"], config.get("config", config)["input"]):
                assert {each["name"] for each in inputs} == feed.keys()
        for case in cases * ROUNDS:
            check(client, way, *case)
    return len(cases) * ROUNDS


def main(grpc_address, http_address, *files):
    cases = [case for each in files for case in cases_in(each)]
    ways = WAYS * THREADS_A_WAY
    addresses = [grpc_address if way == "grpc" else http_address for way in ways]
    with ThreadPoolExecutor(len(ways)) as threads:
        print(sum(threads.map(ask, ways, addresses, [cases] * len(ways))), "right answers")


if __name__ == "__main__":
    main(*sys.argv[1:])
