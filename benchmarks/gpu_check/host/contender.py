"""A process that times work when it is asked to, so that several can take turns on one GPU.

Each has its own, because a fault spoils a process's CUDA context and torch may never start.
"""

import os
import select
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn, Protocol

import msgspec
import numpy as np
from msgspec import Struct

from benchmarks.gpu_check.networks import Floats


class Request(Struct):
    """Asks for the time of about `runs` runs of a layer, by its place, or else of the model.

    The first request for each makes it ready. The peer is told our own `copies` of a layer's
    weights, and the `launches` in our graph. With `save`, the model's output goes to that file.
    """

    layer: int | None = None
    runs: int = 1
    copies: int = 1
    launches: int = 1
    save: str = ""


class Answer(Struct):
    """The mean `seconds` of a run."""

    seconds: float = 0.0
    copies: int = 1
    launches: int = 1
    error: str = ""


class Work(Protocol):
    """A model or a layer that is ready to run."""

    copies: int
    launches: int

    def seconds(self, runs: int) -> float: ...

    def output(self) -> Floats: ...


def host_seconds(call: Callable[[], object], runs: int) -> float:
    """The clock for a CPU. As on a GPU, an untimed run goes first."""
    call()
    began = time.perf_counter()
    for _ in range(runs):
        call()
    return (time.perf_counter() - began) / runs


def serve(prepare: Callable[[Request], Work]) -> NoReturn:
    """It ends at its first error, which may have spoilt its context."""
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Libraries print.
    ready: dict[int | None, Work] = {}
    try:
        for line in sys.stdin:
            request = msgspec.json.decode(line, type=Request)
            if request.layer not in ready:
                ready[request.layer] = prepare(request)
            work = ready[request.layer]
            answer = Answer(work.seconds(request.runs), work.copies, work.launches)
            if request.save:
                np.save(request.save, work.output())
            answers.write(msgspec.json.encode(answer) + b"\n")
    except Exception as error:
        traceback.print_exc()
        said = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        answers.write(msgspec.json.encode(Answer(error=said)) + b"\n")
    os._exit(0)  # After a fault, freeing a tensor would abort.


class LostError(Exception):
    """A contender failed, or was `late`. It has been ended."""

    def __init__(self, text: str, *, late: bool = False) -> None:
        super().__init__(text)
        self.late = late


class Contender:
    """The other end of `serve`."""

    def __init__(self, command: list[str]) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)

    def ask(self, request: Request, patience_s: float) -> Answer:
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(msgspec.json.encode(request) + b"\n")
        except BrokenPipeError:
            self._lose(f"it ended with status {process.wait()}")
        if not select.select([process.stdout], [], [], patience_s)[0]:
            self._lose(f"it gave no answer in {patience_s:.0f} s", late=True)
        if not (line := process.stdout.readline()):
            self._lose(f"it ended with status {process.wait()}")
        answer = msgspec.json.decode(line, type=Answer)
        if answer.error:
            self._lose(answer.error)
        return answer

    def _lose(self, text: str, *, late: bool = False) -> NoReturn:
        self._process.kill()
        raise LostError(text, late=late)
