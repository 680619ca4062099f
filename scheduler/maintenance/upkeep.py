"""Backs a site up, moves it to another store, and frees its space. No scheduler is asked."""

import asyncio
import contextlib
import errno
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from msgspec import Struct

from trimfleet.core.errors import BadInputError, NotFoundError, TrimfleetError, WrongStateError
from trimfleet.core.job import Job
from trimfleet.core.system.blobs import blobs_in, is_sound_blob, verified_write
from trimfleet.core.system.files import partial_name, try_lock
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.maintenance.sweeping import Swept, sweep
from trimfleet.scheduler.store import UNFINISHED, Store, schema
from trimfleet.scheduler.store.copying import copy_rows
from trimfleet.scheduler.store.database import decoded
from trimfleet.scheduler.store.engines import Location, engine_for, is_current, name_of, opening
from trimfleet.scheduler.store.job_blobs import Use, uses_of
from trimfleet.scheduler.store.places import Places
from trimfleet.transport.transfer import chunks


class Loss(Struct, frozen=True):
    """A blob that a copy lacks, and the jobs that need it."""

    digest: str
    jobs: tuple[str, ...]


class Copied(Struct, frozen=True):
    """What a backup or a move has copied. `rows` are counted by table."""

    rows: dict[str, int]
    blobs: int
    blob_bytes: int
    damaged: tuple[Loss, ...] = ()
    missing: tuple[Loss, ...] = ()


class Freed(Struct, frozen=True):
    """The space that `collect` has freed.

    `unknown_blobs` were kept, for jobs that the store does not have.
    """

    blobs: int
    blob_bytes: int
    store_bytes: int
    unknown_blobs: int = 0


@contextlib.contextmanager
def _transaction(location: Location, *, snapshot: bool = False) -> Iterator[sa.Connection]:
    if snapshot and isinstance(location, Path) and not location.is_file():
        raise BadInputError(f"there is no store at {location}. Give --state, --store or --config.")
    engine = engine_for(location, snapshot=snapshot)
    try:
        with opening(location), engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def _leader(connection: sa.Connection) -> sa.Row[tuple[object, ...]] | None:
    known = sa.inspect(connection).has_table(schema.leader.name)
    return connection.execute(sa.select(schema.leader)).one() if known else None


@contextlib.contextmanager
def _reading(places: Places) -> Iterator[sa.Connection]:
    with _transaction(places.store, snapshot=True) as connection:
        if isinstance(places.store, str) and (leader := _leader(connection)):
            places.require_site(leader.site, new=False)
        yield connection


@contextlib.contextmanager
def _unused(places: Places) -> Iterator[bool]:
    """Whether no scheduler works on the store. On SQLite, none can start meanwhile."""
    if isinstance(places.store, Path):
        lock = (
            try_lock(places.store.with_name("lock"))
            if places.store.is_file()
            else contextlib.nullcontext()
        )
        with lock or contextlib.nullcontext():
            yield lock is not None
        return
    with _reading(places) as connection:
        before = _leader(connection)
    time.sleep(before.lease_s / 2 if before and before.holder else 0)
    with _reading(places) as connection:
        unchanged = _leader(connection) == before
    yield unchanged


def _copy_blob(path: Path, to: Path) -> None:
    """Copies one blob, and checks its digest.

    Raises `BadInputError` if it is damaged, and `NotFoundError` if it was swept meanwhile.
    """

    def readable_chunks() -> Iterator[bytes]:
        try:
            yield from chunks(path)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise BadInputError(f"cannot read {path}") from None

    with verified_write(to / path.name, path.name) as write:
        for chunk in readable_chunks():
            write(chunk)


def _copy_blobs(folder: Path, to: Path) -> tuple[dict[str, int], set[str]]:
    """Returns the sizes of the sound blobs by digest, and the digests of the damaged ones."""
    if not folder.is_dir():
        raise BadInputError(
            f"there are no blobs at {folder}. Give the scheduler's --blobs or --config."
        )
    to.mkdir(0o700, parents=True, exist_ok=True)
    sizes, damaged = {}, set()
    for path in blobs_in(folder):
        try:
            if not is_sound_blob(to / path.name):
                _copy_blob(path, to)
            sizes[path.name] = (to / path.name).stat().st_size
        except BadInputError:
            damaged.add(path.name)
        except NotFoundError:
            continue
    os.sync()
    return sizes, damaged


