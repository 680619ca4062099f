"""Which blobs someone is about to rely on, though no stored job names them yet."""

import threading
import time
from collections.abc import Collection

HELD_S = 3600
"""Long enough for an upload to be followed by its submission."""


class Holds:
    """Blobs that must not be deleted, each with its holder: an uploader, or a running job.

    A hold that is not released lapses after `HELD_S`. Any thread may call.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._until: dict[tuple[str, str], float] = {}  # The oldest is first.

    def _drop_lapsed(self) -> None:
        while self._until and self._until[oldest := next(iter(self._until))] < time.monotonic():
            del self._until[oldest]

    def add(self, holder: str, digest: str) -> None:
        with self._lock:
            self._drop_lapsed()
            self._until.pop((holder, digest), None)
            self._until[holder, digest] = time.monotonic() + HELD_S

    def release(self, holder: str, digests: Collection[str] | None = None) -> None:
        """Releases the holder's holds on the digests, or all of them."""
        with self._lock:
            for whose, digest in list(self._until):
                if whose == holder and (digests is None or digest in digests):
                    del self._until[whose, digest]

    def digests(self, holder: str | None = None) -> set[str]:
        """Those that the holder holds, or that anyone does."""
        with self._lock:
            self._drop_lapsed()
            return {digest for whose, digest in self._until if holder in (None, whose)}
