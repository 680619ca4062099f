"""Chooses what goes from a cache that is over its limit: the least recently used entries."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trimfleet.core.system import seals
from trimfleet.core.system.files import PARTIAL

# A partial file that has not grown for so long was left by an agent that was killed.
_ABANDONED_S = 600


def _size(entry: os.DirEntry[str]) -> int:
    if not entry.is_dir():
        return entry.stat().st_size
    with os.scandir(entry) as inner:
        return sum(map(_size, inner))


def _entries(folders: Sequence[Path]) -> Iterator[tuple[int, int, str]]:
    """(second of last use, bytes, path), one at a time: there can be a million small kernels."""
    for folder in folders:
        with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
            for entry in entries:
                sealed = entry.path.removesuffix(seals.SUFFIX)
                if sealed != entry.path and os.path.lexists(sealed):  # It goes with its entry.
                    continue
                with contextlib.suppress(FileNotFoundError):
                    used_at = int(entry.stat().st_mtime)
                    if entry.name.startswith(PARTIAL) and time.time() - used_at < _ABANDONED_S:
                        continue
                    has_seal = os.path.lexists(entry.path + seals.SUFFIX)
                    yield used_at, _size(entry) + (seals.BYTES if has_seal else 0), sealed


def over_limit(
    folders: Sequence[Path], limit_bytes: int, is_pinned: Callable[[str], bool]
) -> Iterator[str]:
    """The paths of the entries to delete. Pinned ones count towards the limit, and stay."""
    excess, unpinned = -limit_bytes, Counter[int]()
    for used_at, size, path in _entries(folders):
        excess += size
        if not is_pinned(path):
            unpinned[used_at] += size
    if excess <= 0:
        return
    to_free = Counter[int]()
    for used_at in sorted(unpinned):
        to_free[used_at] = min(excess, unpinned[used_at])
        excess -= to_free[used_at]
    for used_at, size, path in _entries(folders):
        if to_free[used_at] > 0 and not is_pinned(path):
            to_free[used_at] -= size
            yield path
