"""Restraints that a child puts on itself, needing no privilege: Landlock and seccomp.

Each does nothing where the kernel lacks it. `probe` finds out by trying which ones hold.
"""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import socket
import stat
import struct
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import trimfleet

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_CAPABILITIES_VERSION = 0x20080522
_RTLD_DI_ORIGIN, _PATH_MAX = 6, 4096


def _long(*values: int) -> list[ctypes.c_long]:
    return [ctypes.c_long(value) for value in values]


def system_paths() -> list[str]:
    """What Python and the linker need. Not /etc as a whole, where keys usually are."""
    usual = [
        "/usr",
        "/bin",
        "/lib",
        "/lib64",
        "/proc",
        "/sys",
        "/etc/ld.so.cache",
        "/etc/ld.so.conf",
    ]
    devices = ["/dev/urandom", "/dev/zero"]
    python = [sys.prefix, sys.base_prefix, *sys.path]
    package = [str(entry) for folder in trimfleet.__path__ for entry in Path(folder).iterdir()]
    linker = shutil.which(shlex.split(os.environ.get("CC") or "cc")[0])
    toolchain = [str(Path(linker).resolve().parent.parent)] if linker else []
    libraries = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    paths = (*usual, *devices, *python, *package, *toolchain, *libraries)
    return [path for path in paths if path != "/"]


def _gpu_writes() -> list[str]:
    """What NVIDIA's driver writes to: its devices, and the names of this process's threads."""
    # Left open. The rule is tied to an inode, which /proc would replace once it left the cache.
    os.open("/proc/self/task", os.O_PATH)
    return [*map(str, Path("/dev").glob("nvidia*")), "/dev/dxg", "/proc/self/task"]


def _gpu_reads() -> list[str]:
    """The folder of NVIDIA's driver, which loads more of itself later, and may be outside /usr."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # The step will say so.
        return []
    folder = ctypes.create_string_buffer(_PATH_MAX)
    _libc.dlinfo(ctypes.c_void_p(driver._handle), _RTLD_DI_ORIGIN, folder)
    library = Path(os.fsdecode(folder.value), "libcuda.so.1")
    return [str(library.parent), str(library.resolve().parent)]


_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
# How many file-system rights each version of Landlock knows.
_RIGHTS_IN_VERSION = {1: 13, 2: 14}
_SCOPE_SOCKETS_AND_SIGNALS, _SCOPES_SINCE = 3, 6


def drop_capabilities() -> None:
    """Those that an agent was given for its clocks. Root's own let it read its files."""
    header, held = struct.pack("Ii", _CAPABILITIES_VERSION, 0), ctypes.create_string_buffer(24)
    if (
        os.geteuid()
        and not _libc.capget(header, held)
        and any(held.raw)
        and _libc.capset(header, bytes(24))
    ):
        raise OSError(ctypes.get_errno(), "cannot drop the agent's capabilities: allow `capset`")


def restrict_files(reads: Iterable[str], writes: Iterable[str]) -> None:
    """Also keeps signals from reaching other processes, from Linux 6.12."""
    _libc.prctl(*_long(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    version = _libc.syscall(*_long(_LANDLOCK_CREATE, 0, 0, 1))
    if version < 1:
        return
    everything = (1 << _RIGHTS_IN_VERSION.get(version, 15)) - 1
    scopes = _SCOPE_SOCKETS_AND_SIGNALS if version >= _SCOPES_SINCE else 0
    wanted = struct.pack("QQQ", everything, 0, scopes)
    ruleset = _libc.syscall(*_long(_LANDLOCK_CREATE), wanted, *_long(len(wanted), 0))
    for paths, rights in ((reads, _EXECUTE | _READ_FILE | _READ_DIR), (writes, everything)):
        for path in paths:
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_PATH)
                is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
                rule = struct.pack(
                    "=Qi", rights if is_folder else rights & _FILE_RIGHTS, descriptor
                )
                _libc.syscall(*_long(_LANDLOCK_ADD_RULE, ruleset, 1), rule, *_long(0))
                os.close(descriptor)
    _libc.syscall(*_long(_LANDLOCK_RESTRICT, ruleset, 0))
    os.close(ruleset)


# The audit code of each machine, and its numbers for the calls that are refused.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        {"socket": 41, "setsid": 112, "setpgid": 109, "clone": 56, "fork": 57, "vfork": 58}
        | {"connect": 42, "sendto": 44, "sendmsg": 46, "sendmmsg": 307},
    ),
    "aarch64": (
        0xC00000B7,
        {"socket": 198, "setsid": 157, "setpgid": 154, "clone": 220}
        | {"connect": 203, "sendto": 206, "sendmsg": 211, "sendmmsg": 269},
    ),
}
_IO_URING_SETUP, _CLONE3, _CLONE_THREAD, _X32_CALLS = 425, 435, 0x10000, 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW, _NOT_PERMITTED, _NO_SUCH_FILE, _NO_SUCH_CALL = 0x7FFF0000, 0x50001, 0x50002, 0x50026
Instruction = tuple[int, int, int, int]


