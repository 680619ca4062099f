"""What a job says and does while an embedded agent cannot work for it."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.fleet import DeviceState
from trimfleet.core.job import Job
from trimfleet.core.model import Source
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.tags import target_tag
from trimfleet.scheduler.dispatch.exercise import MeasureCall, ready_links
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Agent
from trimfleet.scheduler.jobs.serving.throttling import Throttling
from trimfleet.scheduler.jobs.tuning.devices import JobDevices

UNREACHABLE = "a is unreachable: not connected yet"


@pytest.mark.parametrize("tunes", [True, False])
@pytest.mark.parametrize(("connected_at", "said"), [(None, "starting the agent"), (1, UNREACHABLE)])
def test_only_a_lost_agent_is_called_unreachable_and_an_unfit_one_ends_the_wait(
    tunes, connected_at, said
):
    fleet = Fleet(SchedulerConfig(), None, None, (), closed=True)
    agent = fleet.agents["a"] = Agent("a", drained=False, connected_at=connected_at)

    async def turn_unfit(_):
        assert agent.connecting
        agent.description = SimpleNamespace(name="a", devices=["cpu0"])
        agent.state, agent.reason = DeviceState.UNFIT, "no compiler"

    fleet.change = turn_unfit
    journal = MagicMock(job=Job("id", "m", TuneSpec(Source("")), 0), doing=AsyncMock())
    wait = (
        JobDevices(fleet, journal).settle
        if tunes
        else Throttling(journal, fleet, MagicMock())._links
    )
    with pytest.raises(UnsuitableHostError, match="no compiler"):
        asyncio.run(wait())
    (call,) = journal.doing.call_args_list
    assert said in call.args[0]


def test_a_measurement_waits_for_the_gpu_of_an_agent_whose_cpu_has_connected():
    fleet = Fleet(SchedulerConfig(), None, None, (), closed=True)
    description = SimpleNamespace(name="a", devices=["cpu0", "gpu0"])
    agent = fleet.agents["a"] = Agent("a", False, description=description, links=[MagicMock()])
    gpu = MagicMock(tags={target_tag("cuda")}, device=MagicMock(threads=1), calls=0)
    fleet.summary, fleet.load_of = str, lambda link: 0

    async def connect(_):
        agent.links.append(gpu)
        fleet.links["a/gpu0"] = gpu

    fleet.change = connect
    assert asyncio.run(ready_links(fleet, MeasureCall({}, target="cuda"))) == [gpu]
    assert not agent.connecting
