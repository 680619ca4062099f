"""The thread that polls NVML, and the executors that listen to it. Their children only sleep."""

import asyncio
import contextlib
import ctypes
import threading
import time
import uuid
from pathlib import Path

import psutil
import pynvml
import pytest

from support import gpus
from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.executors import gpu_executor
from trimfleet.agent.executors.executor import Executor, StepFailedError
from trimfleet.agent.executors.host import Executors, Hardware
from trimfleet.agent.gpus import Card
from trimfleet.agent.meters import gpu_watch
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.protocol import Ending, Reply
from trimfleet.core.trial import Limits, Outcome

FIRST, SECOND = (f"GPU-{uuid.uuid4().hex}" for _ in range(2))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ctypes.CDLL(str(gpus.build_nvml(tmp_path_factory.mktemp("nvml"))))


@pytest.fixture
def watching(library, tmp_path, monkeypatch):
    """Runs `scenario(executors, workers, reasons)` while two GPUs are watched."""
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(gpus.__file__).parents[1]))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for index, name in enumerate((FIRST, SECOND)):
        gpus.put_gpu(tmp_path, index, name, joules=gpus.STEPPING, watts=200)

    async def run(scenario, **keys):
        config, reasons = AgentConfig(listen="unix:test", **keys), []
        cache = Cache(tmp_path / "cache", config.cache)
        async with Workers(cache.scratch, work="support.sleeping_work") as workers:
            hardware = Hardware(config)
            executors = Executors(hardware, workers, cache, lambda _, why: reasons.append(why))
            watch = asyncio.create_task(executors.keep_watch())
            await asyncio.wait_for(scenario(executors, workers, reasons), 60)
            watch.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await watch

    return lambda scenario, **keys: asyncio.run(run(scenario, **keys))


async def until(holds):
    while not holds():
        await asyncio.sleep(0.01)


async def looks(executors, count):
    for _ in range(count):
        await executors.watched[0].looked_after(time.monotonic())


def test_one_thread_calls_nvml_and_the_fork_server_names_its_children(watching, monkeypatch):
    async def scenario(executors, workers, reasons):
        callers, find = set(), pynvml._nvmlGetFunctionPointer

        def noting(name):
            callers.add(threading.current_thread())
            return find(name)

        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", noting)
        monkeypatch.delattr(psutil.Process, "children")
        device = executors.gpus[0].device
        step = steps.Calibrate(device.cpu, 1)
        child = asyncio.create_task(workers.perform(step, device.cores, Limits(600), FIRST))
        await until(lambda: executors.watched[0].latest.processes)
        await looks(executors, 6)
        assert (workers.children_on(FIRST), workers.children_on(SECOND), reasons) == (1, 0, [])
        child.cancel()
        await until(lambda: not workers.children_on(FIRST))
        assert [thread.name for thread in callers] == ["nvml"]

    watching(scenario)


def test_a_run_is_charged_from_the_steps_inside_its_window(watching):
    async def scenario(executors, *_):
        began = time.monotonic()
        with executors.watched[0].read_closely():
            await asyncio.sleep(steps.GPU_ENERGY_WINDOW_S)
        window, blink = (
            steps.RunWindow(began, end, 10, 0) for end in (time.monotonic(), began + 0.1)
        )
        (seconds, joules), (_, too_short) = await executors.gpus[0].per_run([[window], [blink]])
        assert (joules, too_short) == (pytest.approx(200 * seconds, rel=0.2), None)

    watching(scenario)


def test_a_driver_that_hangs_sets_its_gpus_aside_until_it_answers(watching, monkeypatch):
    monkeypatch.setattr(gpu_watch, "SILENT_AFTER_S", 0.5)
    monkeypatch.setattr(gpu_executor, "_RECHECK_EVERY_S", 0.05)

    async def scenario(executors, _, reasons):
        answers = threading.Event()
        monkeypatch.setattr(Card, "is_throttled", lambda _: not answers.wait(60))
        await until(lambda: reasons)
        assert "stopped answering" in reasons[0]
        await executors.gpus[0].accountant.caught_up()
        answers.set()
        await until(lambda: reasons[-1] == "")

    watching(scenario)


@pytest.mark.parametrize(
    ("state", "share_gpus", "flags", "timings"),
    [
        ({"reasons": 0x4}, False, (), 1),
        ({"reasons": 0x40}, False, ("throttled",), 3),
        ({"strangers": 1}, True, ("shared",), 1),
        ({"strangers": 1}, False, ("shared",), 3),
    ],
)
def test_a_timing_is_repeated_only_where_waiting_may_help_and_a_failure_is_flagged_too(
    watching, tmp_path, monkeypatch, state, share_gpus, flags, timings
):
    monkeypatch.setattr(gpu_executor, "_COOL_DOWN_S", 0)

    async def timed(self, run, limits, bill):
        bill.append((Reply(1, Ending.DONE, ended_at=time.monotonic()), True))
        if run == "too large":
            raise StepFailedError(Outcome.OUT_OF_MEMORY, "was refused memory")
        return steps.Timings([])

    async def scenario(executors, *_):
        monkeypatch.setattr(Executor, "time", timed)
        gpus.put_gpu(tmp_path, 0, FIRST, **state)
        await looks(executors, 2)
        found = await executors.gpus[0].time("good", Limits(), bill := [])
        assert (found.flags, len(bill)) == (flags, timings)
        with pytest.raises(StepFailedError) as failure:
            await executors.gpus[0].time("too large", Limits(), [])
        assert failure.value.flags == flags

    watching(scenario, share_gpus=share_gpus)
