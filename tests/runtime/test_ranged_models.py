"""A model with ranges, from Python, from C and from ONNX Runtime."""

import ctypes
import functools
import itertools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import programs, ranged_models
from support.native import STRICT, X, c_program
from support.partitioned import drop_in
from support.ranged_models import assert_right, built, decoder_feed, normal
from trimfleet.compiler import toolchain
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import NATIVE_VERSION, RANGED_VERSION
from trimfleet.runtime import load

HERE, EXAMPLES = Path(__file__).parent, Path(__file__).parents[2] / "examples"
DECODER = {"new": "1..8", "past": "0..32", "total": "past+new"}
EVERY_SIZE = list(itertools.product(range(1, 9), range(33)))
BAD_FEEDS = {
    "new is 9 (axis 1 of input 'ids'), but the model was tuned for 1..8": decoder_feed(9, 0),
    "new is 0 (axis 1 of input 'ids')": decoder_feed(0, 4),
    "past is 33 (axis 2 of input 'past_keys')": decoder_feed(1, 33),
    "'past_values' has size 4 on axis 2, but the other sizes make past 3": decoder_feed(2, 3)
    | {"past_values": normal(1, 2, 4, 16)},
    "'mask' has size 4 on axis 1, but the other sizes make ": decoder_feed(2, 3)
    | {"mask": normal(1, 4)},
}
C_REFUSALS = [
    "new is 9 (axis 1 of input 'ids'), but the model was tuned for 1..8",
    "past is -1 (axis 2 of input 'past_keys')",
    "input 'mask' has size 4 on axis 1, but the other sizes make ",
    "input 'past_keys' has size 1 on axis 1, but the model was tuned for 2",
    "output 'logits' has size 3 on axis 1, but these inputs make it 2",
    "input 'ids' has 8 bytes, but needs 16",
    "the model takes 4 inputs",
    "the argument `shape` or `output` is NULL",
    "the model has no output 3",
    "input 'ids' has no axis 2",
]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return built(ranged_models.decoder(), tmp_path_factory.mktemp("decoder"), **DECODER)


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlp")
    return built(ranged_models.mlp(), folder, batch=1, length="1..30000")


@pytest.fixture(params=["load", "ONNX Runtime"])
def run(request, decoder):
    if request.param == "load":
        return load(decoder).run
    return functools.partial(drop_in(decoder).run, None)


def test_every_size_is_right_from_an_empty_past_on(run, decoder):
    assert_right(run, decoder.parent / "m.onnx", (decoder_feed(*at) for at in EVERY_SIZE))


def test_threads_run_different_sizes_at_once(run):
    feeds = [decoder_feed(*at) for at in EVERY_SIZE[::5]] * 8
    alone = [run(feed)[0] for feed in feeds]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(np.array_equal, alone, (found[0] for found in pool.map(run, feeds))))


@pytest.mark.parametrize("said", BAD_FEEDS)
def test_a_size_outside_its_range_or_at_odds_with_another_is_named(run, said):
    with pytest.raises(Exception, match=re.escape(said)):
        run(BAD_FEEDS[said])


def test_a_wrong_rank_or_fixed_size_is_bad_input(decoder):
    model = load(decoder)
    with pytest.raises(BadInputError, match=r"has shape 2, but the model was tuned for 1x1\.\.8"):
        model.run(decoder_feed(2, 3) | {"ids": np.zeros(2, np.int64)})
    with pytest.raises(BadInputError, match="'ids' has size 2 on axis 0"):
        model.run(decoder_feed(2, 3) | {"ids": np.zeros((2, 2), np.int64)})


def test_the_manifest_has_integer_shapes_and_a_version_that_older_readers_refuse(decoder, wide):
    manifest = load(decoder).manifest
    assert {type(n) for port in (*manifest.inputs, *manifest.outputs) for n in port.shape} == {int}
    assert [(each.name, each.low) for each in manifest.ranges][-1] == ("total", 1)
    assert json.loads((decoder / "manifest.json").read_text())["version"] == RANGED_VERSION
    assert load(wide).manifest.version == NATIVE_VERSION


def test_only_a_library_of_fixed_sizes_offers_its_plan_to_older_ones(decoder, wide):
    assert hasattr(ctypes.CDLL(wide / "model.so"), "trimfleet_plan_1")
    assert not hasattr(ctypes.CDLL(decoder / "model.so"), "trimfleet_plan_1")


RESIDENT_SIZES = """
import sys, numpy, psutil
from trimfleet.runtime import load

model, resident = load(sys.argv[1]), psutil.Process().memory_info
small, large = ({"x": numpy.ones((1, rows, 64), "float32")} for rows in (2, 30_000))
first = model.run(small)
print(resident().rss)
outputs = model.run(large)  # Held, so that only the arena can shrink.
print(resident().rss)
for _ in range(300):
    last = model.run(small)
print(resident().rss)
assert (last[0] == first[0]).all()
assert numpy.allclose(model.run(large)[0], first[0][:, :1], atol=1e-5)
"""


