"""Puts a tuned model in place: whole or not at all, and never over files that are not ours."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from trimfleet.core import manifest
from trimfleet.core.errors import BadInputError
from trimfleet.core.files import PARTIAL, key_of, partial_name

OURS = (manifest.LIBRARY, manifest.WEIGHTS, manifest.TRIALS, manifest.REPORT, manifest.MANIFEST)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(folder: Path) -> None:
    """Refuses a folder that could not take a model. Leaves nothing behind."""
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


def _swappable(folder: Path) -> bool:
    """Whether the folder can be replaced as a whole without anyone missing the old one."""
    if not folder.exists():
        return True
    only_ours = all(entry.name in OURS for entry in folder.iterdir())
    pinned = folder.is_mount() or folder == Path.cwd() or not os.access(folder.parent, os.W_OK)
    return only_ours and not pinned


def _stage_name(folder: Path, pid: int | str) -> str:
    return f"{PARTIAL}{key_of(folder.name)[:8]}-{pid}"


def _clear_leftovers(folder: Path) -> None:
    """Those of a process that was killed while it wrote here."""
    for home in (folder, folder.parent):
        for stage in home.glob(_stage_name(folder, "[0-9]*")):
            if not Path("/proc", stage.name.rpartition("-")[2]).exists():
                shutil.rmtree(stage, ignore_errors=True)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files become `folder`'s if the block ends well.

    The two folders change places in one step. Where they cannot, the files move one by one, the
    manifest last; its digests keep a mixture from being loaded.
    """
    check_destination(folder)
    folder = folder.resolve()
    _clear_leftovers(folder)
    swap = _swappable(folder)
    home = folder.parent if swap else folder
    home.mkdir(parents=True, exist_ok=True)
    stage = home / _stage_name(folder, os.getpid())
    stage.mkdir(exist_ok=True)
    try:
        yield stage
        check_destination(folder)
        if not folder.exists():
            stage.rename(folder)
            return
        shutil.copymode(folder, stage)
        if not (swap and _swappable(folder) and _exchange(stage, folder)):
            for name in OURS:
                if (stage / name).exists():
                    (stage / name).replace(folder / name)
                else:  # An older job has no report, and the last model's would mislead.
                    (folder / name).unlink(missing_ok=True)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
