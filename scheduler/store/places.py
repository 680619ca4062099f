"""Where a scheduler keeps its store and its blobs."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trimfleet.core.errors import BadInputError
from trimfleet.core.system.blobs import blobs_in
from trimfleet.core.system.files import atomic_write
from trimfleet.core.system.host import default_state
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.store.engines import Location, name_of

_MARK = "site"


@dataclass(frozen=True)
class Places:
    """The location of a scheduler's store, and its folder of blobs."""

    store: Location
    blobs: Path

    @staticmethod
    def of(config: SchedulerConfig) -> "Places":
        if config.store and not config.blobs:
            raise BadInputError(
                "--store needs --blobs: a folder for models, which every scheduler of the site "
                "reaches"
            )
        folder = (config.state or default_state()).absolute() / "scheduler"
        return Places(
            config.store or folder / "trimfleet.db", (config.blobs or folder / "blobs").absolute()
        )

    @contextlib.contextmanager
    def _using_blobs(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise BadInputError(
                f"cannot use {self.blobs} as user id {os.geteuid()}: {error.strerror}. Every "
                "scheduler of a site needs the same user id."
            ) from None
        except OSError as error:
            raise BadInputError(
                f"cannot use {self.blobs}: {error.strerror}. Give another --blobs."
            ) from None

    def _is_marked(self) -> bool:
        with self._using_blobs():
            return (self.blobs / _MARK).exists()

    def require_unmarked(self) -> None:
        if self._is_marked():
            raise BadInputError(
                f"{self.blobs} holds another store's blobs. Give another folder; or, if that store "
                f"is gone, delete {self.blobs / _MARK}."
            )

    def require_unclaimed(self) -> None:
        """Refuses a folder with blobs for a new store, which has none of their jobs."""
        if not self._is_marked() and blobs_in(self.blobs):
            raise BadInputError(
                f"{self.blobs} holds another store's blobs, and {name_of(self.store)} is new. To "
                "move a site, use `trimfleet store copy` on a fresh database; or give an empty "
                "folder."
            )

    def require_site(self, site: str, *, new: bool) -> None:
        """Requires the folder of blobs to be marked as this site's, and marks a `new` site's.

        Any other folder, such as a standby's own, would lack the store's models.
        """
        mark = self.blobs / _MARK
        with self._using_blobs():
            if new and not mark.exists():
                self.blobs.mkdir(0o700, parents=True, exist_ok=True)
                with atomic_write(mark, durable=True) as file:
                    file.write(f"{site}\n".encode())
            found = mark.read_text("utf-8-sig", "replace").strip() if mark.exists() else ""
        if found != site:
            raise BadInputError(
                f"{self.blobs} is not the folder of blobs of {name_of(self.store)}. Give that one "
                f"as --blobs; or, if this replaces it, write {site} into {mark}."
            )
