"""Builds for a GPU leave cores to the children that time kernels."""

import asyncio
from types import NoneType
from unittest import mock

import pytest

from trimfleet.agent import devices
from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.executors.executor import Executor
from trimfleet.agent.workers import steps
from trimfleet.agent.workers.protocol import Ending, Reply
from trimfleet.core.trial import Limits


@pytest.mark.parametrize(
    ("cores", "gpus", "wanted"),
    [
        ((0,), 1, (0,)),
        ((0, 4), 1, (0, 4)),
        ((0, 1), 1, (0,)),
        (tuple(range(8)), 1, (0, 1, 2, 4, 5, 6)),
        (tuple(range(8)), 8, (0, 1, 4, 5)),
    ],
)
def test_each_gpu_keeps_a_physical_core_up_to_half_of_them(cores, gpus, wanted, monkeypatch):
    monkeypatch.setattr(devices, "_physical", lambda core: core % 4)
    assert devices.build_cores(cores, gpus) == wanted


def test_only_timed_steps_get_the_free_core(tmp_path):
    workers = mock.Mock(perform=mock.AsyncMock(return_value=Reply(1, Ending.DONE)))
    device, config = devices.discover_cpu(), AgentConfig()
    executor = Executor(config, device, workers, Cache(tmp_path, config.cache), mock.Mock())
    executor.build_cores = (99,)
    for step, wanted in (
        (steps.BuildStandard(device.cpu, 1, ""), (99,)),
        (steps.Calibrate(device.cpu, 1), device.cores),
    ):
        asyncio.run(executor.perform(step, Limits(), [], NoneType))
        assert workers.perform.call_args.args[1] == wanted
