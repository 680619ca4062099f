"""The agent's blob service, which tells the cache of each transfer."""

from collections.abc import AsyncIterator
from typing import Any

from trimfleet.agent.cache import Cache
from trimfleet.proto.v1 import blobs_pb2 as pb
from trimfleet.transport.transfer import BlobService


class CachedBlobService(BlobService):
    """Serves the cache's blobs, and keeps those in transit from being trimmed."""

    def __init__(self, cache: Cache, max_bytes: int) -> None:
        super().__init__(cache.blobs, max_bytes)
        self._cache = cache

    async def HasBlob(self, request: pb.HasBlobRequest, context: Any) -> pb.HasBlobResponse:
        self._cache.await_call(request.digest)
        with self._cache.transferring():
            return await super().HasBlob(request, context)

    async def PutBlob(
        self, requests: AsyncIterator[pb.PutBlobRequest], context: Any
    ) -> pb.PutBlobResponse:
        with self._cache.transferring():
            digest = await self.receive(requests)
        self._cache.note_change(self._blobs.path(digest))
        self._cache.await_call(digest)
        return pb.PutBlobResponse()

    async def GetBlob(
        self, request: pb.GetBlobRequest, context: Any
    ) -> AsyncIterator[pb.GetBlobResponse]:
        with self._cache.transferring():
            async for response in super().GetBlob(request, context):
                yield response
        self._cache.taken(request.digest)
