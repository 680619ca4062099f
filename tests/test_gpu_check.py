"""The bundle that `make gpu-check` packs, run on the stand-in driver and on the CPU."""

import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check.networks import CHECKED
from benchmarks.gpu_check.packing.suites import cases_of
from support import gpus
from support.programs import run
from trimfleet.agent.devices import discover_cpu
from trimfleet.compiler.gpu import GPU_SKETCHES
from trimfleet.compiler.target import Target
from trimfleet.core.device import absent_gpu
from trimfleet.core.precision import Precision

pytestmark = pytest.mark.sweep

# Stand-ins for compute-sanitizer, in its words. The first runs the program that it is given.
WORKING_SANITIZER = """
import subprocess, sys
program = sys.argv[sys.argv.index("-P") - 1 :]
status = subprocess.call(program)
if program[-1] == "faulting":
    print("========= Invalid __global__ write of size 4 bytes")
elif "memcheck" in sys.argv:
    print("========= ERROR SUMMARY: 0 errors")
elif program[-1].startswith("gpu_folding, float16"):
    print("========= Error: Race reported between Write access at kernel+0x90")
    print("========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)")
else:
    print("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)")
sys.exit(status)
"""
REFUSING_SANITIZER = 'print("========= Error: Device not supported.")'
REFUSED_SANDBOX = """
from trimfleet.agent.workers import sandbox
def refuse(*_):
    raise PermissionError("Landlock is refused")
sandbox.restrict_files = refuse
"""


def packed(folder, target, *options, preload="sys"):
    """The unpacked bundle's folder. `preload` is a module to import before packing."""
    root, own = Path(__file__).parent.parent, "{}.{}".format(*sys.version_info)
    program = f"import {preload}, benchmarks.gpu_check.pack as pack; pack.main()"
    arguments = (target, folder / "bundle.tar.gz", "--pythons", own, "--candidates", 2, *options)
    environment = os.environ | {"PYTHONPATH": str(root / "tests"), "PIP_NO_INDEX": "1"}
    run(sys.executable, "-c", program, *arguments, "--variants", 2, cwd=root, env=environment)
    with tarfile.open(folder / "bundle.tar.gz") as tar:
        tar.extractall(folder, filter="data")
    return folder / "gpu-check"


class Visit:
    """One run of a bundle, with its findings."""

    def __init__(self, python, bundle, out, environment, *options):
        command = [python, bundle, *options]
        done = subprocess.run(
            command, env=environment | {"OUT": str(out)}, capture_output=True, text=True
        )
        assert (out / "report.txt").read_text() == done.stdout, done.stderr
        self.status, self.text = done.returncode, done.stdout
        self.summary = json.loads(done.stdout.splitlines()[-1])
        self._findings = list(map(json.loads, (out / "results.jsonl").read_text().splitlines()))

    def found(self, kind, **fields):
        wanted = {"finding": kind, **fields}.items()
        return [x for x in self._findings if all(x.get(key) == value for key, value in wanted)]

    def texts(self, kind):
        return {each["text"] for each in self.found(kind)}

    def models(self, contender):
        return [each for each in self.summary["models"] if each["contender"] == contender]


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """Runs a bundle for the stand-in GPU, with a bare Python and only the programs it is given."""
    folder = tmp_path_factory.mktemp("bundle")
    host = gpus.stand_in_host(folder / "host")
    gpus.put_gpu(folder / "host", 0, gpus.VISIBLE_UUID, joules=gpus.RUNNING, watts=200)
    options = ("--small", "--precisions", "float16")
    bundle = packed(folder, "cuda:sm_90", *options, preload="support.emulated_gpu")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "bare")

    def visiting(own, *options, sanitizer=REFUSING_SANITIZER, **modules):
        for name, source in modules.items():
            (own / f"{name}.py").write_text(source)
        (own / "compute-sanitizer").write_text(f"#!{sys.executable}\n{sanitizer}")
        (own / "compute-sanitizer").chmod(0o755)
        environment = {name: host[name] for name in ("LD_LIBRARY_PATH", "FAKE_NVML")}
        environment |= {"PATH": str(own), "PYTHONPATH": str(own)}
        return Visit(folder / "bare/bin/python", bundle, own / "out", environment, *options)

    visiting.bundle = bundle
    return visiting