def test_the_arena_grows_for_a_large_run_and_shrinks_after_many_small_ones(mlp):
    """In a process of its own, since this one may free or reuse other tests' memory meanwhile."""
    printed = programs.run(sys.executable, "-c", RESIDENT_SIZES, mlp).stdout
    before, peak, after = map(int, printed.split())
    hidden_bytes = 30_000 * 128 * 4
    assert peak > before + 0.8 * hidden_bytes
    assert after < peak - 0.8 * hidden_bytes


def assert_range_checks_pass(program, folder):
    said = programs.run(program, folder).stdout.splitlines()
    starts = [line[: len(start)] for line, start in zip(said, C_REFUSALS, strict=True)]
    assert starts == C_REFUSALS


def test_a_c_program_runs_every_size_from_threads_and_is_refused_misuse(decoder, wide, tmp_path):
    """It links with another model's library, as any opens any folder."""
    program = c_program(HERE / "range_checks.c", wide, tmp_path / "checks", "-pthread")
    assert_range_checks_pass(program, decoder)


@pytest.mark.sweep
def test_every_size_is_clean_under_the_address_sanitiser(tmp_path, monkeypatch, request):
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    monkeypatch.setenv("CC", " ".join(("cc", *flags)))
    toolchain.runtime_files.cache_clear()
    request.addfinalizer(toolchain.runtime_files.cache_clear)
    out = built(ranged_models.decoder(), tmp_path, **DECODER)
    assert_range_checks_pass(c_program(HERE / "range_checks.c", out, tmp_path / "c", *flags), out)


def test_the_c_example_takes_the_sizes_that_it_is_given(mlp, wide, answer, tmp_path):
    program = c_program(EXAMPLES / "c/run_tuned.c", mlp, tmp_path / "run", "-std=c99", "-pedantic")

    def piped(x, *words):
        return subprocess.run([program, *words], input=bytes(x), capture_output=True, timeout=60)

    def run(feed):
        done = piped(feed["x"], mlp, *map(str, feed["x"].shape))
        return [np.frombuffer(done.stdout, np.float32).reshape(feed["x"].shape)]

    assert_right(run, mlp.parent / "m.onnx", [{"x": normal(1, n, 64)} for n in (1, 37)])
    assert b"length is 0" in piped(b"", mlp, "1", "0", "64").stderr
    np.testing.assert_allclose(np.frombuffer(piped(X, wide).stdout, "f4"), answer.flat, atol=1e-4)


@pytest.mark.sweep
def test_the_c_library_of_onnx_runtime_runs_it(mlp, tmp_path):
    headers = next(programs.installed("onnxruntime-c/include").rglob("onnxruntime_c_api.h")).parent
    libraries = programs.installed("onnxruntime-c/lib/libonnxruntime.so").parent
    linking = ("-L", libraries, f"-Wl,-rpath,{libraries}", "-lonnxruntime", "-pthread")
    example = EXAMPLES / "c/in_onnx_runtime.c"
    programs.run("cc", *STRICT, example, "-I", headers, *linking, "-o", tmp_path / "run")

    def run(feed):
        feed["x"].tofile(tmp_path / "x.bin")
        programs.run(tmp_path / "run", mlp, tmp_path / "x.bin", tmp_path / "y.bin")
        return [np.fromfile(tmp_path / "y.bin", "f4").reshape(feed["x"].shape)]

    assert_right(run, mlp.parent / "m.onnx", [{"x": normal(1, n, 64)} for n in (1, 37)])


@pytest.mark.sweep
def test_the_oldest_onnx_runtime_runs_it(decoder):
    code = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(f"{sys.argv[1]}/model.so")
ours = onnxruntime.InferenceSession(f"{sys.argv[1]}/model.onnx", options)
source = onnxruntime.InferenceSession(f"{sys.argv[1]}/../m.onnx")
def feed(new, past):
    cache = numpy.random.rand(1, 2, past, 16).astype("f4")
    mask = numpy.zeros((1, past + new), "f4")
    return {"ids": numpy.arange(new)[None], "mask": mask, "past_keys": cache, "past_values": cache}
for given in (feed(8, 0), feed(1, 8), feed(5, 32)):
    for pair in zip(ours.run(None, given), source.run(None, given)):
        numpy.testing.assert_allclose(*pair, atol=1e-4)
try:
    ours.run(None, feed(9, 0))
except Exception as error:
    print(error)
"""
    python = programs.installed("onnxruntime-oldest/bin/python")
    assert "new is 9" in programs.run(python, "-I", "-c", code, decoder).stdout