def _jobs_needing(connection: sa.Connection) -> dict[str, list[str]]:
    """The ids of the jobs that need each blob, by its digest.

    It reads their bodies, since the store may be of an older revision.
    """
    needing = defaultdict(list)
    for row in connection.execute(sa.select(schema.jobs.c.number, schema.jobs.c.body)):
        if job := decoded(row.body, Job, row.number):
            unfinished = job.state in UNFINISHED
            for digest in {d for d, use in uses_of(job) if unfinished or use is not Use.SOURCE}:
                needing[digest].append(job.id)
    return needing


def _copy(source: Places, to: Places) -> Copied:
    """Copies a store and its blobs.

    The rows are committed last, so a copy that breaks off leaves no store behind.
    """
    try:
        with _reading(source) as origin, _transaction(to.store) as target:
            rows = copy_rows(origin, source.store, target, to.store)
            if isinstance(to.store, str):
                to.require_unmarked()
            needing = _jobs_needing(origin)
            sizes, damaged = _copy_blobs(source.blobs, to.blobs)
            if isinstance(to.store, str) and (leader := _leader(target)):
                target.execute(schema.leader.update().values(epoch=1))  # Its folder is chosen.
                to.require_site(leader.site, new=True)
    except OSError as error:
        raise TrimfleetError(f"cannot copy the blobs to {to.blobs}: {error.strerror}") from None

    def losses(digests: set[str]) -> tuple[Loss, ...]:
        return tuple(Loss(digest, tuple(needing.get(digest, ()))) for digest in sorted(digests))

    missing = needing.keys() - sizes.keys() - damaged
    return Copied(rows, len(sizes), sum(sizes.values()), losses(damaged), losses(missing))


def back_up(source: Places, folder: Path) -> Copied:
    """Copies a site into a new state folder, on SQLite. Schedulers may run meanwhile."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise BadInputError(
                f"{folder} is not empty, and nothing is overwritten. Give a new folder."
            )
        (stage := partial_name(folder.absolute().parent)).mkdir(0o700, parents=True)
        try:
            (stage / "scheduler").mkdir()
            copied = _copy(source, Places.of(SchedulerConfig(state=stage)))
            stage.replace(folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
    return copied


def move(source: Places, to: Places) -> Copied:
    with _unused(source) as unused:
        if not unused:
            raise WrongStateError(
                f"a scheduler is using {name_of(source.store)}, and what it wrote from now on "
                "would be left behind. Stop it first; its jobs go on from the copy."
            )
        return _copy(source, to)


def _compact(path: Path) -> int:
    def size() -> int:
        return sum(
            each.stat().st_size for each in path.parent.iterdir() if each.name.startswith(path.name)
        )

    before, engine = size(), engine_for(path)
    with opening(path), contextlib.closing(engine.raw_connection()) as connection:
        connection.cursor().execute("VACUUM")
    engine.dispose()
    return max(0, before - size())


def collect(
    places: Places, older_than_s: float | None, *, dry_run: bool, unknown_too: bool = False
) -> Freed:
    """Deletes the blobs that no job needs, and compacts the store.

    SQLite's file shrinks only while no scheduler runs. PostgreSQL looks after its own.
    """

    async def swept() -> Swept:
        with contextlib.closing(Store(places.store, reader=True)) as store:
            since = time.time() - older_than_s if older_than_s else 0.0
            return await sweep(places.blobs, store, since, dry_run=dry_run, unknown_too=unknown_too)

    if isinstance(places.store, Path):
        places.require_unmarked()
    with _reading(places) as connection:
        if not is_current(connection, places.store):
            raise WrongStateError(
                f"{name_of(places.store)} is from an older release. To upgrade it, "
                "start a scheduler on it once."
            )
    found, store_bytes = asyncio.run(swept()), 0
    if isinstance(places.store, Path) and not dry_run:
        with _unused(places) as unused:
            store_bytes = _compact(places.store) if unused else 0
    return Freed(len(found.deleted), sum(found.deleted), store_bytes, len(found.unknown))