def test_the_checked_kernels_vary_every_knob_of_every_sketch():
    target = Target.of(discover_cpu().cpu, 1, absent_gpu("sm_90"))
    candidates = [
        case.kernel.candidate for case in cases_of(CHECKED, Precision.FLOAT16, target, None)
    ]
    for sketch in GPU_SKETCHES:
        own = [each.knobs for each in candidates if each.sketch == sketch.name]
        assert own, sketch.name
        for name in own[0]:
            assert len({knobs[name] for knobs in own}) > 1, (sketch.name, name)


def test_a_visit_checks_tunes_times_and_meters_and_its_records_import(visit, tmp_path):
    done = visit(tmp_path)
    assert done.status == 0 and done.summary["ok"], done.text
    assert done.summary["right"] == done.summary["kernels"] > 8
    assert done.found("runnerworks", sandboxed=True)
    assert len(done.models("ours")) == len(done.models("control")) == 2
    for model in done.models("ours"):
        assert model["right"] and model["error"] > 1e-5  # It has rounded to float16.
        assert model["watts"] == pytest.approx(200, rel=0.2)
        assert model["mj"] > 0
    assert done.texts("absent") == {
        "this Python has no torch",
        "compute-sanitizer does not work on this device: Error: Device not supported.",
    }
    assert not done.models("torch") and "memcheck_clean" not in done.summary
    trials = sum(each.get("trials", 0) for each in done.found("timed"))
    assert trials > 20 and len(list((tmp_path / "out").iterdir())) <= 8

    state = ("--state", tmp_path / "state")
    trimfleet = Path(sys.executable).with_name("trimfleet")
    run(trimfleet, "records", "import", tmp_path / "out/records.jsonl", *state)
    run(trimfleet, "records", "export", tmp_path / "again", *state)
    again = list(map(json.loads, (tmp_path / "again").read_text().splitlines()))
    assert len(again) == trials
    assert all("absent" not in each["subject"]["device_class"] for each in again)


def test_the_sanitizer_passes_some_sketches_and_fails_another(visit, tmp_path):
    done = visit(tmp_path, "--only", "check", sanitizer=WORKING_SANITIZER)
    assert done.summary["memcheck_clean"] == done.summary["kernels"], done.text
    assert 0 < done.summary["racecheck_clean"] < done.summary["kernels"]
    (problem,) = done.texts("problem")
    assert done.status == 1 and "gpu_folding" in problem and "Race reported" in problem


def test_a_refused_sandbox_and_a_torch_that_hangs_cost_nothing_else(visit, tmp_path):
    began, hanging = time.monotonic(), "import time; time.sleep(1000)"
    options = ("--minutes", "3", "--only", "BERT")
    done = visit(tmp_path, *options, sitecustomize=REFUSED_SANDBOX, torch=hanging)
    assert time.monotonic() - began < 180
    assert done.status == 1 and done.found("runnerworks", sandboxed=False)
    assert any("Landlock is refused" in text for text in done.texts("problem")), done.text
    assert done.found("absent", slow="torch") and done.found("absent", slow="torch.compile")
    assert done.models("ours")[0]["right"] and (tmp_path / "out/records.jsonl").stat().st_size


def test_a_model_with_a_wrong_output_fails(visit, tmp_path):
    (expected,) = visit.bundle.glob("models/*BERT*/expected.npy")
    right = expected.read_bytes()
    expected.write_bytes(right[:-400] + bytes(400))
    try:
        done = visit(tmp_path, "--only", "time small BERT")
    finally:
        expected.write_bytes(right)
    assert done.status == 1 and done.models("ours")[0]["right"] is False


def test_on_a_cpu_torch_computes_the_same_models(tmp_path):
    options = ("--minutes", "20", "--only", "time", "--only", "compile small BERT")
    done = Visit(sys.executable, packed(tmp_path, "cpu"), tmp_path / "out", os.environ, *options)
    assert done.status == 0, done.text
    assert len(done.found("compared", contender="ours", against="torch", right=True)) == 2
    (compiled,) = done.models("torch.compile")
    assert compiled["right"] and compiled["ratio"] > 0
    layers = [each for each in done.found("timed", contender="torch") if "task" in each]
    assert len(layers) > 10, done.text
