"""Puts a tuned model in place: whole or not at all, and never over files that are not ours."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import tenacity

from trimfleet.core import manifest
from trimfleet.core.errors import BadInputError
from trimfleet.core.system.files import PARTIAL, digest_of, key_of, partial_name

OURS = (manifest.LIBRARY, manifest.WEIGHTS, manifest.TRIALS, manifest.REPORT, manifest.MANIFEST)
_MARKS = {
    manifest.HEADER: b"#define TRIMFLEET_MODEL_H",
    manifest.DROP_IN: bytes([0x12, len(manifest.PRODUCER)]) + manifest.PRODUCER.encode(),
}
"""Users have files of these names too, often the very source. Ours have these bytes near the start,
and take another name beside one that is not ours."""
DELIVERED = (*_MARKS, *OURS)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_TURN_S = 10


@contextlib.contextmanager
def _in_turn(folder: Path) -> Iterator[None]:
    """Keeps other threads and processes from changing the folder meanwhile.

    The lock is on its parent, since the folder itself is replaced. The work goes on without it if
    the file system has no locks on folders, or another program keeps it.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            parent = os.open(os.path.dirname(os.path.realpath(folder)), os.O_DIRECTORY)
            held.callback(os.close, parent)
            tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(BlockingIOError),
                wait=tenacity.wait_fixed(0.01),
                stop=tenacity.stop_after_delay(_TURN_S),
                reraise=True,
            )(fcntl.flock, parent, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, parent, fcntl.LOCK_UN)  # A fork may share the descriptor.
        yield


def check_destination(folder: Path, source: Path | None = None) -> None:
    """Refuses a folder that could not take the model tuned from `source`. Leaves nothing behind."""
    with _in_turn(folder):
        _check(folder)
        places = manifest.places_of(folder, manifest.DROP_IN) if source else []
        if source and any(_is_ours(p, manifest.DROP_IN) and p.samefile(source) for p in places):
            raise BadInputError(
                f"{source} is part of the tuned model in {folder}, which the result would replace. "
                "Give another --out."
            )


def _check(folder: Path) -> None:
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            folder.lstat()  # For a name that is too long, or a loop of links.
        nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise BadInputError(f"{nearest} is not a folder. Give another --out.")
        probe = partial_name(nearest)
        probe.mkdir()
        probe.rmdir()
    except OSError as error:
        raise BadInputError(
            f"cannot write to {folder}: {error.strerror}. Give another --out."
        ) from None
    if taken := [name for name in OURS if os.path.lexists(folder / name)]:
        try:
            manifest.read_raw(folder)
        except BadInputError:
            raise BadInputError(
                f"{folder} holds {', '.join(taken)}, which trimfleet did not write and will not "
                "replace. Give another --out."
            ) from None


def _exchange(a: Path, b: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0)


def _has_mark(path: Path, name: str) -> bool:
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _MARKS[name] in file.read(1024)
    return False


def _is_ours(path: Path, name: str) -> bool:
    """A model.onnx keeps our mark when it is copied or edited, and is then the user's."""
    if not _has_mark(path, name):
        return False
    if path.name != manifest.DROP_IN:
        return True
    try:
        return digest_of(path) == manifest.read_manifest(path.parent).sha256.get(name)
    except BadInputError:
        return False


def delivered_as(folder: Path, name: str) -> Path | None:
    """Where one of the `DELIVERED` files is, if the folder has it."""
    if name not in _MARKS:
        return folder / name if (folder / name).exists() else None
    return next((p for p in reversed(manifest.places_of(folder, name)) if _has_mark(p, name)), None)


def _put_marked(stage: Path, folder: Path, name: str) -> None:
    """In the first of its places that is free or ours. A model of format 1 has no such file."""
    ours = [
        p for p in manifest.places_of(folder, name) if _is_ours(p, name) or not os.path.lexists(p)
    ]
    if ours and (stage / name).exists():
        (stage / name).replace(ours.pop(0))
    for stale in ours:
        stale.unlink(missing_ok=True)


def _swappable(folder: Path) -> bool:
    """Whether the folder can be replaced as a whole without anyone missing the old one."""
    if not folder.exists():
        return True
    others = (entry for entry in folder.iterdir() if entry.name not in OURS)
    only_ours = all(entry.name in _MARKS and _is_ours(entry, entry.name) for entry in others)
    pinned = folder.is_mount() or folder == Path.cwd() or not os.access(folder.parent, os.W_OK)
    return only_ours and not pinned


def _stage_name(folder: Path, unique: str, pid: int | str) -> str:
    return f"{PARTIAL}{key_of(folder.name)[:8]}{unique}-{pid}"


def _clear_leftovers(folder: Path) -> None:
    """Those of a process that was killed while it wrote here."""
    for home in (folder, folder.parent):
        for stage in home.glob(_stage_name(folder, "*", "[0-9]*")):
            if not Path("/proc", stage.name.rpartition("-")[2]).exists():
                shutil.rmtree(stage, ignore_errors=True)


def _put_in_place(stage: Path, folder: Path) -> None:
    _check(folder)
    if not folder.exists():
        stage.rename(folder)
        return
    shutil.copymode(folder, stage)
    if stage.parent != folder and _swappable(folder) and _exchange(stage, folder):
        return
    for name in _MARKS:
        _put_marked(stage, folder, name)
    for name in OURS:
        if (stage / name).exists():
            (stage / name).replace(folder / name)
        else:  # An older job has no report, and the last model's would mislead.
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files become `folder`'s if the block ends well.

    The two folders change places in one step. Where they cannot, the files move one by one, the
    manifest last; its digests keep a mixture from being loaded. Of several writers at once, the
    last to finish wins.
    """
    check_destination(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _in_turn(folder):
        _clear_leftovers(folder)
        home = folder.parent if _swappable(folder) else folder
        stage = home / _stage_name(folder, uuid.uuid4().hex, os.getpid())
        stage.mkdir()
    try:
        yield stage
        with _in_turn(folder):
            _put_in_place(stage, folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
