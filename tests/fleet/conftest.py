import asyncio
import json
import re
import signal
import tempfile
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.daemons import Daemon, layers
from benchmarks.replay import Recording, ReplayAgent
from support.processes import eventually
from trimfleet.client import Client
from trimfleet.core.model import Analysis
from trimfleet.core.space import PLAIN, Candidate, Knob, Sketch, Space, Task
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.text.config import Tls
from trimfleet.transport.credentials import Credentials


def made_up_task(name):
    sketch = Sketch("tiled", 1, (Knob("a", tuple(range(9))), Knob("b", tuple(range(9)))))
    space = Space(
        (sketch,), (Candidate(name, "tiled", 1, {"a": 4, "b": 4}),), Candidate(name, PLAIN, 1)
    )
    return Task(name, name, b"", "conv", 1, 1, 1, space)


RECORDING = Recording(Analysis(tuple(map(made_up_task, "xyz")), 0), {})


class Site:
    """Real daemons, and replaying agents in a thread of this process, all on Unix sockets."""

    def __init__(self, folder):
        self.folder, self._daemons, self._servers, self._models = folder, [], {}, 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def daemon(self, role, name, *flags, config="", env=None):
        (self.folder / f"{name}.toml").write_text(config)
        made = Daemon(
            self.folder, role, name, f"--config={self.folder}/{name}.toml", *map(str, flags)
        )
        made.environment = env or {}
        made.log.unlink(missing_ok=True)  # An earlier daemon of this name has said "serving".
        self._daemons.append(made.start())
        up = re.compile('event=serving|event="standing by"')
        eventually(lambda: up.search(made.log.read_text()) or made.process.poll() is not None)
        assert made.process.poll() is None, made.log.read_text()
        return made

    def start_scheduler(self, *agents, config="", tls=None):
        flags = [f"--agent=unix:{self.folder}/{name}.sock" for name in agents]
        self.scheduler = self.daemon(
            "scheduler", "scheduler", *flags, *(["--tls", tls] if tls else []), config=config
        )
        self.client = Client(self.scheduler.address)
        if not tls and "[tls]" not in config:
            self.client.agents()  # Only a client that has had an answer waits through a restart.
        return self.client

    def agent(self, name, *flags, **options):
        return self.daemon(
            "agent", name, "--name", name, "--scheduler", self.scheduler.address, *flags, **options
        )

    def in_loop(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def replay(self, name, trial_s=0.01, kind=ReplayAgent, tls=None, **described):
        agent = kind(name, RECORDING, trial_s)
        agent.description = replace(agent.description, **described)
        blobs = Blobs(self.folder / f"{name}-blobs")
        options = {"credentials": Credentials(Tls.in_folder(tls))} if tls else {}
        address = f"unix:{self.folder}/{name}.sock"
        self._servers[name] = self.in_loop(agent.start(address, blobs, **options))
        return agent

    async def unplug(self, name):
        await self._servers.pop(name).stop(None)

    def model(self):
        self._models += 1
        return layers(self.folder / f"model{self._models}.onnx", self._models, depth=2)

    def status(self, name):
        return next(
            (a for a in self.client.agents() if name in (a.name, Path(a.address).stem)), None
        )

    def await_state(self, name, state):
        return eventually(lambda: (found := self.status(name)) and found.state == state and found)

    def trials(self, job):
        rows = self.scheduler.rows(
            f"select body from trials where job_id = '{job.id}' order by number"
        )
        return [json.loads(body) for (body,) in rows]

    def close(self):
        for daemon in self._daemons:
            daemon.signal_all(signal.SIGKILL)
            daemon.process.wait()
        for name in list(self._servers):
            self.in_loop(self.unplug(name))
        for daemon in self._daemons:
            assert "Traceback" not in (log := daemon.log.read_text()), log.replace("\\n", "\n")


@pytest.fixture
def site():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Short enough for a socket's path.
        made = Site(Path(folder))
        yield made
        made.close()
