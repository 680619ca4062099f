"""Hosts with a GPU for the tests: the stand-ins for NVML and CUDA, or the real thing."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from support import fake_cuda
from support.powercap import replace_text
from support.programs import require
from trimfleet.agent.gpus import find_cards

VISIBLE_UUID = f"GPU-{uuid.UUID(bytes=b'trimfleet-fake-0')}"
RUNNING = -2
"""As joules: a counter that moves with the clock, at the GPU's watts."""
STEPPING = -3
"""As joules: the same in steps of 100 ms, each shown up to 30 ms late. See `put_windows`."""


def build_nvml(folder):
    path, source = folder / "libnvidia-ml.so.1", Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    return path


def put_gpu(
    folder, index, uuid="GPU-a", mig=-1, joules=-1, watts=-1, strangers=0, reasons=0, sm=90
):
    millijoules = joules if joules in (RUNNING, STEPPING) else int(1e3 * joules)
    fields = (uuid, mig, millijoules, int(1e3 * watts), strangers, reasons, sm)
    replace_text(folder / str(index), " ".join(map(str, fields)))


def put_windows(folder, index, windows):
    """Each is a start and an end on the monotonic clock, and a `STEPPING` GPU's watts between."""
    lines = (" ".join(map(str, window)) for window in windows)
    replace_text(folder / f"{index}.windows", "\n".join(lines))


def stand_in_host(folder):
    """The environment of a process that finds the stand-ins, and GPUs put in `folder`."""
    require("g++")
    fake_cuda.build_libraries(folder)
    build_nvml(folder)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "FAKE_NVML": str(folder),
        "PYTHONPATH": str(Path(__file__).parent.parent),
        "TRIMFLEET_SKETCHES": "support.emulated_gpu,support.faulty_gpu_sketches",
    }


def require_gpu():
    found = find_cards()
    if not found.cards:
        pytest.skip("; ".join(found.problems))


@contextlib.contextmanager
def process_with(environment):
    """Yields a function that calls another in a process with this environment."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            pool.submit(os.getpid).result()
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result(300)


def stand_in_process(folder):
    """As `process_with`, on the stand-in driver. Its kernels never meet NVRTC, which saves time."""
    return process_with(stand_in_host(folder) | {"SKIP_NVRTC": "1"})


def clocks_of(folder, index):
    """What is set on a stand-in; 0 for a clock that is free."""
    usual = {"core": 0, "memory": 0, "power": 300_000}
    paths = {name: folder / f"{index}.{name}" for name in usual}
    return {n: int(path.read_text()) if path.exists() else usual[n] for n, path in paths.items()}
