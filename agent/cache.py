"""An agent's files. All can be made or sent again, so the least recently used may go."""

import asyncio
import contextlib
import hashlib
import importlib.util
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trimfleet.agent.workers.environment import PLUGINS_VARIABLE
from trimfleet.core.blobs import Blobs
from trimfleet.core.files import key_of

# Going through a full cache takes seconds, on the cores that are being timed, so trimming rests
# this many times as long as it took.
_TRIM_EVERY_S, _REST_PER_SECOND = 10, 100
# An entry this fresh may belong to a step that is running, so the limit yields to it.
_SPARED_S = 600


def _compiler_fingerprint() -> str:
    """Changes with the code that fills the cache, so an upgrade never meets stale entries."""
    spec = importlib.util.find_spec("trimfleet.compiler")
    assert spec is not None and spec.origin is not None
    digest = hashlib.sha256(os.environ.get(PLUGINS_VARIABLE, "").encode())
    for path in sorted(Path(spec.origin).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _size(entry: os.DirEntry[str]) -> int:
    if not entry.is_dir():
        return entry.stat().st_size
    with os.scandir(entry) as inner:
        return sum(map(_size, inner))


class Cache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.blobs = Blobs(folder / "blobs")
        self.derived, self.scratch = folder / "derived", folder / "scratch"
        self._limit_bytes, self._fingerprint = limit_bytes, _compiler_fingerprint()
        shutil.rmtree(self.scratch, ignore_errors=True)
        for made in (self.derived, self.scratch):
            made.mkdir(exist_ok=True)

    def entry(self, kind: str, *depends_on: object) -> Path:
        """Where the thing is or would be; it counts as used now."""
        path = self.derived / f"{key_of(self._fingerprint, *depends_on)}.{kind}"
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
        return path

    def _entries(self) -> Iterator[tuple[float, int, str]]:
        """(last use, bytes, path), one at a time: there can be a million small kernels."""
        for folder in (self.blobs.folder, self.derived):
            with os.scandir(folder) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        yield entry.stat().st_mtime, _size(entry), entry.path

    def _excess(self) -> Counter[float]:
        """How many bytes must go, by the minute of their last use."""
        held: Counter[float] = Counter()
        for used_at, size, _ in self._entries():
            held[used_at // 60] += size
        left, excess = held.total() - self._limit_bytes, Counter[float]()
        for minute in sorted(held):
            excess[minute] = min(left, held[minute])
            left -= excess[minute]
        return +excess

    def trim(self) -> None:
        if not (excess := self._excess()):
            return
        for used_at, size, name in self._entries():
            if excess[used_at // 60] > 0 and used_at < time.time() - _SPARED_S:
                excess[used_at // 60] -= size
                with contextlib.suppress(FileNotFoundError):
                    # Renamed first, so that nobody finds half a folder.
                    doomed = Path(name).rename(self.scratch / Path(name).name)
                    shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()

    async def keep_trimmed(self) -> None:
        while True:
            began = time.monotonic()
            await asyncio.to_thread(self.trim)
            rest_s = _REST_PER_SECOND * (time.monotonic() - began)
            await asyncio.sleep(min(max(_TRIM_EVERY_S, rest_s), _SPARED_S))
