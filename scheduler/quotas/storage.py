"""Counts the bytes that a team has among the blobs, and holds its uploads to its limit."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trimfleet.core.errors import LimitError
from trimfleet.core.system.blobs import Blobs, blobs_in
from trimfleet.core.system.holds import HELD_S
from trimfleet.core.text.units import format_bytes
from trimfleet.proto.v1.blobs_pb2 import PutBlobRequest
from trimfleet.scheduler.data.teams import Teams
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.receipts import team_marks

# By then, the sweep has deleted an upload that no job needs.
_SWEPT_WITHIN_S = 2 * HELD_S


@dataclass(eq=False)
class Upload:
    """An upload on its way, and the team's others that have overlapped with it.

    `stored` has the sizes of the team's blobs at its start. `size` is the room that it has claimed.
    """

    team: str
    limit: int | None
    beside: list["Upload"]
    stored: Mapping[str, int] = field(default_factory=dict)
    digest: str = ""
    size: int = 0

    def _needed(self, uploads: Iterable["Upload"]) -> int:
        """A blob that is sent again needs no more room, unless several copies are on their way."""
        claimed: dict[str, int] = {}
        for upload in uploads:
            claimed[upload.digest] = claimed.get(upload.digest, 0) + upload.size
        more = (max(0, size - self.stored.get(digest, 0)) for digest, size in claimed.items())
        return sum(self.stored.values()) + sum(more)

    def _claim(self, size: int) -> None:
        if size <= self.size:
            return
        self.size = size
        if self.limit is None:
            return
        without = self._needed(self.beside)
        if self._needed([self, *self.beside]) > max(self.limit, without):
            self.size = 0
            raise _full(self.team, without, self.limit, f"an upload of {format_bytes(size)}")

    async def counted(
        self, requests: AsyncIterator[PutBlobRequest]
    ) -> AsyncIterator[PutBlobRequest]:
        """Passes the messages on while there is room, whatever size the first one has stated."""
        received = 0
        async for request in requests:
            self.digest, received = self.digest or request.digest, received + len(request.chunk)
            self._claim(max(received, request.size))
            yield request


def _full(team: str, used: int, limit: int, what: str) -> LimitError:
    return LimitError(
        f"team {team} stores {format_bytes(used)} of its {format_bytes(limit)} (`max_stored`), "
        f"which leaves no room for {what}. `trimfleet delete JOB` frees a job's files, and an "
        "upload that no job needs is deleted within two hours of its last use."
    )


class Storage:
    """The teams' bytes: the blobs that their jobs keep, and their uploads that are still on disk.

    An empty file in the blobs' subfolder `uploads` marks each upload as a team's, so the count
    outlives a restart, and a standby sees it. The sweep deletes a mark once its blob is gone.
    """

    def __init__(self, store: Store, blobs: Blobs, teams: Teams) -> None:
        self._store, self._blobs, self._teams = store, blobs, teams
        self._uploads: list[Upload] = []

    def _marks(self, team: str) -> Path:
        return team_marks(self._blobs.folder, team)

    def _sizes(self, digests: Iterable[str]) -> dict[str, int]:
        sizes = {}
        for digest in digests:
            with contextlib.suppress(FileNotFoundError):
                sizes[digest] = self._blobs.path(digest).stat().st_size
        return sizes

    def _uploaded(self, team: str) -> tuple[set[str], set[str]]:
        """The team's uploads, and the old ones among them."""
        uploaded, old, before = set[str](), set[str](), time.time() - _SWEPT_WITHIN_S
        for mark in blobs_in(self._marks(team)):
            with contextlib.suppress(FileNotFoundError):
                uploaded.add(mark.name)
                if mark.stat().st_mtime < before:
                    old.add(mark.name)
        return uploaded, old

    async def _stored(self, team: str, more: Collection[str] = ()) -> dict[str, int]:
        """Sizes by digest. An old upload that is only there for another team's job is left out."""
        uploaded, old = await asyncio.to_thread(self._uploaded, team)
        uploaded -= await self._store.job_blobs.needed(old)
        kept = await self._store.job_blobs.kept_by(team)
        return await asyncio.to_thread(self._sizes, uploaded | kept | set(more))

    async def used(self, team: str) -> int:
        return sum((await self._stored(team)).values())

    async def require_room(self, team: str, sources: Collection[str]) -> None:
        """For a new job. Delivered models may have taken the team over its limit."""
        limit = self._teams.named(team).max_stored
        if (
            limit is not None
            and (used := sum((await self._stored(team, sources)).values())) > limit
        ):
            raise _full(team, used, limit, "another job")

    @contextlib.asynccontextmanager
    async def uploading(self, team: str) -> AsyncIterator[Upload]:
        """Around an upload, whose messages must go through `Upload.counted`."""
        beside = [each for each in self._uploads if each.team == team]
        upload = Upload(team, self._teams.named(team).max_stored, beside)
        for other in beside:
            other.beside.append(upload)
        self._uploads.append(upload)
        try:
            if upload.limit is not None:
                upload.stored = await self._stored(team)
            yield upload
            if self._teams.in_use:
                self._marks(team).mkdir(0o700, parents=True, exist_ok=True)
                (self._marks(team) / upload.digest).touch()
        except BaseException:
            upload.size = 0
            raise
        finally:
            self._uploads.remove(upload)
            upload.beside, upload.stored = [], {}  # Or a chain of overlaps would keep them all.
