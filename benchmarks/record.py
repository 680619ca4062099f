"""`python -m benchmarks.record` measures the recording `subspaces` here, with a real agent.

It has every candidate of a subspace of ResNet-18's and MobileNet's workloads.
"""

import contextlib
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from benchmarks import subspaces
from benchmarks.daemons import Daemon
from benchmarks.paths import RESULTS_DIR, model_path
from benchmarks.subspaces import Recorded, Recordings
from trimfleet.core.device import Device
from trimfleet.core.model import Analysis, Evaluation, Selection, Source
from trimfleet.core.space import Candidate, Task
from trimfleet.core.system.files import digest_of
from trimfleet.core.trial import Attempt, Conditions, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import agent_pb2_grpc, blobs_pb2_grpc
from trimfleet.scheduler.tuners.standings import Standings
from trimfleet.transport import channels
from trimfleet.transport.transfer import put_requests

HELD_OUT = {"resnet18": 13, "mobilenet_v1": 17}
_BATCH = 32
_PASSES, _FINALISTS, _TIMINGS = 5, 10, 3


def _shape(task: Task) -> object:
    return task.kind, *(v for k, v in sorted(task.arguments.items()) if k != "epilogue_steps")


class Recorder:
    def __init__(self, channel: Any) -> None:
        self._agent: Any = agent_pb2_grpc.AgentServiceStub(channel)
        self._blobs: Any = blobs_pb2_grpc.BlobServiceStub(channel)
        described = self._agent.Describe(pb.DescribeRequest(), wait_for_ready=True, timeout=60)
        self.device = parse(described.description.devices[0], Device)
        self._shapes: set[object] = set()

    def _analyzed(self, model: str) -> tuple[Source, Analysis]:
        path = model_path(model)
        self._blobs.PutBlob(put_requests(path, digest := digest_of(path)))
        request = message(pb.AnalyzeRequest, device=self.device.id, source=Source(digest))
        return Source(digest), parse(self._agent.Analyze(request).analysis, Analysis)

    def with_winners(self, model: str, trials: Sequence[Trial]) -> Evaluation:
        """The model made of these trials' winners, timed in turns with ONNX Runtime."""
        source, analysis = self._analyzed(model)
        winners = tuple(
            Standings.of(t for t in trials if t.candidate.workload == task.workload).best
            or task.space.fallback
            for task in analysis.tasks
        )
        what = {"source": source, "selections": [Selection(winners)], "deliver": True}
        request = message(pb.EvaluateRequest, device=self.device.id, **what)
        return parse(self._agent.Evaluate(request).evaluation, Evaluation)

    def new_tasks(self, model: str) -> tuple[list[Task], Conditions]:
        """Those with shapes that no model had before, in a seeded order."""
        analysis = self._analyzed(model)[1]
        tasks = {_shape(t): t for t in analysis.tasks if _shape(t) not in self._shapes}
        self._shapes.update(tasks)
        order = random.Random(model).sample(list(tasks.values()), len(tasks))
        return order, Conditions(self.device.threads, analysis.weight_bytes)

    def trials(self, attempts: list[Attempt]) -> list[Trial]:
        request = message(pb.MeasureRequest, device=self.device.id, batch=attempts)
        replies = self._agent.Measure(iter([request]))
        return [parse(reply.trial, Trial) for reply in replies if reply.attempt_id]

    def record(self, task: Task, candidates: Iterable[Candidate], how: Conditions) -> Recorded:
        """Each task is saved, so that a run that was cut short resumes."""
        name = f"{self.device.device_class()}-{task.workload}.json"
        saved, first = RESULTS_DIR / "record" / name, task.space.starts[0]
        if not saved.exists():
            others = {c.key: c for c in candidates if c != first}
            attempts = [Attempt(k, c, task.definition, how, rival=first) for k, c in others.items()]
            random.Random(0).shuffle(attempts)  # So that a noisy minute hits no one region.
            trials = self.trials([Attempt("first", first, task.definition, how)])
            for at in range(0, len(attempts), _BATCH):
                trials += self.trials(attempts[at : at + _BATCH])
            saved.parent.mkdir(parents=True, exist_ok=True)
            nameless = [replace(trial, agent="recorded") for trial in trials]
            saved.write_bytes(msgspec.json.encode(Recorded(task, nameless)))
            seconds = sum(trial.cost.cpu_s for trial in trials)
            print(f"{task.name}: {len(trials)} trials, {seconds:.0f} CPU s", file=sys.stderr)
        return msgspec.json.decode(saved.read_bytes(), type=Recorded)

    def _repeat_the_fastest(self, recorded: Recorded) -> None:
        timings, (first, *others) = recorded.timings(), recorded.trials
        fastest = sorted(timings, key=lambda key: statistics.median(timings[key]))[:_FINALISTS]
        attempts = [
            Attempt(key, t.candidate, recorded.task.definition, t.conditions, rival=first.candidate)
            for t in others
            if (key := t.candidate.key) in fastest and len(timings[key]) < _TIMINGS
        ]
        recorded.repeats += [replace(trial, agent="recorded") for trial in self.trials(attempts)]

    def subspaces(self) -> list[Recorded]:
        """The repeats go round all tasks, so that a candidate's timings are minutes apart."""
        tasks = list(self._exhaustively())
        for recorded in tasks * _PASSES:
            self._repeat_the_fastest(recorded)
        return tasks

    def _exhaustively(self) -> Iterator[Recorded]:
        for model, count in HELD_OUT.items():
            tasks, how = self.new_tasks(model)
            wide = [t for t in tasks if sum(map(subspaces.size_of, t.space.sketches)) >= 150]
            for task in wide[:count]:
                space = subspaces.subspace(task)
                yield self.record(replace(task, space=space), subspaces.everything(space), how)


@contextlib.contextmanager
def recording(isa: str = "") -> Iterator[Recorder]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "agent.toml")).write_text(f"isa = {json.dumps(isa)}")
        agent = Daemon(Path(folder), "agent", "agent", f"--config={config}").start()
        try:
            with channels.channel(agent.address, None) as channel:
                yield Recorder(channel)
        finally:
            agent.stop()


if __name__ == "__main__":
    with recording() as recorder:
        subspaces.write("subspaces", Recordings(recorder.device, recorder.subspaces()))
