"""An agent's memory: idle, and over many real builds."""

import itertools
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import harness
from benchmarks.daemons import Daemon, layers
from trimfleet.core.model import Analysis, Source
from trimfleet.core.space import Candidate
from trimfleet.core.system.files import digest_of
from trimfleet.core.text.config import Tls
from trimfleet.core.trial import Attempt, Conditions
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import agent_pb2_grpc, blobs_pb2_grpc, types_pb2
from trimfleet.transport import authority, channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.identity import Identity, Role
from trimfleet.transport.transfer import put_requests

BUILDS, STAGES = 2000, 4


def _attempts(analysis: Analysis) -> list[Attempt]:
    """Every candidate of every task once, in a seeded order, so that no build is a cached one."""
    attempts = []
    for task in analysis.tasks:
        sketch = task.space.sketches[0]
        for values in itertools.product(*(knob.values for knob in sketch.knobs)):
            knobs = {knob.name: value for knob, value in zip(sketch.knobs, values, strict=True)}
            candidate = Candidate(task.workload, sketch.name, sketch.version, knobs)
            attempts.append(Attempt("", candidate, task.definition, Conditions(0)))
    random.Random(0).shuffle(attempts)
    return attempts


def _memory(agent: Daemon, when: str) -> harness.Figures:
    (server,) = psutil.Process(agent.process.pid).children()
    return {
        f"daemon_mib_{when}": agent.rss_mib(),
        f"fork_server_mib_{when}": server.memory_info().rss / 2**20,
    }


def measure(agent: Daemon, folder: Path) -> harness.Figures:
    with channels.channel(agent.address, Credentials(Tls.in_folder(folder / "admin"))) as channel:
        stub: Any = agent_pb2_grpc.AgentServiceStub(channel)
        stub.Describe(pb.DescribeRequest(), wait_for_ready=True, timeout=60)
        time.sleep(2)
        figures, model = _memory(agent, "idle"), layers(folder / "model.onnx", 0)
        blobs_pb2_grpc.BlobServiceStub(channel).PutBlob(put_requests(model, digest_of(model)))
        request = message(pb.AnalyzeRequest, device="cpu0", source=Source(digest_of(model)))
        attempts = iter(_attempts(parse(stub.Analyze(request).analysis, Analysis)))

        def build_one(_: int) -> None:
            while (
                stub.Build(message(pb.BuildRequest, device="cpu0", attempt=next(attempts))).outcome
                != types_pb2.OUTCOME_OK
            ):
                pass  # A declined candidate is no build.

        with ThreadPoolExecutor(2 * harness.THREADS) as pool:
            for stage in range(1, STAGES + 1):
                list(pool.map(build_one, range(BUILDS // STAGES)))
                figures |= _memory(agent, f"after_{stage * BUILDS // STAGES}")
    return dict(sorted(figures.items(), key=lambda item: item[0][0]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        authority.create(work / "ca", 1000)
        authority.issue(work / "ca", Identity(Role.AGENT, "a"), ["localhost"], 100, work / "tls")
        authority.issue(work / "ca", Identity(Role.ADMIN, "b"), [], 100, work / "admin")
        daemon = Daemon(work, "agent", "agent", "--tls", str(work / "tls")).start()
        try:
            harness.report({"agent": measure(daemon, work)})
        finally:
            daemon.stop()
