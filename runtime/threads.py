"""Sizes TVM's thread pool, of which each calling thread has its own.

Left alone, the pool takes half of the machine's CPUs and pins them from CPU 0, whatever the
process's affinity and quota.
"""

import os
import threading

import tvm

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.system.host import usable_threads

_ONE_CORE_EACH, _SHARE_ALL_CORES = -2, -3
_pool = threading.local()


def use_threads(count: int) -> None:
    """Sets the calling thread's pool to `count` threads. It is cheap if that is already so."""
    wanted = (os.getpid(), count)
    current = getattr(_pool, "setting", None)
    if current == wanted:
        return
    if current is not None and current[0] != wanted[0]:
        raise TrimfleetError(
            "this thread ran a model before the process forked, and TVM's thread pool did not "
            "survive that. Run models only after forking, or from a new thread."
        )
    configure = tvm.get_global_func("runtime.config_threadpool")
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    if current is None:
        # The first call fixes the pool's size for good; later ones choose how many threads work.
        configure(_SHARE_ALL_CORES, count, cores[: max(count, usable_threads())])
    # Pinning helps only when no core is spare; otherwise every process would pick the same ones.
    configure(_ONE_CORE_EACH if count == len(cores) else _SHARE_ALL_CORES, count, cores)
    _pool.setting = wanted
