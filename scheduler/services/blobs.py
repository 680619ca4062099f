"""Who may use which blob. Every job shows its digests to every user, so a digest proves nothing.

A user may fetch, or name in a request, what they have uploaded and what any job has delivered.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from trimfleet.core.errors import DeniedError, NotFoundError
from trimfleet.core.system.blobs import Blobs
from trimfleet.proto.v1 import blobs_pb2 as pb
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.job_blobs import OUTPUTS, Use
from trimfleet.scheduler.store.receipts import Receipts
from trimfleet.transport.credentials import Guard
from trimfleet.transport.identity import Identity, Role
from trimfleet.transport.transfer import BlobService


class GuardedBlobService(BlobService):
    """The scheduler's blob service, which checks each caller's right to a blob."""

    def __init__(self, blobs: Blobs, max_bytes: int, store: Store, guard: Guard) -> None:
        super().__init__(blobs, max_bytes)
        self._store, self._caller, self._receipts = store, guard.caller, Receipts(blobs.folder)

    async def _forbidden(self, digests: Iterable[str], caller: Identity) -> set[str]:
        if caller.role is Role.ADMIN:
            return set()
        names = (self._blobs.path(digest).name for digest in digests)  # Refuses all but digests.
        left = {digest for digest in names if not self._receipts.has(digest, caller.name)}
        if left:
            left -= await self._store.job_blobs.among(left, OUTPUTS)
        if left:
            left -= await self._store.job_blobs.among(left, [Use.SOURCE], owner=caller.name)
        return left

    async def require_access(self, digests: Iterable[str], context: Any) -> None:
        for digest in sorted(await self._forbidden(digests, self._caller(context))):
            if not self._blobs.path(digest).exists():
                raise NotFoundError(f"there is no blob {digest}. Upload it first.")
            raise DeniedError(
                f"the blob {digest} is another user's. If you have that file, upload it first."
            )

    async def HasBlob(self, request: pb.HasBlobRequest, context: Any) -> pb.HasBlobResponse:
        there = await asyncio.to_thread(self._blobs.path(request.digest).exists)
        if not there or await self._forbidden([request.digest], self._caller(context)):
            return pb.HasBlobResponse(present=False)
        return await super().HasBlob(request, context)

    async def PutBlob(
        self, requests: AsyncIterator[pb.PutBlobRequest], context: Any
    ) -> pb.PutBlobResponse:
        digest, caller = await self.receive(requests), self._caller(context)
        if caller.role is not Role.ADMIN:
            self._receipts.add(digest, caller.name)
        return pb.PutBlobResponse()

    async def GetBlob(
        self, request: pb.GetBlobRequest, context: Any
    ) -> AsyncIterator[pb.GetBlobResponse]:
        await self.require_access([request.digest], context)
        async for response in super().GetBlob(request, context):
            yield response
