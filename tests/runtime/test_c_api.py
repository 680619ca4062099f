"""The C runtime, from C and Go programs that have neither Python nor TVM."""

import os
import platform
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import programs
from support.kernels import CPU
from support.native import STRICT, X, c_program, wide_model
from trimfleet.compiler import toolchain
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.system import host
from trimfleet.runtime import load

HERE, EXAMPLES = Path(__file__).parent, Path(__file__).parents[2] / "examples"
FORMAT_1 = HERE.parent / "compatibility/releases/0.1.0/tuned"
REFUSALS = [
    "input 'z' was given in the place of 'x'",
    "input 'x' is int64, but must be float32",
    "input 'x' is of an unknown type",
    *["input 'x' must have a shape of 4 axes"] * 2,
    "input 'x' has size 25 on axis 3, but the model was tuned for 24",
    "input 'x' has 4 bytes, but needs 36864",
    "input 'x' has no data",
    "input 'x' must be aligned to 4 bytes",
    "output 'y' overlaps 'x'",
    "the model takes 1 inputs and 1 outputs, but was given 0 and 1",
    "the model is NULL",
    "the model has no input 1",
    "the folder is NULL",
    "cannot open no such folder: No such file",
    "threads is -1",
    "the flags 0x8 are unknown",
]


@pytest.fixture(scope="module")
def example(wide, tmp_path_factory):
    program = tmp_path_factory.mktemp("c") / "run_tuned"
    return c_program(EXAMPLES / "c/run_tuned.c", wide, program, "-std=c99", "-pedantic")


def piped(*command, data=X, **environment):
    options = {"input": bytes(data), "env": environment, "capture_output": True, "timeout": 60}
    return subprocess.run(command, **options)


def output_of(done):
    assert done.returncode == 0, done.stderr
    return np.frombuffer(done.stdout, np.float32).reshape(1, 32, 12, 12)


def test_a_c_program_gets_the_right_answer_from_any_folder(example, wide, doubled, answer):
    np.testing.assert_allclose(output_of(piped(example, wide)), answer, atol=1e-4)
    np.testing.assert_allclose(output_of(piped(example, doubled)), 2 * answer, atol=2e-4)
    assert b"has 3 bytes" in piped(example, wide, data=b"abc").stderr
    assert b"format 1" in piped(example, FORMAT_1).stderr


def test_a_go_program_gets_the_right_answer(wide, answer, tmp_path):
    programs.require("go")
    flags = {"CGO_CFLAGS": f"-I{wide}", "CGO_LDFLAGS": f"-L{wide} -l:model.so"}
    build = ("go", "build", "-o", tmp_path / "run", EXAMPLES / "go/main.go")
    programs.run(*build, env=os.environ | flags)
    found = output_of(piped(tmp_path / "run", wide, LD_LIBRARY_PATH=wide))
    np.testing.assert_allclose(found, answer, atol=1e-4)
    assert b"cannot open" in piped(tmp_path / "run", "absent", LD_LIBRARY_PATH=wide).stderr


def test_the_library_asks_only_for_the_c_library_and_for_no_version_of_it(wide):
    described = programs.run(
        "readelf", "--wide", "--dynamic", "--dyn-syms", wide / "model.so"
    ).stdout
    needed = re.findall(r"Shared library: \[(.*?)\.so", described)
    assert needed == ["libc", "libm", "libpthread", "libdl"]
    assert "GLIBC" not in described and not re.search(r"UND (\w*(TVM|isoc2)|[fl]?stat)", described)


def assert_api_checks_pass(program, *folders):
    said = programs.run(program, *folders).stdout.splitlines()
    assert [line[: len(start)] for line, start in zip(said, REFUSALS, strict=True)] == REFUSALS


def test_misuse_is_refused_and_threads_models_and_forks_share_a_process(wide, doubled, tmp_path):
    program = c_program(HERE / "api_checks.c", wide, tmp_path / "checks", "-pthread")
    assert_api_checks_pass(program, wide, doubled)


def pool_checks(folder, *flags):
    source = ("-I", toolchain.RUNTIME_SOURCE, HERE / "pool_checks.c")
    programs.run("cc", *STRICT, *flags, *source, "-pthread", "-ldl", "-o", folder / "pool")
    return folder / "pool"


def test_the_pool_is_clean_under_sanitisers(sanitiser, tmp_path):
    assert int(programs.run(pool_checks(tmp_path, "-O1", *sanitiser)).stdout) >= 1


