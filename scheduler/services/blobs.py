"""Who may use which blob. A job shows its digests to other users, so a digest proves nothing.

A user may fetch, or name in a request, what they have uploaded, the sources of their own jobs, and
what any job that they can see has delivered.
"""

from collections.abc import AsyncIterator, Collection, Iterable
from typing import Any

from trimfleet.core.errors import DeniedError, NotFoundError
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.teams import team_or_own
from trimfleet.proto.v1 import blobs_pb2 as pb
from trimfleet.scheduler.quotas.storage import Storage
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.job_blobs import OUTPUTS, Use
from trimfleet.scheduler.store.receipts import Receipts, uploader
from trimfleet.transport.credentials import Guard
from trimfleet.transport.identity import Identity, Role
from trimfleet.transport.transfer import BlobService


class GuardedBlobService(BlobService):
    """The scheduler's blob service, which checks each caller's right to a blob."""

    def __init__(
        self, blobs: Blobs, max_bytes: int, store: Store, guard: Guard, storage: Storage
    ) -> None:
        super().__init__(blobs, max_bytes)
        self._storage = storage
        self._store, self._caller, self._receipts = store, guard.caller, Receipts(blobs.folder)

    async def _forbidden(self, digests: Iterable[str], caller: Identity) -> set[str]:
        if caller.role is Role.ADMIN:
            return set()
        names = (self._blobs.path(digest).name for digest in digests)  # Refuses all but digests.
        # The bare name is on the receipts from before they had a team.
        uploaders = {uploader(caller.name, caller.team), caller.name}
        left = {d for d in names if not any(self._receipts.has(d, each) for each in uploaders)}
        job_blobs, visible = self._store.job_blobs, self._store.teams.visible_to(caller)
        if left:
            left -= await job_blobs.among(left, OUTPUTS, visible)
        if left:
            left -= await job_blobs.among(left, [Use.SOURCE], visible, owner=caller.name)
        return left

    async def require_access(self, digests: Iterable[str], context: Any) -> None:
        for digest in sorted(await self._forbidden(digests, self._caller(context))):
            # With teams, that a blob exists would tell what another team works on.
            if self._store.teams.in_use or not self._blobs.path(digest).exists():
                raise NotFoundError(f"there is no blob {digest}. Upload it first.")
            raise DeniedError(
                f"the blob {digest} is another user's. If you have that file, upload it first."
            )

    def _hold(self, digest: str, caller: Identity) -> None:
        """Keeps a blob for the caller's next request, though a job that has it is deleted."""
        self._blobs.holds.add(uploader(caller.name, caller.team), self._blobs.path(digest).name)

    def release(self, digests: Collection[str], caller: Identity) -> None:
        """The request for which the caller uploaded these has been carried out."""
        self._blobs.holds.release(uploader(caller.name, caller.team), digests)

    async def HasBlob(self, request: pb.HasBlobRequest, context: Any) -> pb.HasBlobResponse:
        if await self._forbidden([request.digest], self._caller(context)):
            return pb.HasBlobResponse(present=False)
        self._hold(request.digest, self._caller(context))
        return await super().HasBlob(request, context)

    async def PutBlob(
        self, requests: AsyncIterator[pb.PutBlobRequest], context: Any
    ) -> pb.PutBlobResponse:
        caller = self._caller(context)
        async with self._storage.uploading(team_or_own(caller.team, caller.name)) as upload:
            digest = await self.receive(upload.counted(requests))
            self._hold(digest, caller)
        if caller.role is not Role.ADMIN:
            self._receipts.add(digest, uploader(caller.name, caller.team))
        return pb.PutBlobResponse()

    async def GetBlob(
        self, request: pb.GetBlobRequest, context: Any
    ) -> AsyncIterator[pb.GetBlobResponse]:
        await self.require_access([request.digest], context)
        async for response in super().GetBlob(request, context):
            yield response
