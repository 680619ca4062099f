"""Changes clocks only once the old values are on disk, and restores them from there.

That note holds numbers and no paths, since root may act on it though the agent's user wrote it.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pynvml

from trimfleet.agent.clocks import cpufreq, nvidia
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.load import CPU_CLOCK
from trimfleet.core.system.files import atomic_write


class Change(msgspec.Struct, frozen=True):
    """The clocks to set on one device.

    `uuid` is empty for a CPU. `note` is the file for the old values.
    """

    note: str
    cpufreq: str
    cores: tuple[int, ...]
    uuid: str
    clocks: dict[str, int]


class _Note(msgspec.Struct):
    """A device's clocks from before a change, as they are kept on disk."""

    boot: str
    uuid: str = ""
    gpu: dict[str, int] = {}
    cpu: cpufreq.Saved = {}
    version: int = 1


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@contextlib.contextmanager
def explained(doing: str = "") -> Iterator[None]:
    try:
        yield
    except (PermissionError, pynvml.NVMLError_NoPermission):
        raise UnsuitableHostError(
            f"{doing}the agent lacks the privilege; see systemd/clocks.conf"
        ) from None
    except (OSError, ValueError, IndexError, pynvml.NVMLError) as error:
        raise UnsuitableHostError(f"{doing}{error}") from None


def restore(path: Path, root: Path) -> bool:
    """Whether there was anything to undo. A reboot has undone it all."""
    with explained(f"the clocks noted in {path} cannot be restored: "):
        try:
            note = msgspec.json.decode(path.read_bytes(), type=_Note)
        except FileNotFoundError:
            return False
        if current := note.boot == _boot():
            cpufreq.restore(root, note.cpu)
            if note.gpu:
                nvidia.restore(nvidia.board_of(note.uuid), note.gpu)
        path.unlink(missing_ok=True)
        return current


def _write(path: Path, note: _Note) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path, durable=True) as file:
        file.write(msgspec.json.encode(note))


def make(change: Change) -> None:
    """The caller holds the device, and calls `restore` whether or not this succeeds."""
    path, root = Path(change.note), Path(change.cpufreq)
    restore(path, root)  # Or values that are left over would be taken for the old ones.
    with explained():
        if not change.uuid:
            _write(path, note := _Note(_boot(), cpu=cpufreq.read(root, change.cores)))
            cpufreq.cap(root, note.cpu, change.clocks[CPU_CLOCK])
            return
        board, saved = nvidia.board_of(change.uuid), dict[str, int]()
        for name, value in change.clocks.items():
            _write(path, _Note(_boot(), change.uuid, saved | (old := nvidia.read(board, name))))
            try:
                nvidia.cap(board, name, value)
            except pynvml.NVMLError_NoPermission:  # Undoing it would be refused too.
                _write(path, _Note(_boot(), change.uuid, saved))
                raise
            saved |= old


def restore_all(folder: Path, root: Path) -> int:
    """Returns for how many devices there was something to undo."""
    undone: list[bool] = []
    with contextlib.ExitStack() as stack:
        for path in folder.glob("*.json"):  # Each is tried, whatever becomes of the others.
            stack.callback(lambda note: undone.append(restore(note, root)), path)
    return sum(undone)