@pytest.mark.sweep
def test_whole_models_are_clean_under_sanitisers(sanitiser, tmp_path, monkeypatch, request):
    monkeypatch.setenv("CC", " ".join(("cc", *sanitiser)))
    toolchain.runtime_files.cache_clear()
    request.addfinalizer(toolchain.runtime_files.cache_clear)
    folders = [wide_model(tmp_path / str(scale), scale) for scale in (1, 2)]
    program = c_program(HERE / "api_checks.c", folders[0], tmp_path / "checks", *sanitiser)
    assert_api_checks_pass(program, *folders)


def test_c_finds_the_cpu_quota_that_python_does(tmp_path):
    root = tmp_path / "root"
    program = pool_checks(tmp_path, f'-DHOST_ROOT="{root}"')
    version_1 = {"cpu,cpuacct/a/cpu.cfs_quota_us": 400, "cpu,cpuacct/a/cpu.cfs_period_us": 100}
    for groups, files, cores in [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1),
        ("3:cpuset:/\n2:cpu,cpuacct:/a\n", version_1 | {"cpuset/cpu.max": "1 1"}, 4),
    ]:
        shutil.rmtree(root, ignore_errors=True)
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups.strip()}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        assert int(programs.run(program).stdout) == max(1, int(host.cpu_quota(root))) == cores


def test_a_cpu_without_the_instructions_gives_an_error(example, wide):
    if platform.machine() != "x86_64" or CPU.isa < "x86-64-v3":
        pytest.skip("needs a model that was built for AVX2")
    programs.require("qemu-x86_64")
    done = piped(shutil.which("qemu-x86_64"), "-cpu", "Nehalem", example, wide)
    assert done.returncode == 1 and b"CPU instructions that this machine lacks" in done.stderr


def flag_finder(compiler, program, *flags):
    include = ("-I", toolchain.RUNTIME_SOURCE)
    programs.run(
        compiler, *include, *flags, HERE / "cpu_flags.c", "-o", program, "-pthread", "-ldl"
    )
    return program


def extensions_found(*command):
    return set(subprocess.check_output([*command, *host.EXTENSIONS], text=True).split())


def test_the_runtime_finds_the_extensions_that_linux_lists(tmp_path):
    found = extensions_found(flag_finder("cc", tmp_path / "flags"))
    assert found == host.cpu_flags().intersection(host.EXTENSIONS)


def test_the_runtime_tells_arm_cpus_with_a_dot_product_from_older_ones(tmp_path):
    programs.require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    program = flag_finder("aarch64-linux-gnu-gcc", tmp_path / "flags", "-static")
    assert extensions_found("qemu-aarch64", "-cpu", "cortex-a76", program) == {"asimddp"}
    assert extensions_found("qemu-aarch64", "-cpu", "cortex-a53", program) == set()


def test_the_runtime_builds_for_arm_without_warnings(tmp_path):
    programs.require("aarch64-linux-gnu-gcc")
    source = toolchain.RUNTIME_SOURCE / "runtime.c"
    programs.run("aarch64-linux-gnu-gcc", *STRICT, "-O2", "-c", source, "-o", tmp_path / "arm.o")


def damaged(data, chance):
    at = chance.randrange(len(data))
    changed = bytes([data[at] ^ 1 << chance.randrange(8)])
    ways = [data[:at] + changed + data[at + 1 :], data[:at], data[:at] + data[at + 9 :], data * 2]
    return chance.choices([*ways, b""], [8, 2, 2, 1, 1])[0]


@pytest.mark.parametrize("name", ["weights.npz", "model.so", "manifest.json"])
def test_seeded_damage_gives_an_error_or_the_right_answer(name, example, wide, tmp_path):
    out, chance = shutil.copytree(wide, tmp_path / "out"), random.Random(0)
    (right,), whole = load(wide).run({"x": X}), (wide / name).read_bytes()
    for _ in range(300 if name == "manifest.json" else 40):
        (out / name).unlink()
        (out / name).write_bytes(damaged(whole, chance))
        try:
            found = load(out).run({"x": X})
        except TrimfleetError as error:
            assert name in str(error) or name == "manifest.json"
        else:
            assert name == "manifest.json" and np.array_equal(found, [right])
        if name != "manifest.json":  # C does not read that.
            done = piped(example, out)
            assert done.returncode == 1 and name.encode() in done.stderr
