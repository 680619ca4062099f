"""An agent's files. All can be made or sent again, so none is trusted and any may be deleted.

- A request names the entries that it uses through a `Hold`, which pins them against trimming.
- A step's answer counts only if all that it read still matches its digest when the step has
  ended. Only then is what it made sealed. See `Cache.checking`.
- Otherwise the damaged entries are deleted and the request starts again. See `Cache.use`.
"""

import asyncio
import contextlib
import hashlib
import importlib.util
import os
import shutil
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import structlog

from trimfleet.agent.trimming import over_limit
from trimfleet.agent.workers.environment import PLUGINS_VARIABLE
from trimfleet.core.errors import NotFoundError, UnsuitableHostError, as_expected
from trimfleet.core.system import seals
from trimfleet.core.system.blobs import Blobs, is_sound_blob
from trimfleet.core.system.files import key_of

T = TypeVar("T")
# Going through a full cache takes seconds, on the cores that are being timed, so trimming rests
# this many times as long as it took.
_TRIM_EVERY_S, _REST_PER_SECOND, _LONGEST_REST_S = 10, 100, 600
# Blobs wait at least this long for the call that they were sent or made for.
_TRANSIT_S = 10
_MOST_TRIES = 8

log = structlog.get_logger()


class DamageError(Exception):
    """Says that a file of the cache was damaged or deleted, so a step's answer is void."""


def _compiler_fingerprint() -> str:
    """Changes with the code that fills the cache, so an upgrade never meets stale entries."""
    spec = importlib.util.find_spec("trimfleet.compiler")
    assert spec is not None and spec.origin is not None
    digest = hashlib.sha256(os.environ.get(PLUGINS_VARIABLE, "").encode())
    folder = Path(spec.origin).parent
    for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.cuh")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass
class _Pin:
    """An entry in use. `changes` counts how often it was deleted or replaced meanwhile."""

    users: int = 0
    changes: int = 0
    making: asyncio.Lock = field(default_factory=asyncio.Lock)


