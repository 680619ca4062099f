import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from support import models, processes, programs
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.system import host
from trimfleet.runtime import load

X = np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)
ROOT = Path(__file__).parents[2]
CORES = sorted(os.sched_getaffinity(0))


@pytest.fixture
def out(tuned, tmp_path):
    return shutil.copytree(tuned[0] / "out", tmp_path / "out")


def edit_manifest(out, **changes):
    path = out / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def python(code, *args):
    code = f"import sys; sys.modules['torch'] = None\n{code}"
    return subprocess.check_output([sys.executable, "-P", "-c", code, *map(str, args)], text=True)


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"y": X}, r"inputs \['x'\]"),
        (X, "takes a dict"),
        ({"x": X[0]}, "tuned for 1x3x16x16"),
        ({"x": X.astype(float)}, "astype"),
    ],
)
def test_inputs_are_validated(out, inputs, said):
    with pytest.raises(BadInputError, match=said):
        load(out).run(inputs)


def test_any_memory_layout_works_and_outputs_are_the_callers_own(out):
    model = load(out)
    (first,) = model.run({"x": X})
    kept = first.copy()
    assert not np.allclose(model.run({"x": -X})[0], kept)
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(model.run({"x": np.asfortranarray(X)})[0], kept)


def test_threads_may_run_at_once(out):
    model, feeds = load(out), [{"x": X * n} for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(model.run, feeds)), list(map(model.run, feeds)))


@pytest.mark.parametrize(
    ("changes", "kind", "said"),
    [
        ({"cpu_flags": ["avx9000"]}, UnsuitableHostError, "lacks .avx9000"),
        ({"machine": "riscv64"}, UnsuitableHostError, "is for riscv64"),
        ({"tvm_version": "0.1", "version": 1}, UnsuitableHostError, "Install apache-tvm==0.1"),
        ({"version": 99}, BadInputError, "Upgrade trimfleet"),
        ({"inputs": 3}, BadInputError, "damaged"),
    ],
)
def test_what_cannot_run_here_is_refused(out, changes, kind, said):
    edit_manifest(out, **changes)
    with pytest.raises(kind, match=said):
        load(out)


@pytest.mark.parametrize("name", ["model.so", "weights.npz", "manifest.json"])
def test_a_cut_off_file_is_named(out, name):
    os.truncate(out / name, 100)
    with pytest.raises(BadInputError, match=name):
        load(out)