def _refusing(test: int, value: int, answer: int = _NOT_PERMITTED) -> list[Instruction]:
    return [(test, 0, 1, value), (_RETURN, 0, 0, answer)]


def _filter_calls(machine: int, rules: Sequence[Instruction]) -> None:
    program = [
        (_LOAD, 0, 0, _MACHINE_AT),
        (_IF_EQUAL, 1, 0, machine),
        (_RETURN, 0, 0, _NOT_PERMITTED),
        (_LOAD, 0, 0, _NUMBER_AT),
        *_refusing(_IF_AT_LEAST, _X32_CALLS),
        *rules,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _libc.prctl(*_long(_PR_SET_SECCOMP, 2), header, *_long(0, 0))


def forbid_network(*, for_gpu: bool = False) -> None:
    """No sockets of any kind. Also no leaving the process group, by which a child is killed.

    NVIDIA's driver makes Unix sockets as it starts. Those are allowed, but can reach nothing. It
    also looks for the MPS daemon, and is told what it would hear on a host without one.
    """
    machine, calls = _MACHINES[platform.machine()]
    names = ("sendto", "sendmsg", "sendmmsg") if for_gpu else ("socket",)
    refused = (*(calls[name] for name in (*names, "setsid", "setpgid")), _IO_URING_SETUP)
    rules = [line for call in refused for line in _refusing(_IF_EQUAL, call)]
    if for_gpu:
        rules += _refusing(_IF_EQUAL, calls["connect"], _NO_SUCH_FILE)
    rules += [
        (_IF_EQUAL, 0, 3, calls["socket"]),
        (_LOAD, 0, 0, _FIRST_ARGUMENT_AT),
        (_IF_EQUAL, 1, 0, socket.AF_UNIX),
        (_RETURN, 0, 0, _NOT_PERMITTED),
    ]
    _filter_calls(machine, rules)


def confine(reads: Sequence[str], writes: Sequence[str], *, for_gpu: bool) -> None:
    """Takes this process's capabilities, the network, and all files but those that are named."""
    if for_gpu:
        reads, writes = [*reads, *_gpu_reads()], [*writes, *_gpu_writes()]
    drop_capabilities()
    restrict_files(reads, writes)
    forbid_network(for_gpu=for_gpu)


@functools.cache  # A child that lives on would otherwise pile filters up.
def forbid_processes() -> None:
    """Threads stay allowed. Call it once the linker has run, before any of a model's code does."""
    machine, calls = _MACHINES[platform.machine()]
    forks = (calls[name] for name in ("fork", "vfork") if name in calls)
    rules = [line for call in forks for line in _refusing(_IF_EQUAL, call)]
    # clone3 hides its flags from the filter; told that it is missing, libc uses clone.
    rules += _refusing(_IF_EQUAL, _CLONE3, _NO_SUCH_CALL)
    rules += [
        (_IF_EQUAL, 0, 3, calls["clone"]),
        (_LOAD, 0, 0, _FIRST_ARGUMENT_AT),
        (_IF_ANY_BIT, 1, 0, _CLONE_THREAD),
        (_RETURN, 0, 0, _NOT_PERMITTED),
    ]
    _filter_calls(machine, rules)