class Cache:
    """The agent's folder of blobs and derived files, which is kept within a limit in bytes."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.blobs = Blobs(folder / "blobs")
        self.derived, self.scratch = folder / "derived", folder / "scratch"
        self._limit_bytes, self._fingerprint = limit_bytes, _compiler_fingerprint()
        self._pins: dict[str, _Pin] = {}
        self._pinning = threading.Lock()  # Trimming has a thread of its own.
        self._checking = asyncio.Lock()
        self._in_transit: dict[str, float] = {}  # By path, since when.
        self._transfers = 0
        # Children's temporary files have no seals. If this file is hit, they may have been too.
        self._canary, self._layouts = self.scratch / "canary", 0
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.mend_folders()

    def mend_folders(self) -> None:
        """Makes the folders again if something has deleted or emptied them."""
        folders = (self.blobs.folder, self.derived, self.scratch)
        if seals.is_sound(self._canary) and all(folder.is_dir() for folder in folders):
            return
        self._layouts += 1
        with contextlib.suppress(OSError):  # The step that needs them will say what is wrong.
            for folder in folders:
                folder.mkdir(0o700, parents=True, exist_ok=True)
        seals.write_sealed(self._canary, b"canary")

    def require_usable(self) -> None:
        self.mend_folders()
        for folder in (self.blobs.folder, self.derived, self.scratch):
            if not (folder.is_dir() and os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
                raise UnsuitableHostError(
                    f"cannot write to {folder}. Check its disk and its owner, or delete it."
                )

    def path_of(self, kind: str, *depends_on: object) -> Path:
        return self.derived / f"{key_of(self._fingerprint, *depends_on)}.{kind}"

    @contextlib.contextmanager
    def pinned(self, path: Path) -> Iterator[_Pin]:
        with self._pinning:
            pin = self._pins.setdefault(str(path), _Pin())
            pin.users += 1
        try:
            yield pin
        finally:
            with self._pinning:
                pin.users -= 1
                if not pin.users:
                    del self._pins[str(path)]

    def note_change(self, path: Path) -> None:
        """Steps that are using the entry may have read either version, and must be repeated."""
        if pin := self._pins.get(str(path)):
            pin.changes += 1

    def _move_out(self, path: Path) -> Path:
        """The first half of deleting an entry, after which nobody finds a part of it."""
        doomed = self.scratch / uuid.uuid4().hex
        with contextlib.suppress(OSError):
            seals.seal_path(path).unlink(missing_ok=True)
            if path.is_dir():
                path.rename(doomed)
            else:
                path.unlink()
        return doomed

    def discard(self, path: Path) -> None:
        if os.path.lexists(path):
            log.warning("damaged cache entry deleted", path=str(path))
        self.note_change(path)
        shutil.rmtree(self._move_out(path), ignore_errors=True)

    def _is_sound(self, path: Path) -> bool:
        return is_sound_blob(path) if path.parent == self.blobs.folder else seals.is_sound(path)

    def _damaged(self, paths: Sequence[Path]) -> list[Path]:
        return [path for path in paths if not self._is_sound(path)]

    @contextlib.contextmanager
    def checking(
        self, reads: Sequence[Path], result: Path | None
    ) -> Iterator[Callable[[str], Awaitable[None]]]:
        """Around a step. Yields the check to await when the step has ended, however it ended.

        The check takes the digest of what the step made, or "". It raises `DamageError` unless the
        step's answer counts. A step may read its own `result`, and makes it if it is missing.
        """

        async def counts(used: list[Path]) -> bool:
            def unchanged() -> bool:
                self.mend_folders()
                return self._layouts == layouts and all(pins[p].changes == seen[p] for p in used)

            if not unchanged():  # Another request has found the damage, and may be mending it.
                return False
            damaged = await asyncio.to_thread(self._damaged, used)
            for path in damaged:
                self.discard(path)
            return not damaged and unchanged()

        async def check(made: str) -> None:
            # In turns, so that a result is sealed before a later step that read it is checked.
            async with self._checking:
                used = [path for path in reads if path != result]
                if result and result in reads and not made and (had_result or result.exists()):
                    used.append(result)
                sound = await counts(used)
                # If two steps made it, the first one's was kept.
                if made and result and not seals.seal_path(result).exists():
                    if sound:
                        seals.seal(result, made)
                    else:
                        self.discard(result)
                if not sound:
                    raise DamageError

        self.mend_folders()
        with contextlib.ExitStack() as stack:
            pins = {path: stack.enter_context(self.pinned(path)) for path in reads}
            layouts, seen = self._layouts, {path: pin.changes for path, pin in pins.items()}
            had_result = bool(result and result.exists())
            yield check

    async def use(self, work: Callable[["Hold"], Awaitable[T]]) -> T:
        """Does a request's work, and repeats it if the cache was damaged under it."""
        for _ in range(_MOST_TRIES):
            self.mend_folders()
            try:
                with contextlib.ExitStack() as pins:
                    return await work(Hold(self, pins))
            except (DamageError, FileNotFoundError) as error:
                log.warning("repeating work after damage to the cache", cause=repr(error))
            except OSError as error:
                unusable = UnsuitableHostError(
                    f"cannot use {self.derived.parent}: {error}. Check its disk and its owner."
                )
                raise as_expected(error) or unusable from None
        raise UnsuitableHostError(
            f"files in {self.derived.parent} keep being damaged or deleted. Check its disk, and "
            "that no other program cleans it."
        )

    def await_call(self, digest: str) -> None:
        """Pins a blob between two calls: one that brings or makes it, and one that takes it."""
        with self._pinning:
            self._in_transit[str(self.blobs.path(digest))] = time.monotonic()

    def taken(self, digest: str) -> None:
        self._in_transit.pop(str(self.blobs.path(digest)), None)

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        """A model's first blobs must outlast the transfer of its others, however long that is."""
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1

    def _is_pinned(self, path: str) -> bool:
        return path in self._pins or path in self._in_transit

    def trim(self) -> None:
        folders = (self.blobs.folder, self.derived)
        for path in over_limit(folders, self._limit_bytes, self._is_pinned):
            with self._pinning:
                if self._is_pinned(path):
                    continue
                doomed = self._move_out(Path(path))
            shutil.rmtree(doomed, ignore_errors=True)

    async def keep_trimmed(self) -> None:
        while True:
            began = time.monotonic()
            if not self._transfers:
                waiting = self._in_transit.items()
                self._in_transit = {path: at for path, at in waiting if began - at < _TRANSIT_S}
            self.mend_folders()
            try:
                await asyncio.to_thread(self.trim)
            except OSError as error:
                log.warning("cannot trim the cache", error=str(error))
            rest_s = _REST_PER_SECOND * (time.monotonic() - began)
            await asyncio.sleep(min(max(_TRIM_EVERY_S, rest_s), _LONGEST_REST_S))


class Hold:
    """The entries that one request uses. They are pinned until it ends."""

    def __init__(self, cache: Cache, pins: contextlib.ExitStack) -> None:
        self._cache, self._pins = cache, pins

    def entry(self, kind: str, *depends_on: object) -> Path:
        """Where the thing is or would be; it counts as used now."""
        path = self._cache.path_of(kind, *depends_on)
        self._pins.enter_context(self._cache.pinned(path))
        with contextlib.suppress(OSError):
            os.utime(path)
        return path

    def blob(self, digest: str) -> Path:
        """The path of a blob, for a step to read."""
        path = self._cache.blobs.path(digest)
        self._pins.enter_context(self._cache.pinned(path))
        self._cache.taken(digest)
        try:
            os.utime(path)
        except FileNotFoundError:
            raise NotFoundError(f"there is no blob {digest}. Upload it first.") from None
        return path

    async def make(self, path: Path, making: Callable[[], Awaitable[T]]) -> T | None:
        """Unless the entry is sound, performs the step that makes it, and returns its answer."""
        with self._cache.pinned(path) as pin:
            async with pin.making:
                if await asyncio.to_thread(seals.is_sound, path):
                    return None
                self._cache.discard(path)
                try:
                    return await making()
                finally:
                    self._cache.note_change(path)
