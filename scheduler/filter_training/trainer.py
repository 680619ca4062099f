"""The process that trains: a Request on standard input, an Answer on standard output.

torch takes seconds to load and hundreds of megabytes, which the scheduler itself never pays.
"""

import ctypes
import os
import signal
import sys
import time

import msgspec

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.system.locks import CoreLock
from trimfleet.filter.features import Example
from trimfleet.filter.network import Network

_PR_SET_PDEATHSIG, _LOOK_EVERY_S = 1, 0.005


class Request(msgspec.Struct):
    """What to train on. `earlier` is the network to go on from, if any."""

    mode: FilterMode
    examples: list[Example]
    earlier: bytes | None


class Answer(msgspec.Struct):
    """Either a network, or the reason and the message of an error."""

    weights: bytes = b""
    trials: int = 0
    loss: float = 0.0
    before: float | None = None
    reason: str = ""
    problem: str = ""


class _CoreShare:
    """Shares the cores as a build does, so that training never runs beside a timed run."""

    def __init__(self) -> None:
        self._lock = CoreLock((), exclusive=False)

    def give_way(self) -> None:
        self._lock.release()
        self._lock = CoreLock(os.sched_getaffinity(0), exclusive=False)
        while not self._lock.try_acquire():
            time.sleep(_LOOK_EVERY_S)


def _carry_out(request: Request, cores: _CoreShare) -> Answer:
    try:
        from trimfleet.filter.training import train

        earlier = Network.from_bytes(request.earlier) if request.earlier else None
        made = train(request.mode, request.examples, earlier, cores.give_way)
    except ModuleNotFoundError as error:
        return Answer(problem=f"training needs {error.name}. Install it beside the scheduler.")
    except TrimfleetError as error:
        return Answer(reason=error.reason, problem=str(error))
    return Answer(made.network.to_bytes(), made.trials, made.loss, made.before)


if __name__ == "__main__":
    # A scheduler that died before this line has left the request unfinished, which ends us too.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    message, own_cores = sys.stdin.buffer.read(), _CoreShare()
    own_cores.give_way()
    answer = _carry_out(msgspec.msgpack.decode(message, type=Request), own_cores)
    sys.stdout.buffer.write(msgspec.msgpack.encode(answer))
    sys.stdout.flush()
    os._exit(0)  # Unloading torch would take another half second.
