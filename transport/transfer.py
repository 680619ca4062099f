"""Moves blobs in chunks: the service that both daemons offer, and its callers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import grpc

from trimfleet.core.errors import BadInputError, LimitError, NotFoundError, UnavailableError
from trimfleet.core.system.blobs import CHUNK_BYTES, Blobs
from trimfleet.core.text.units import format_bytes
from trimfleet.proto.v1 import blobs_pb2 as pb
from trimfleet.proto.v1 import blobs_pb2_grpc


def chunks(path: Path) -> Iterator[bytes]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise NotFoundError(f"the blob {path.name} has just been deleted") from None
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def put_requests(path: Path, digest: str) -> Iterator[pb.PutBlobRequest]:
    """The messages that upload a file.

    If the file cannot be read, the upload ends short, and its receiver refuses it.
    """
    with contextlib.suppress(OSError, NotFoundError):
        yield pb.PutBlobRequest(digest=digest, size=path.stat().st_size)
        for chunk in chunks(path):
            yield pb.PutBlobRequest(chunk=chunk)


class BlobService(blobs_pb2_grpc.BlobServiceServicer):
    """The gRPC service for uploading and downloading blobs."""

    def __init__(self, blobs: Blobs, max_bytes: int) -> None:
        self._blobs, self._max_bytes = blobs, max_bytes

    def _admit(self, size: int) -> None:
        if size > self._max_bytes:
            raise LimitError(
                f"the upload is over the limit of {format_bytes(self._max_bytes)}, which "
                "`max_upload` in the daemon's config sets"
            )

    async def HasBlob(self, request: pb.HasBlobRequest, context: Any) -> pb.HasBlobResponse:
        return pb.HasBlobResponse(present=await asyncio.to_thread(self._blobs.has, request.digest))

    async def receive(self, requests: AsyncIterator[pb.PutBlobRequest]) -> str:
        """Stores an upload, and returns its digest."""
        first = await anext(requests, None)
        if first is None:
            raise BadInputError("an upload needs at least one message, with the digest")
        try:
            with self._blobs.writing(first.digest) as write:
                size = len(first.chunk)
                self._admit(max(size, first.size))
                write(first.chunk)
                async for request in requests:
                    size += len(request.chunk)
                    self._admit(size)
                    write(request.chunk)
        except FileNotFoundError:
            raise UnavailableError(
                f"{self._blobs.folder} was emptied during the upload. Send it again."
            ) from None
        return first.digest

    async def PutBlob(
        self, requests: AsyncIterator[pb.PutBlobRequest], context: Any
    ) -> pb.PutBlobResponse:
        await self.receive(requests)
        return pb.PutBlobResponse()

    async def GetBlob(
        self, request: pb.GetBlobRequest, context: Any
    ) -> AsyncIterator[pb.GetBlobResponse]:
        for chunk in chunks(await asyncio.to_thread(self._blobs.existing, request.digest)):
            yield pb.GetBlobResponse(chunk=chunk)


class RemoteBlobs:
    """Another daemon's blobs."""

    def __init__(self, channel: Any) -> None:
        self._stub: Any = blobs_pb2_grpc.BlobServiceStub(channel)
        self._sending = asyncio.Lock()

    async def push(self, blobs: Blobs, digest: str) -> bool:
        """Uploads the blob unless the other daemon has it. Returns whether it had to be sent."""
        async with self._sending:
            if (await self._stub.HasBlob(pb.HasBlobRequest(digest=digest))).present:
                return False
            path = await asyncio.to_thread(blobs.existing, digest)
            try:
                await self._stub.PutBlob(put_requests(path, digest))
            except grpc.RpcError:
                await asyncio.to_thread(blobs.existing, digest)  # It may be damaged since.
                raise
            return True

    async def pull(self, blobs: Blobs, digest: str) -> None:
        if await asyncio.to_thread(blobs.has, digest):
            return
        try:
            with blobs.writing(digest) as write:
                async for response in self._stub.GetBlob(pb.GetBlobRequest(digest=digest)):
                    write(response.chunk)
        except (BadInputError, FileNotFoundError):
            raise NotFoundError(f"the blob {digest} was damaged on its way") from None
