"""A real agent that has imported one matmul, and also has the faulty sketch."""

import contextlib
import os
import subprocess
import sys
import tempfile

import psutil

from support import models
from support.faults import FAULTS
from support.processes import with_plugin
from trimfleet.core.model import Analysis, Source
from trimfleet.core.space import Candidate
from trimfleet.core.system.files import digest_of
from trimfleet.core.trial import Attempt, Conditions, Limits, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import agent_pb2_grpc, blobs_pb2_grpc
from trimfleet.transport import channels
from trimfleet.transport.transfer import put_requests


class Agent:
    def __init__(self, process, channel, model):
        self.model, self.cache = model, model.parent / "agent/cache"
        self.process, self.stub = (
            psutil.Process(process.pid),
            agent_pb2_grpc.AgentServiceStub(channel),
        )
        self.blobs = blobs_pb2_grpc.BlobServiceStub(channel)
        self.upload()
        request = message(pb.AnalyzeRequest, device="cpu0", source=Source(digest_of(model)))
        (self.task,) = parse(self.stub.Analyze(request).analysis, Analysis).tasks
        self.good = self.task.space.starts[0]

    def upload(self, path=None):
        path = path or self.model
        self.blobs.PutBlob(put_requests(path, digest_of(path)))

    def faulty(self, fault):
        return Candidate(self.task.workload, "faulty", 1, {"fault": FAULTS.index(fault), "copy": 0})

    def start(self, candidates, limits, rival=None):
        batch = [
            Attempt(str(i), candidate, self.task.definition, Conditions(1), limits, rival)
            for i, candidate in enumerate(candidates)
        ]
        return self.stub.Measure(iter([message(pb.MeasureRequest, device="cpu0", batch=batch)]))

    def trials(self, call):
        answers = sorted((r for r in call if r.HasField("trial")), key=lambda r: int(r.attempt_id))
        return [parse(answer.trial, Trial) for answer in answers]

    def measure(self, candidates, limits=None, rival=None):
        return self.trials(self.start(candidates, limits or Limits(), rival))

    def workers(self):
        return [child for server in self.process.children() for child in server.children()]


@contextlib.contextmanager
def running_agent(folder, *config, **environment):
    address = f"unix:{tempfile.mkdtemp()}/agent"
    command = [sys.executable, "-P", "-m", "trimfleet.agent", address, folder, *config]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | with_plugin("faulty_sketches") | environment
    with subprocess.Popen(command, env=environment, **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        with channels.channel(address) as channel:
            yield Agent(process, channel, models.one_matmul(folder / "m.onnx"))
