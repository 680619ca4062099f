"""A scheduler with teams and real certificates, and a replaying agent that delivers files."""

import asyncio
import json

from benchmarks.replay import ReplayAgent
from trimfleet.client import Budget, Client
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.history import Code
from trimfleet.core.manifest import LIBRARY, MANIFEST, WEIGHTS
from trimfleet.core.model import Performance, Selection
from trimfleet.core.system.files import digest_of
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.transport import authority
from trimfleet.transport.identity import Identity, Role


def certificate(site, role, name, team=""):
    folder, ca = site.folder / f"tls-{role}-{team}-{name}", site.folder / "ca"
    if not ca.exists():
        authority.create(ca, 1000)
    hosts = ["localhost"] * (role in ("agent", "scheduler"))
    authority.issue(ca, Identity(Role(role), name, team=team), hosts, 100, folder)
    return folder


def client_of(site, name, team="", role="user"):
    return Client(site.scheduler.address, certificate(site, role, name, team), patience_s=0)


class Delivering(ReplayAgent):
    """Each model gets files of its own. The trials of the `held` model wait."""

    held = None

    async def start(self, address, blobs, credentials):
        self._blobs = blobs
        return await super().start(address, blobs, credentials)

    async def measure(self, attempt):
        while self.held and attempt.candidate.workload.endswith(digest_of(self.held)[:12]):
            await asyncio.sleep(0.05)
        return await super().measure(attempt)

    async def Evaluate(self, request, context):
        answer = await super().Evaluate(request, context)
        if request.deliver:
            chosen = parse(request.selections[0], Selection).candidates
            kernels = [{"task": c.workload.partition("/")[0], "candidate": c.key} for c in chosen]
            manifest = json.dumps({"kernels": kernels, "of": request.source.blob})
            for name in (MANIFEST, LIBRARY, WEIGHTS):
                text = manifest if name == MANIFEST else f"{name} of {request.source.blob}"
                answer.evaluation.files[name] = self._blobs.add(text.encode())
        return answer

    async def ShowCode(self, request, context):
        return message(pb.ShowCodeResponse, code=Code("code"))

    async def Exercise(self, request, context):
        performance = Performance(
            agent="a", device_class="replay", latency_ms=1, p99_ms=1, per_second=1
        )
        return message(pb.ExerciseResponse, performance=performance)


def start(site, config="use_teams = true"):
    """Starts the agent and the scheduler, and returns the agent. `site.client` is an admin."""
    agent = site.replay("a", 0.001, Delivering, tls=certificate(site, "agent", "a"))
    restart(site, config)
    return agent


def restart(site, config):
    if hasattr(site, "scheduler"):
        site.scheduler.stop()
    head = certificate(site, "scheduler", "head")
    files = "\n".join(f'{kind} = "{head}/{kind}.pem"' for kind in ("ca", "cert", "key"))
    (site.folder / "deny").touch()
    site.start_scheduler("a", config=f'{config}\n[tls]\n{files}\ndeny = "deny"')
    site.client = client_of(site, "root", role="admin")
    site.await_state("a", "ready")


def tuned(client, model, trials=6, **settings):
    (job,) = client.submit(model, budget=Budget(trials=trials), **settings)
    assert (job := client.wait(job.id)).state == "done", job.failure
    return job


def error_of(call):
    try:
        call()
    except TrimfleetError as error:
        return error
    return None
