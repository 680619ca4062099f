"""Receipts: which user has uploaded which blob."""

import os
from pathlib import Path

from trimfleet.core.system.files import key_of


class Receipts:
    """An empty file for each upload by a user. They lie among the blobs, for a standby to see."""

    def __init__(self, blobs: Path) -> None:
        self._blobs, self._folder = blobs, blobs / "receipts"

    def _path(self, digest: str, user: str) -> Path:
        return self._folder / f"{digest}-{key_of(user)}"

    def add(self, digest: str, user: str) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        self._path(digest, user).touch()

    def has(self, digest: str, user: str) -> bool:
        return os.path.exists(self._path(digest, user))

    def sweep(self) -> None:
        """Deletes the receipts whose blob is gone."""
        for path in self._folder.glob("*"):
            if not (self._blobs / path.name.partition("-")[0]).exists():
                path.unlink(missing_ok=True)
