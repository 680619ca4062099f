"""Puts a tuned model into a Triton repository, which a server may be polling.

Triton never closes a library, so other files get another version, and with it another path. The
config names the version to serve, and is written last.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from trimfleet.client.delivery.destination import delivered_as
from trimfleet.client.delivery.triton_config import FIRST_LINE, LAST_LINE, config_of, ports_of
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import (
    DROP_IN,
    LIBRARY,
    MANIFEST,
    VM_VERSION,
    WEIGHTS,
    Manifest,
    read_manifest,
)
from trimfleet.core.system.files import atomic_write, digest_of, partial_name
from trimfleet.core.text.user_text import listed

CONFIG = "config.pbtxt"
_Files = dict[str, tuple[Path, str]]
"""By its name in a version's folder, each file's source and digest."""


@dataclass(frozen=True)
class Exported:
    """What an export to Triton did.

    `library` is the path on the server. `old_config` is a copy of the one that was replaced.
    """

    name: str
    folder: str
    version: int
    library: str
    changed: bool
    old_config: str | None


def _damaged(path: Path) -> BadInputError:
    return BadInputError(f"{path} is missing or damaged. Copy or tune the model again.")


def _manifest_of(folder: Path) -> Manifest:
    members = sorted(path.parent.name for path in folder.glob(f"[!.]*/{MANIFEST}"))
    if members and not (folder / MANIFEST).exists():
        raise BadInputError(
            f"{folder} holds a model in each of its folders: {listed(members, 8)}. "
            "Give the one that was tuned for the server's processor."
        )
    manifest = read_manifest(folder)
    if manifest.gpu:
        raise BadInputError(f"{folder} is for a GPU, so it has no {DROP_IN}. Tune it for a CPU.")
    if manifest.version == VM_VERSION:
        raise BadInputError(f"{folder} is of format 1, which has no {DROP_IN}. Tune it again.")
    return manifest


def _files_of(folder: Path, manifest: Manifest) -> _Files:
    files = {}
    for name in (DROP_IN, LIBRARY, WEIGHTS):
        path = delivered_as(folder, name)
        if not path or not path.is_file():
            raise _damaged(folder / name)
        digest = digest_of(path)
        if digest != manifest.sha256.get(name):
            raise _damaged(path)
        files[name] = path, digest
    return files


def _read(folder: Path) -> tuple[Manifest, _Files, list[str]]:
    try:
        manifest = _manifest_of(folder)
        files = _files_of(folder, manifest)
        model = onnx.load_model_from_string(files[DROP_IN][0].read_bytes())
    except OSError as error:
        raise BadInputError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    except DecodeError:
        raise _damaged(files[DROP_IN][0]) from None
    return manifest, files, list(ports_of(model))


def _check_names(name: str, repository: Path, served: PurePosixPath) -> None:
    if not name.strip() or name[0] == "." or "/" in name or not name.isprintable():
        raise BadInputError(
            f"{name!r} cannot name a model. Give a --name of printable characters, without a "
            "slash or a leading dot."
        )
    if repository.parts and repository.parts[0] in ("s3:", "gs:", "as:"):
        raise BadInputError(
            "Triton loads the model's library only from its own file system. "
            "Give --triton a folder, and mount that in the server."
        )
    if not served.is_absolute() or not str(served).isprintable():
        raise BadInputError(
            f"Triton needs an absolute path of printable characters, not {str(served)!r}. "
            "Give the repository's path on the server as --mounted-at, such as /models."
        )


def _old_config(target: Path) -> bytes:
    """Empty if there is no model yet."""
    if not os.path.lexists(target) or (target.is_dir() and not os.listdir(target)):
        return b""
    config = (target / CONFIG).read_bytes() if (target / CONFIG).is_file() else b""
    if not config.startswith(FIRST_LINE):
        raise BadInputError(
            f"{target} is there already, and trimfleet did not export it, so it stays as it is. "
            "Give another --name, or move it away."
        )
    return config


def _holds(version: Path, files: _Files) -> bool:
    return all(
        (version / name).is_file() and digest_of(version / name) == digest
        for name, (_, digest) in files.items()
    )


def _version_for(target: Path, files: _Files) -> int:
    """The one that has these very files, or else the next."""
    taken = [int(path.name) for path in target.glob("*") if path.name.isdecimal()]
    same = (each for each in sorted(taken, reverse=True) if _holds(target / str(each), files))
    return next(same, max(taken, default=0) + 1)


@contextlib.contextmanager
def _staged(repository: Path, files: _Files, version: int) -> Iterator[Path]:
    """Yields a hidden folder that has the version's folder in it.

    Triton takes even a hidden folder for a model, but passes over files. So the slow copying is
    done before there is a folder.
    """
    stage, copies = partial_name(repository), {name: partial_name(repository) for name in files}
    try:
        for name, (source, digest) in files.items():
            if digest_of(shutil.copyfile(source, copies[name])) != digest:
                raise BadInputError(f"{source} changed while it was copied. Export it again.")
        (stage / str(version)).mkdir(parents=True)
        for name, copy in copies.items():
            copy.rename(stage / str(version) / name)
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        for copy in copies.values():
            with contextlib.suppress(OSError):
                copy.unlink()


def _replace_config(target: Path, old: bytes, new: bytes) -> Path:
    """Returns where the old one is kept, since its owner may have edited it."""
    names = (target / f"{CONFIG}.old-{number}" for number in itertools.count(1))
    kept = next(path for path in names if not os.path.lexists(path))
    for path, text in ((kept, old), (target / CONFIG, new)):
        with atomic_write(path, durable=True) as file:
            file.write(text)
    return kept


def export(
    folder: Path, repository: Path, name: str | None = None, mounted_at: str | None = None
) -> Exported:
    """`mounted_at` is the repository's path on the server, if that is not its path here."""
    if name is None:
        name = os.path.basename(os.path.abspath(folder))
    served = PurePosixPath(os.path.abspath(repository) if mounted_at is None else mounted_at)
    _check_names(name, repository, served)
    manifest, files, ports = _read(folder)
    target, kept = repository / name, None
    try:
        old = _old_config(target)
        version = _version_for(target, files)
        library = served / name / str(version) / LIBRARY
        config = config_of(name, version, ports, manifest.threads, library)
        config += old.partition(b"\n" + LAST_LINE)[2]
        if not old:
            if not os.path.lexists(repository):
                repository.mkdir(parents=True, exist_ok=True)
            with _staged(repository, files, version) as stage:
                (stage / CONFIG).write_bytes(config)
                stage.rename(target)
        elif not (target / str(version)).exists():
            with _staged(repository, files, version) as stage:
                (stage / str(version)).rename(target / str(version))
        if old and config != old:
            kept = str(_replace_config(target, old, config))
    except OSError as error:
        raise BadInputError(
            f"cannot write to {target}: {error.strerror}. Fix that and export again, or give "
            "another --triton or --name."
        ) from None
    return Exported(name, str(target), version, str(library), config != old, kept)
