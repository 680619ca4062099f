"""Which cores the server's threads may use.

gRPC's threads and the event loop hand each request to each other about ten times, and waking
another core costs more than their work. Python could not use a second core anyway. So they keep to
one, while the engine's threads and the models' own have all.
"""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence

import psutil

from trimfleet.core.errors import BadInputError


def keep_to(cores: Sequence[int]) -> None:
    """Call it before any thread starts: only later ones inherit the affinity."""
    allowed = os.sched_getaffinity(0)
    if not allowed.issuperset(cores):
        raise BadInputError(
            f"this process may not use core {min(set(cores) - allowed)}. `cores` lists cores by "
            f"their numbers, out of {','.join(map(str, sorted(allowed)))}."
        )
    os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def on_cores(cores: Collection[int]) -> Iterator[None]:
    """For the calling thread meanwhile, and for good for the threads that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def on_present_core() -> contextlib.AbstractContextManager[None]:
    """The system chose that one, so several servers on a host do not all take the same."""
    return on_cores({psutil.Process().cpu_num()})
