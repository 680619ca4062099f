"""A connection to a scheduler, whose calls ride out its restarts."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import tenacity

from trimfleet.client.upload import Upload
from trimfleet.core.config import Tls
from trimfleet.core.errors import LimitError, UnavailableError
from trimfleet.core.units import format_bytes
from trimfleet.proto import channels
from trimfleet.proto.credentials import Credentials
from trimfleet.proto.dialling import verified_peer
from trimfleet.proto.identity import Role
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import blobs_pb2, blobs_pb2_grpc

T = TypeVar("T")
_TIMEOUT_S = 30
# A scheduler that has never answered is more likely a wrong address than one that is restarting.
_FIRST_PATIENCE_S = 2


class Connection:
    def __init__(
        self,
        address: str,
        tls: Tls | str | os.PathLike[str] | None = None,
        *,
        patience_s: float = 600,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._address, self._patience_s, self._say = address, patience_s, say
        files = tls if isinstance(tls, Tls | None) else Tls.in_folder(Path(tls))
        self._credentials = Credentials(files) if files else None
        self._channels: dict[object, Any] = {}
        self._channel()
        self._answered = self._verified = False
        if self._credentials and (warning := self._credentials.expiry_warning()):
            say(warning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _channel(self) -> Any:
        """A new one after a renewal. The one before stays open, for any watch that uses it."""
        generation = self._credentials and self._credentials.generation
        if generation not in self._channels:
            self._channels[generation] = channels.channel(self._address, self._credentials)
        return self._channels[generation]

    @property
    def _blobs(self) -> Any:
        return blobs_pb2_grpc.BlobServiceStub(self._channel())

    def _once(self, work: Callable[[], T]) -> T:
        if self._credentials and not self._verified:
            verified_peer(self._address, self._credentials, Role.SCHEDULER)
        self._verified = False
        with translated(f"the scheduler at {self._address}"):
            result = work()
        self._answered = self._verified = True
        return result

    def _patiently(self, work: Callable[[], T]) -> T:
        """Every call of the API is safe to repeat."""
        patience_s = (
            self._patience_s if self._answered else min(self._patience_s, _FIRST_PATIENCE_S)
        )

        def tell(state: tenacity.RetryCallState) -> None:
            if self._answered and state.attempt_number == 1:
                self._say(f"lost the scheduler; trying again for up to {patience_s:g} s")

        try:
            result: T = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(UnavailableError),
                wait=tenacity.wait_random_exponential(0.1, 1),
                stop=tenacity.stop_after_delay(patience_s),
                before_sleep=tell,
                reraise=True,
            )(self._once, work)
            return result
        except UnavailableError as error:
            if self._answered:
                raise
            ours = (
                "that its CA issued your certificate"
                if self._credentials
                else "whether it needs --tls"
            )
            raise UnavailableError(
                f"{error}. Check the address, that it runs, and {ours}."
            ) from None

    def _call(self, method: Any, request: object) -> Any:
        return self._patiently(lambda: method(request, timeout=_TIMEOUT_S))

    def _pages(self, method: Any, request: Any) -> Iterator[Any]:
        while True:
            yield (page := self._call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _upload(self, path: Path) -> str:
        return self._send(Upload.of_file(path))

    def _send(self, upload: Upload) -> str:
        def requests() -> Iterator[blobs_pb2.PutBlobRequest]:
            yield blobs_pb2.PutBlobRequest(digest=upload.digest, size=upload.size)
            yield from (blobs_pb2.PutBlobRequest(chunk=chunk) for chunk in upload.chunks())

        asked = blobs_pb2.HasBlobRequest(digest=upload.digest)
        try:
            if not self._call(self._blobs.HasBlob, asked).present:
                self._patiently(lambda: self._blobs.PutBlob(requests()))
        except LimitError as error:
            raise LimitError(
                f"{upload.what} is {format_bytes(upload.size)}: {error}. Raise it for the "
                "scheduler and its agents."
            ) from None
        return upload.digest
