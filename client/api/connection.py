"""A connection to whichever of a site's schedulers leads. Its calls ride out restarts."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import tenacity

from trimfleet.client.upload import Upload
from trimfleet.core.errors import BadInputError, LimitError, StandbyError, UnavailableError
from trimfleet.core.manifest import DROP_IN, RUNNABLE, drop_in_of, read_manifest
from trimfleet.core.text.config import Tls
from trimfleet.core.text.units import format_bytes
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import blobs_pb2, blobs_pb2_grpc
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.dialling import verified_peer
from trimfleet.transport.identity import Role

T = TypeVar("T")
_TIMEOUT_S = 30
# A scheduler that has never answered is more likely a wrong address than one that is restarting.
_FIRST_PATIENCE_S = 2
# How long a frozen scheduler is waited for, if it is the only one and if there are others.
_CONNECT_ONLY_S, _CONNECT_AMONG_OTHERS_S = 20, 4


class _Current:
    """A channel for stubs, whose every call goes to the real one that is current by then."""

    def __init__(self, channel: Callable[[], Any]) -> None:
        self._channel = channel

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        def method(*names: Any, **codecs: Any) -> Callable[..., Any]:
            return lambda *args, **options: getattr(self._channel(), kind)(*names, **codecs)(
                *args, **options
            )

        return method


class SchedulerConnection:
    """The channels, retries and uploads that all of a client's calls share."""

    def __init__(
        self,
        address: str | Sequence[str],
        tls: Tls | str | os.PathLike[str] | None = None,
        *,
        patience_s: float = 600,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._addresses = channels.addresses_in(address)
        self._patience_s = patience_s
        self._say = say
        if not self._addresses:
            raise BadInputError("give the scheduler's address, as HOST:PORT or unix:PATH")
        self._address, self._channel = self._addresses[0], _Current(self._real_channel)
        files = tls if isinstance(tls, Tls | None) else Tls.in_folder(Path(tls))
        self._credentials = Credentials(files) if files else None
        self._channels: dict[object, Any] = {}
        self._answered, self._verified, self._closed = False, "", False
        if self._credentials and (warning := self._credentials.expiry_warning()):
            say(warning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            channel.close()

    def _real_channel(self) -> Any:
        """A new one after a renewal. The one before stays open, for any watch that uses it."""
        address, credentials = self._address, self._credentials
        if credentials and self._verified != address:
            verified_peer(address, credentials, Role.SCHEDULER)
            self._verified = address
        key = (address, credentials and credentials.generation)
        if key not in self._channels:
            connect_s = _CONNECT_AMONG_OTHERS_S if len(self._addresses) > 1 else _CONNECT_ONLY_S
            self._channels[key] = channels.channel(address, credentials, connect_s=connect_s)
        return self._channels[key]

    @property
    def _blobs(self) -> Any:
        return blobs_pb2_grpc.BlobServiceStub(self._channel)

    def _once(self, work: Callable[[], T]) -> T:
        """Tries each address, from the one that last answered."""
        first, errors = self._addresses.index(self._address), []
        for address in self._addresses[first:] + self._addresses[:first]:
            self._address = address
            try:
                with translated(f"the scheduler at {address}"):
                    result = work()
            except UnavailableError as error:
                self._answered = self._answered or isinstance(error, StandbyError)
                self._verified = ""
                errors.append(str(error))
            else:
                self._answered = True
                return result
        raise UnavailableError("; ".join(errors))

    def _patiently(self, work: Callable[[], T]) -> T:
        """Every call of the API is safe to repeat."""

        def given_up(state: tenacity.RetryCallState) -> bool:
            limit_s = (
                self._patience_s if self._answered else min(self._patience_s, _FIRST_PATIENCE_S)
            )
            return self._closed or (state.seconds_since_start or 0) >= limit_s

        def tell(state: tenacity.RetryCallState) -> None:
            if self._answered and state.attempt_number == 1:
                why = state.outcome and state.outcome.exception()
                self._say(
                    f"lost the scheduler ({why}); trying again for up to {self._patience_s:g} s"
                )

        try:
            result: T = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(UnavailableError),
                wait=tenacity.wait_random_exponential(0.1, 1),
                stop=given_up,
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

    def _upload_tuned(self, folder: Path) -> dict[str, str]:
        """What it takes to run a tuned model: digests by file name."""
        paths, manifest = {name: folder / name for name in RUNNABLE}, read_manifest(folder)
        if manifest.partitioned:
            paths[DROP_IN] = drop_in_of(folder, manifest)
        return {name: self._upload(path) for name, path in paths.items()}

    def _send(self, upload: Upload) -> str:
        def requests() -> Iterator[blobs_pb2.PutBlobRequest]:
            yield blobs_pb2.PutBlobRequest(digest=upload.digest, size=upload.size)
            yield from (blobs_pb2.PutBlobRequest(chunk=chunk) for chunk in upload.chunks())

        asked = blobs_pb2.HasBlobRequest(digest=upload.digest)
        try:
            if not self._call(self._blobs.HasBlob, asked).present:
                self._patiently(lambda: self._blobs.PutBlob(requests()))
        except LimitError as error:
            said = f"{upload.what} is {format_bytes(upload.size)}: {error}"
            if "`max_upload`" in said:  # A team's quota names its own way out.
                said += ". Raise it for the scheduler and its agents."
            raise LimitError(said) from None
        return upload.digest
