"""Receipts: which user, and which team, has uploaded which blob."""

import itertools
import os
from pathlib import Path

from trimfleet.core.system.files import key_of

_UPLOADS = "uploads"


def uploader(user: str, team: str) -> str:
    """The name on a receipt. It has the team, since two teams may have users of one name."""
    return f"{team}/{user}" if team else user


def team_marks(blobs: Path, team: str) -> Path:
    """The folder with an empty file for each of the team's uploads, for its quota."""
    return blobs / _UPLOADS / key_of(team)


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

    def remove(self, digest: str, user: str) -> None:
        self._path(digest, user).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Deletes the receipts and the teams' marks whose blob is gone."""
        for path in itertools.chain(self._folder.glob("*"), self._blobs.glob(f"{_UPLOADS}/*/*")):
            if not (self._blobs / path.name.partition("-")[0]).exists():
                path.unlink(missing_ok=True)
