"""Real daemons, small models and the store's rows, for the benchmarks of the fleet."""

import contextlib
import os
import sqlite3
import subprocess
import time
import uuid
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks.paths import TRIMFLEET
from trimfleet.client import Client


class Daemon:
    """Its descendants inherit a mark in their environment, by which even orphans are found."""

    def __init__(self, folder: Path, role: str, name: str, *flags: str) -> None:
        self.address, self.state = f"unix:{folder / name}.sock", folder / name
        self.log = folder / f"{name}.log"
        self._command = [
            TRIMFLEET,
            role,
            "--listen",
            self.address,
            "--state",
            str(self.state),
            *flags,
        ]
        # A variable that workers are given too.
        self._mark = f"{os.environ.get('LIBRARY_PATH', '')}:/no-such-folder-{uuid.uuid4().hex}"
        self.environment: dict[str, str] = {}
        self.process: subprocess.Popen[bytes]

    def start(self) -> "Daemon":
        environment = os.environ | self.environment | {"LIBRARY_PATH": self._mark}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=environment)
        return self

    def ready_client(self, agents: int, tls: Path | None = None) -> Client:
        """Of a scheduler, once it has so many agents."""
        while "event=serving" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.1)
        client = Client(self.address, tls)
        while sum(agent.state == "ready" for agent in client.agents()) < agents:
            time.sleep(0.5)
        return client

    def family(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("LIBRARY_PATH") == self._mark:
                    found.append(process)
        return found

    def signal_all(self, number: int) -> None:
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(60)

    def rss_mib(self) -> float:
        return float(psutil.Process(self.process.pid).memory_info().rss / 2**20)

    def rows(self, query: str) -> list[tuple[object, ...]]:
        """Of a scheduler's store."""
        path = self.state / "scheduler/trimfleet.db"
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database:
            return database.execute(query).fetchall()


def layers(path: Path, number: int, depth: int = 3) -> Path:
    """A chain of matmuls. No two numbers give a workload in common."""
    helper, random = onnx.helper, np.random.default_rng(number)
    widths = [48 + 16 * layer for layer in range(depth + 1)]
    weights = [
        onnx.numpy_helper.from_array(random.standard_normal(widths[n : n + 2], np.float32), f"w{n}")
        for n in range(depth)
    ]
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(depth)]
    first, last = (
        [helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, (20 + number, widths[n]))]
        for n in (0, depth)
    )
    graph = helper.make_graph(nodes, "layers", first, last, weights)
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]), path
    )
    return path
