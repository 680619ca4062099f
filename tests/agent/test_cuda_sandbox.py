"""The sandbox allows what NVIDIA's driver does as it starts, and the doctor says if it does not."""

import asyncio
import os
import shutil
import sys

import pytest

from support import gpus, programs
from trimfleet.agent.doctor import cuda_findings
from trimfleet.agent.workers.environment import SET_VARIABLES

AS_THE_DRIVER = """
import ctypes, os, socket, sys, threading
from concurrent.futures import ThreadPoolExecutor
from trimfleet.agent.workers import sandbox

def name_thread():
    with open(f"/proc/self/task/{threading.get_native_id()}/comm", "w") as comm:
        comm.write("cuda-EvtHandlr")

folder = sys.argv[1]
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
    daemon.bind(f"{folder}/control")
    daemon.listen()
    ctypes.CDLL(f"{folder}/libcuda.so.1")  # From now on it is found by its name alone.
    sandbox.confine(sandbox.system_paths(), [], for_gpu=True)
    sandbox.forbid_processes()
    print(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect_ex(f"{folder}/control"))
ThreadPoolExecutor().submit(name_thread).result()
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(f"\\0cuda-uvmfd-test-{os.getpid()}")
listener.listen()
open("/proc/sys/vm/mmap_min_addr").close()
ctypes.CDLL(f"{folder}/libnvidia-gpucomp.so")
"""


def test_a_child_can_do_what_the_driver_does_and_finds_no_daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("d")  # A socket's path must be short.
    library = ("cc", "-shared", "-xc", os.devnull, "-o")
    programs.run(*library, folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
    programs.run(*library, folder / "libnvidia-gpucomp.so")
    said = programs.run(sys.executable, "-P", "-c", AS_THE_DRIVER, folder).stdout
    assert os.strerror(int(said)) == "No such file or directory"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return gpus.stand_in_host(tmp_path_factory.mktemp("driver"))["LD_LIBRARY_PATH"]


def broken_copy(driver, folder):
    copy = shutil.copytree(driver, folder / "copy", symlinks=True)
    (copy / "broken").touch()
    return str(copy)


def test_the_doctor_finds_that_cuda_starts_both_ways(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", driver)
    found = asyncio.run(cuda_findings("GPU-a", tmp_path))
    assert [(each.ok, each.detail, each.fix) for each in found] == [(True, "", "")] * 2


def test_the_doctor_gives_the_error_of_a_driver_that_fails_both_ways(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", broken_copy(driver, tmp_path))
    bare, sandboxed = asyncio.run(cuda_findings("GPU-a", tmp_path))
    assert (bare.ok, sandboxed.ok, sandboxed.fix) == (False, False, "")
    assert "cudaErrorUnknown" in bare.detail and bare.detail == sandboxed.detail


def test_the_doctor_blames_the_sandbox_if_cuda_starts_only_outside(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", driver)
    monkeypatch.setitem(SET_VARIABLES, "LD_LIBRARY_PATH", broken_copy(driver, tmp_path))
    bare, sandboxed = asyncio.run(cuda_findings("GPU-a", tmp_path))
    assert (bare.ok, sandboxed.ok) == (True, False), bare.detail
    assert "cudaErrorUnknown" in sandboxed.detail and "LD_LIBRARY_PATH" in sandboxed.fix
