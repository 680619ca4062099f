"""Prints the resident MiB of a process that has served a model's requests with one runtime.

`python -m benchmarks.shape_memory NAME STOCK.npz THREADS MODEL`, where MODEL is a tuned folder, or
an ONNX file for ONNX Runtime. Only that runtime is imported.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.shape_requests import FAMILIES, Feed

REQUESTS = 200


def _runner(model: Path, threads: int) -> Callable[[Feed], Any]:
    if model.is_dir():
        from trimfleet.runtime import load

        return load(model).run
    from benchmarks.peers import onnx_runtime_on

    return onnx_runtime_on(model, threads)


def _resident_mib() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


if __name__ == "__main__":
    name, stock_path, threads, model = sys.argv[1:]
    family, stock = FAMILIES[name], dict(np.load(stock_path))
    run = _runner(Path(model), int(threads))
    for sizes in family.requests(REQUESTS):
        run(family.cut(stock, **sizes))
    print(_resident_mib())
