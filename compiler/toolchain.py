"""The host's C compiler: it builds the C runtime, and links kernels into libraries."""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import trimfleet.runtime
from trimfleet.core.errors import UnsuitableHostError

RUNTIME_SOURCE = Path(trimfleet.runtime.__file__).with_name("c")
_C_LIBRARIES = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2")
"""All of glibc 2.28 that a model uses. Later versions keep these files."""
_OBJECT, _EXPORTS = "runtime.o", "exports"


def _problem_with(*arguments: str | Path) -> str:
    """Runs the compiler. Returns what went wrong, if anything did."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        done = subprocess.run([*compiler, *arguments], capture_output=True, text=True, check=False)
    except OSError as error:
        return f"{compiler[0]}: {error.strerror}"
    if done.returncode == 0:
        return ""
    return done.stderr.strip() or f"{compiler[0]} exited with status {done.returncode}"


def _on_any_sound_host(*arguments: str | Path) -> None:
    if problem := _problem_with(*arguments):
        raise UnsuitableHostError(
            f"the linker does not work ({problem}). Install a C compiler, for example with "
            "`apt install gcc`, or name one in the CC variable."
        )


def _link(library: Path, *arguments: str | Path) -> None:
    if problem := _problem_with("-shared", "-fPIC", "-s", "-o", library, *arguments):
        _on_any_sound_host("-shared", "-o", library, "-lm")
        raise RuntimeError(f"linking failed: {problem}")


def link(objects: Sequence[Path], library: Path) -> None:
    """A library for TVM to load."""
    _link(library, *objects, "-lm")


@functools.cache
def runtime_files() -> dict[str, bytes]:
    """The runtime's object file and what else `link_native` needs, by name.

    The C libraries among them are empty. Linked with the host's real ones, a model would ask for
    the versions of their functions that this host has, and would not load on an older one.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = ("-std=gnu11", "-O2", "-fPIC", "-c")
        _on_any_sound_host(*flags, "-o", folder / _OBJECT, RUNTIME_SOURCE / "runtime.c")
        for library in _C_LIBRARIES:
            empty = ("-shared", "-nostdlib", "-x", "assembler", os.devnull)
            _on_any_sound_host(*empty, f"-Wl,-soname,{library}", "-o", folder / library)
        # TVM's loader fills in the __TVMFFI pointers, through which its sort calls back into it.
        exported = "trimfleet_*; __tvm_ffi_*; __TVMFFI*; RegisterCustomOps;"
        (folder / _EXPORTS).write_text(f"{{ global: {exported} local: *; }};")
        return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def _runtime_inputs() -> Iterator[tuple[list[Path], list[str]]]:
    """The files that follow a library's own objects, and the linker's options."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, contents in runtime_files().items():
            (folder / file).write_bytes(contents)
        # With another model's library in the program, this one must still call its own code.
        options = ["--no-as-needed", "-z", "noexecstack", "-Bsymbolic-functions"]
        options.append(f"--version-script={folder / _EXPORTS}")
        yield [folder / each for each in (_OBJECT, *_C_LIBRARIES)], options


def link_native(objects: Sequence[Path], library: Path) -> None:
    """A library that holds the C runtime, and needs only the C library. C sources are compiled."""
    with _runtime_inputs() as (files, options):
        passed = [word for option in options for word in ("-Xlinker", option)]
        _link(library, "-nostdlib", f"-I{RUNTIME_SOURCE}", *passed, *objects, *files, "-lgcc")


@functools.cache
def bare_linker() -> tuple[str, str]:
    """The linker that `cc` would start, and its libgcc. Empty where those are not known."""
    if os.environ.get("CC"):  # It may be a wrapper or have flags, which must not be skipped.
        return "", ""

    def answer(question: str) -> str:
        try:
            done = subprocess.run(["cc", question], capture_output=True, check=False)
        except OSError:
            return ""
        return os.fsdecode(done.stdout).strip()

    return shutil.which(answer("-print-prog-name=ld")) or "", answer("-print-libgcc-file-name")


def link_kernel(kernel: Path, library: Path) -> None:
    """As `link_native` for one object file, but sooner: it first tries the linker by itself."""
    linker, libgcc = bare_linker()
    if linker:
        with _runtime_inputs() as (files, options), contextlib.suppress(OSError):
            inputs = map(str, (kernel, *files, libgcc))
            command = [linker, "-shared", "-s", "-o", str(library), *options, *inputs]
            done = subprocess.run(command, capture_output=True, check=False)
            if done.returncode == 0:
                return
    link_native([kernel], library)
