"""Moves blobs in chunks: the service that both daemons offer, and its callers."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import grpc

from trimfleet.core.blobs import CHUNK_BYTES, Blobs, verified_write
from trimfleet.core.errors import BadInputError, LimitError
from trimfleet.core.units import format_bytes
from trimfleet.proto.v1 import blobs_pb2 as pb
from trimfleet.proto.v1 import blobs_pb2_grpc


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def put_requests(path: Path, digest: str) -> Iterator[pb.PutBlobRequest]:
    yield pb.PutBlobRequest(digest=digest, size=path.stat().st_size)
    for chunk in chunks(path):
        yield pb.PutBlobRequest(chunk=chunk)


class BlobService(blobs_pb2_grpc.BlobServiceServicer):
    def __init__(self, blobs: Blobs, max_bytes: int) -> None:
        self._blobs, self._max_bytes = blobs, max_bytes

    def _admit(self, size: int) -> None:
        if size > self._max_bytes:
            raise LimitError(
                f"the upload is over the limit of {format_bytes(self._max_bytes)}, which "
                "`max_upload` in the daemon's config sets"
            )

    async def HasBlob(self, request: pb.HasBlobRequest, context: Any) -> pb.HasBlobResponse:
        return pb.HasBlobResponse(present=self._blobs.has(request.digest))

    async def PutBlob(
        self, requests: AsyncIterator[pb.PutBlobRequest], context: Any
    ) -> pb.PutBlobResponse:
        first = await anext(requests, None)
        if first is None:
            raise BadInputError("an upload needs at least one message, with the digest")
        with verified_write(self._blobs.path(first.digest), first.digest) as write:
            size = len(first.chunk)
            self._admit(max(size, first.size))
            write(first.chunk)
            async for request in requests:
                size += len(request.chunk)
                self._admit(size)
                write(request.chunk)
        return pb.PutBlobResponse()

    async def GetBlob(
        self, request: pb.GetBlobRequest, context: Any
    ) -> AsyncIterator[pb.GetBlobResponse]:
        for chunk in chunks(self._blobs.existing(request.digest)):
            yield pb.GetBlobResponse(chunk=chunk)


class RemoteBlobs:
    """Another daemon's blobs."""

    def __init__(self, channel: Any) -> None:
        self._stub: Any = blobs_pb2_grpc.BlobServiceStub(channel)
        self._sending = asyncio.Lock()

    async def push(self, blobs: Blobs, digest: str) -> bool:
        """Returns whether it had to be sent."""
        async with self._sending:
            if (await self._stub.HasBlob(pb.HasBlobRequest(digest=digest))).present:
                return False
            try:
                await self._stub.PutBlob(put_requests(blobs.existing(digest), digest))
            except grpc.RpcError:
                await asyncio.to_thread(blobs.discard_if_damaged, digest)
                raise
            return True

    async def pull(self, blobs: Blobs, digest: str) -> None:
        if not blobs.has(digest):
            with verified_write(blobs.path(digest), digest) as write:
                async for response in self._stub.GetBlob(pb.GetBlobRequest(digest=digest)):
                    write(response.chunk)
