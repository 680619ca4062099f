"""The bundle's entry, `python3 gpu-check`: puts its packages first, and starts the check."""

import os
import sys
from pathlib import Path

if sys.version_info[:2] not in ((3, 11), (3, 12)):
    sys.exit(f"this needs Python 3.11 or 3.12, not {sys.version.split()[0]}")
root = Path(__file__).absolute().parent
for variable, folder in (("PYTHONPATH", "packages"), ("LD_LIBRARY_PATH", "libraries")):
    given = [os.environ[variable]] if os.environ.get(variable) else []
    # The host's libraries come first, since its torch may need a newer CUDA runtime.
    order = [str(root / folder), *given] if folder == "packages" else [*given, str(root / folder)]
    os.environ[variable] = os.pathsep.join(order)
os.execv(
    sys.executable, [sys.executable, "-P", "-m", "benchmarks.gpu_check.host.check", *sys.argv[1:]]
)
