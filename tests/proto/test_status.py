import asyncio

import pytest

from trimfleet.core.errors import UnavailableError
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import agent_pb2, agent_pb2_grpc
from trimfleet.transport import channels


def test_a_call_on_a_channel_that_has_just_closed_is_a_lost_peer(tmp_path):
    async def late_call():
        async with channels.async_channel(f"unix:{tmp_path}/a", None, "") as channel:
            stub = agent_pb2_grpc.AgentServiceStub(channel)
        with translated("the agent"):
            await stub.Describe(agent_pb2.DescribeRequest())

    with pytest.raises(UnavailableError, match="the agent: Channel is closed"):
        asyncio.run(late_call())
