"""Host-wide locks on cores and GPUs. A timed run has its device alone; other steps share cores.

A core's lock is taken on its own folder in sysfs, and a GPU's is the name of an abstract socket.
Every user sees the same ones, nothing has to be created, and the kernel lets go when the holder
dies.
"""

import fcntl
import os
import socket
from collections.abc import Iterable

from trimfleet.core.system.host import SYSFS_CPU


def _open_pair(core: int) -> list[int]:
    """The core's turnstile and its lock. A host without sysfs has neither."""
    folder = SYSFS_CPU / f"cpu{core}"
    paths = [folder / "topology", folder] if (folder / "topology").is_dir() else []
    return [os.open(path, os.O_RDONLY) for path in paths]


class CoreLock:
    """A host-wide lock on some cores, shared or exclusive.

    Each core has a second lock, its turnstile. Whoever waits for a core holds the turnstile, so a
    busy neighbour cannot take the core back at once.
    """

    def __init__(self, cores: Iterable[int], *, exclusive: bool) -> None:
        self._mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        # In one order everywhere, which rules out deadlock.
        self._pairs = [pair for core in sorted(cores) if (pair := _open_pair(core))]
        self._held = 0

    def try_acquire(self) -> bool:
        """Never blocks; keeps what it got for the next try."""
        for turnstile, lock in self._pairs[self._held :]:
            try:
                fcntl.flock(turnstile, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(lock, self._mode | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            fcntl.flock(turnstile, fcntl.LOCK_UN)
            self._held += 1
        return True

    def release(self) -> None:
        for pair in self._pairs:
            for descriptor in pair:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)
        self._pairs = []


class GpuLock(CoreLock):
    """An exclusive lock on a GPU, with a shared one on the cores that launch its kernels."""

    def __init__(self, cores: Iterable[int], uuid: str) -> None:
        super().__init__(cores, exclusive=False)
        self._name, self._socket = f"\0trimfleet {uuid}", socket.socket(socket.AF_UNIX)

    def try_acquire(self) -> bool:
        try:
            if not self._socket.getsockname():
                self._socket.bind(self._name)
        except OSError:
            return False
        return super().try_acquire()

    def release(self) -> None:
        self._socket.close()
        super().release()
