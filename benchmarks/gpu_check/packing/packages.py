"""Puts the Python packages and the libraries that the host needs into the bundle."""

import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import trimfleet

_COMPILED = ("apache-tvm-ffi", "ml-dtypes", "msgspec", "numpy", "psutil")
_COPIED = ("apache-tvm", "nvidia-ml-py", "typing-extensions")
_UNUSED = (
    "tests",
    "__pycache__",
    "libtvm_compiler.so",
    "include",
    "src",
    "3rdparty",
    "relax",
    "bin",
)
_OURS_IN_PART = ("scheduler/data/records.py", "scheduler/tuners/standings.py")


def _copy(source: Path, destination: Path) -> None:
    unused = shutil.ignore_patterns(*_UNUSED, "*.pyi", "*.a")
    shutil.copytree(source, destination, ignore=unused, dirs_exist_ok=True)


def add_packages(root: Path, work: Path, pythons: Sequence[str]) -> None:
    """The Pythons' builds share one folder: their compiled modules differ by name.

    Those of the Python that runs this are copied, so that only another's need the network.
    """
    packages, version = root / "packages", importlib.metadata.version
    own = f"{sys.version_info.major}.{sys.version_info.minor}"
    for python in sorted(set(pythons) - {own}):
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        command += [
            "--only-binary=:all:",
            f"--python-version={python}",
            f"--target={work / python}",
        ]
        subprocess.run([*command, *(f"{name}=={version(name)}" for name in _COMPILED)], check=True)
        _copy(work / python, packages)
    for name in _COPIED + _COMPILED * (own in pythons):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            source = Path(str(distribution.locate_file(top)))
            (_copy if source.is_dir() else shutil.copy)(source, packages / top)
    for name in ("agent", "compiler", "core", "runtime", "server"):
        _copy(Path(trimfleet.__path__[0], name), packages / "trimfleet" / name)
    for name in _OURS_IN_PART:
        (packages / "trimfleet" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(trimfleet.__path__[0], name), packages / "trimfleet" / name)
    _copy(Path(__file__).parents[1], packages / "benchmarks/gpu_check")
    (packages / "benchmarks/__init__.py").touch()
    (root / "libraries").mkdir()
    cuda = importlib.metadata.distribution("nvidia-cuda-runtime")
    shutil.copy(str(cuda.locate_file("nvidia/cu13/lib/libcudart.so.13")), root / "libraries")
