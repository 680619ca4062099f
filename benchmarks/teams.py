"""Whether a team with two jobs gets its share of the devices beside a team with two hundred.

The scheduler, the certificates and the protocol are real. Device time is what the agents reported
and the store kept as the jobs' usage, from the small team's submission until the case ends.
"""

import asyncio
import contextlib
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.daemons import Daemon, layers
from benchmarks.replay import Recording, ReplayAgent
from trimfleet.client import Budget, Client, JobState
from trimfleet.core.cost import Cost
from trimfleet.core.model import Analysis
from trimfleet.core.space import PLAIN, Candidate, Knob, Sketch, Space, Task
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.text.config import Tls
from trimfleet.core.tune_spec import Search, StopRule
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.transport import authority
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.identity import Identity, Role

_JOBS = {"big": 200, "small": 2}
_REPLAYING_AGENTS, _TASKS = 4, 16
_TRIAL_S, _IMPORT_S, _EVALUATE_S = 0.2, 0.8, 0.4
_LOOK_EVERY_S = 0.2
_TOLERANCE, _LONGEST_WAIT_S = 0.1, 10


@dataclass(frozen=True)
class Case:
    """`weights` are the big team's and the small one's. Without any, teams are off."""

    weights: tuple[int, int] | None
    real_agent: bool = False
    seconds: float = 30


CASES = {
    "1:1": Case((1, 1)),
    "1:3": Case((1, 3)),
    "3:1": Case((3, 1)),
    "off": Case(None),
    "real-1:1": Case((1, 1), real_agent=True, seconds=60),
    "real-off": Case(None, real_agent=True, seconds=20),
}


class OccupiedAgent(ReplayAgent):
    """A replaying agent whose device is also taken up by imports and by the models' builds."""

    async def _occupy(self, response: Any, seconds: float) -> Any:
        async with self._device:
            await asyncio.sleep(seconds)
        response.MergeFrom(message(type(response), cost=Cost(wall_s=seconds, device_s=seconds)))
        return response

    async def Analyze(self, request: pb.AnalyzeRequest, context: Any) -> Any:
        return await self._occupy(await super().Analyze(request, context), _IMPORT_S)

    async def Evaluate(self, request: pb.EvaluateRequest, context: Any) -> Any:
        return await self._occupy(await super().Evaluate(request, context), _EVALUATE_S)


def _task(name: str) -> Task:
    sketch = Sketch("tiled", 1, (Knob("a", tuple(range(9))), Knob("b", tuple(range(9)))))
    start, fallback = Candidate(name, "tiled", 1, {"a": 4, "b": 4}), Candidate(name, PLAIN, 1)
    return Task(name, name, b"", "conv", 1, 1, 1, Space((sketch,), (start,), fallback))


def _issue(folder: Path, role: Role, name: str, team: str = "") -> Path:
    hosts = ["localhost"] if role in (Role.AGENT, Role.SCHEDULER) else []
    authority.issue(
        folder / "ca", Identity(role, name, team=team), hosts, 1, folder / f"tls-{name}"
    )
    return folder / f"tls-{name}"


def _config(case: Case) -> str:
    if case.weights is None:
        return ""
    teams = zip(_JOBS, case.weights, strict=True)
    tables = (f'[[teams]]\nname = "{name}"\nweight = {weight}\n' for name, weight in teams)
    return "use_teams = true\n" + "".join(tables)


def _device_s(admin: Client) -> dict[str, float]:
    jobs = list(admin.jobs())
    if ended := [job for job in jobs if job.team == "small" and job.state is not JobState.RUNNING]:
        raise RuntimeError(f"the small team ran out of work: {ended[0].failure or ended[0].state}")
    return {team: sum(j.usage.agents.device_s for j in jobs if j.team == team) for team in _JOBS}


def drive(scheduler: Daemon, folder: Path, case: Case, devices: int) -> harness.Figures:
    endless = {"search": Search("random", stop=StopRule.BUDGET), "budget": Budget(time_s=3600)}
    with contextlib.ExitStack() as stack:
        admin = scheduler.ready_client(devices, _issue(folder, Role.ADMIN, "root"))
        stack.enter_context(admin)
        big, small = (
            stack.enter_context(Client(scheduler.address, _issue(folder, Role.USER, team, team)))
            for team in _JOBS
        )
        models = [layers(folder / f"{n}.onnx", n, depth=3) for n in range(sum(_JOBS.values()))]
        for model in models[: _JOBS["big"]]:
            big.submit(model, **endless)
        before, began, first_s = _device_s(admin), time.monotonic(), None
        jobs = [small.submit(model, **endless)[0] for model in models[_JOBS["big"] :]]
        while (wall_s := time.monotonic() - began) < case.seconds:
            if first_s is None and any(small.get(job.id).progress.trials for job in jobs):
                first_s = time.monotonic() - began
            time.sleep(_LOOK_EVERY_S)
        used = {team: seconds - before[team] for team, seconds in _device_s(admin).items()}
    weights = dict(zip(_JOBS, case.weights or (1, 1), strict=True))
    due = {team: weight / sum(weights.values()) for team, weight in weights.items()}
    got = {team: seconds / sum(used.values()) for team, seconds in used.items()}
    error = max(abs(got[team] / due[team] - 1) for team in _JOBS)
    return {
        "small_due": due["small"],
        "small_share": got["small"],
        "worst_error": error,
        "first_trial_s": first_s or f"over {case.seconds:g}",
        "utilisation": sum(used.values()) / (devices * wall_s),
        "met": error < _TOLERANCE and first_s is not None and first_s < _LONGEST_WAIT_S,
    }


async def _start_agents(stack: contextlib.AsyncExitStack, folder: Path, case: Case) -> list[str]:
    """Returns their addresses."""
    tls = _issue(folder, Role.AGENT, "worker")
    if case.real_agent:
        agent = Daemon(folder, "agent", "agent", f"--tls={tls}").start()
        stack.callback(agent.kill)
        stack.callback(agent.signal_all, signal.SIGKILL)  # Its queue may take minutes to drain.
        return [agent.address]
    recording = Recording(Analysis(tuple(_task(f"task{n}") for n in range(_TASKS)), 0), {})
    addresses = [f"unix:{folder}/agent{number}" for number in range(_REPLAYING_AGENTS)]
    for address in addresses:
        replaying, credentials = (
            OccupiedAgent(address, recording, _TRIAL_S),
            Credentials(Tls.in_folder(tls)),
        )
        server = await replaying.start(address, Blobs(folder / "blobs"), credentials)
        stack.push_async_callback(server.stop, None)
    return addresses


async def measure(case: Case) -> harness.Figures:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        authority.create(folder / "ca", 2)
        (folder / "scheduler.toml").write_text(_config(case))
        addresses = await _start_agents(stack, folder, case)
        flags = [f"--agent={address}" for address in addresses]
        flags += [f"--config={folder}/scheduler.toml", "--http=off"]
        flags.append(f"--tls={_issue(folder, Role.SCHEDULER, 'head')}")
        scheduler = Daemon(folder, "scheduler", "scheduler", *flags).start()
        stack.callback(scheduler.kill)
        return await asyncio.to_thread(drive, scheduler, folder, case, len(addresses))


if __name__ == "__main__":
    harness.report(
        harness.run_cases("teams", CASES, lambda name: asyncio.run(measure(CASES[name])))
    )
