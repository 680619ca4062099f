"""Checks any tuned folders with Triton's clients, which run in an environment of their own."""

from pathlib import Path

import numpy as np

from support import programs
from support.served import started
from trimfleet.core.ranges import free
from trimfleet.runtime import load
from trimfleet.server.engine.profiling import sample


def save_cases(folder, path, count=4):
    """Inputs, at small sizes where they vary, and what the runtime answers to them."""
    model, arrays = load(folder), {}
    manifest = model.manifest
    for case in range(count):
        sizes = {each.name: min(each.high, each.low + case) for each in free(manifest.ranges)}
        feed = sample(manifest, sizes, case)
        outputs = zip(manifest.outputs, model.run(feed), strict=True)
        arrays |= {f"{case}/in/{name}": array for name, array in feed.items()}
        arrays |= {f"{case}/out/{port.name}": array for port, array in outputs}
    np.savez(path, **arrays)


def right_answers(home, folders, *flags):
    """Serves `folders`, by name, from `home`. Gives the count of answers, and then the metrics."""
    python = programs.installed("triton-client/bin/python")
    for name, folder in folders.items():
        (home / name).symlink_to(Path(folder).absolute())
        save_cases(folder, home / f"{name}.npz")
    with started(home, *(home / name for name in folders), *flags) as server:
        files = (f"{name}={home / name}.npz" for name in folders)
        script = Path(__file__).with_name("triton_client.py")
        done = programs.run(python, "-I", script, server.grpc, server.http, *files, env={})
        return int(done.stdout.split()[0]), server.metrics()