def test_a_folder_of_links_as_in_a_download_cache_loads(out, tmp_path):
    want = load(out).run({"x": X})
    for number, path in enumerate(list(out.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    np.testing.assert_array_equal(load(out).run({"x": X}), want)


def test_a_folder_tuned_again_loads_the_new_model(out):
    old = load(out)
    other = models.one_matmul(out.parent / "other.onnx")
    assert processes.tune(out.parent, other, "--trials", "0").finish().status == 0
    assert load(out).run({"x": np.ones((12, 32), np.float32)})[0].shape == (12, 16)
    assert old.run({"x": X})[0].shape == (1, 10)


def test_only_the_documented_names_are_public(out):
    assert sys.modules["trimfleet.runtime"].__all__ == ["Model", "load"]
    assert [name for name in dir(load(out)) if name[0] != "_"] == ["manifest", "run", "timed_calls"]


def test_too_many_threads_are_refused(out):
    with pytest.raises(BadInputError, match="threads"):
        load(out, threads=len(CORES) + 1)


def test_plain_tvm_runs_the_folder(out):
    code = """
sys.modules["trimfleet"] = None
import numpy as np, tvm
vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(f"{sys.argv[1]}/model.so"), tvm.cpu())
weights = [tvm.runtime.tensor(w) for w in np.load(f"{sys.argv[1]}/weights.npz").values()]
x = tvm.runtime.tensor(np.ones((1, 3, 16, 16), "float32"))
print(vm["main"](x, weights)[0].numpy().tolist())
"""
    np.testing.assert_allclose(json.loads(python(code, out)), load(out).run({"x": X * 0 + 1})[0])


def test_the_manifest_has_the_digest_of_the_source_file(tuned, out):
    (source,) = tuned[0].glob("*.onnx")
    assert load(out).manifest.source_sha256 == hashlib.sha256(source.read_bytes()).hexdigest()


def fan_out(out, **members):
    for name, changes in members.items():
        member = shutil.copytree(out, out.parent / "fan" / name)
        edit_manifest(member, kernels=[{"task": name}], **changes)
    return out.parent / "fan"


def test_of_a_fan_out_the_best_that_fits_is_loaded(out):
    other, threads = {"device_class": "other-x86-64-v3-t1-0000.0000"}, host.usable_threads()
    best_first = {
        "e-this-hardware": {"cpu_flags": [], "threads": 64},
        "d-all-threads": other | {"threads": threads},
        "c-too-many-threads": other | {"threads": threads + 1},
        "b-fewer-instructions": other | {"threads": threads, "cpu_flags": []},
    }
    unfit = {"a-cpu": {"cpu_flags": ["avx9000"]}, "a-gpu": {"gpu": "sm_990"}, ".partial-1": {}}
    fan = fan_out(out, **best_first, **unfit)
    np.testing.assert_array_equal(load(fan).run({"x": X}), load(out).run({"x": X}))
    for name in best_first:
        assert load(fan).manifest.kernels == [{"task": name}]
        shutil.rmtree(fan / name)
    with pytest.raises(UnsuitableHostError, match=r"fits this host:\n.*a-cpu.*avx9000.*\n.*a-gpu"):
        load(fan)


def test_a_folder_of_different_models_is_no_fan_out(out):
    with pytest.raises(BadInputError, match="different models.*a, b"):
        load(fan_out(out, a={}, b={"source_sha256": "0" * 64}))


def install_runtime(venv, with_tvm):
    """What the documented commands install, taken from this environment, with no index."""
    lines = (ROOT / "runtime/requirements.txt").read_text().splitlines()
    waiting, seen = [Requirement(line) for line in lines if not line.startswith("#")], set()
    waiting = [each for each in waiting if each.name == "numpy" or with_tvm and "tvm" in each.name]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(waiting) <= set(map(Requirement, project["dependencies"]))
    programs.run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    programs.run(sys.executable, "-P", "-m", "hatchling", "build", "-twheel", "-d", venv, cwd=ROOT)
    with zipfile.ZipFile(next(venv.glob("*.whl"))) as wheel:
        wheel.extractall(packages)
    while waiting:
        wanted = waiting.pop()
        if wanted.name in seen or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
            continue
        seen.add(wanted.name)
        distribution = importlib.metadata.distribution(wanted.name)
        waiting += map(Requirement, distribution.requires or [])
        for file in distribution.files:
            source, target = file.locate(), packages / file
            if ".." not in file.parts and source.exists() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(source)
    return venv / "bin/python"


@pytest.mark.parametrize("version", [2, pytest.param(1, marks=pytest.mark.sweep)])
def test_a_host_with_only_the_runtime_runs_the_model(out, tmp_path, version):
    edit_manifest(out, version=version)  # Its library holds a Relax program too.
    code = """
import importlib.util, sys, numpy
from trimfleet.runtime import load
assert not any(map(importlib.util.find_spec, ("torch", "onnx", "onnxruntime", "grpc", "msgspec")))
assert sys.modules["trimfleet.runtime"].__file__.startswith(sys.prefix)
print(load(sys.argv[1]).run({"x": numpy.ones((1, 3, 16, 16), "float32")})[0].tolist())
"""
    lean = install_runtime(tmp_path / "venv", with_tvm=version == 1)
    said = programs.run(lean, "-I", "-c", code, out, env={"PATH": str(lean.parent)}, cwd="/").stdout
    np.testing.assert_allclose(json.loads(said), load(out).run({"x": X * 0 + 1})[0])
