"""Runs a tuned model for a few seconds. Needs no compiler."""

import functools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trimfleet.agent.workers import sandbox, timing
from trimfleet.agent.workers.steps import Exercise, Exercised
from trimfleet.compiler.check.samples import sample_inputs
from trimfleet.compiler.live.resizing import feed_at
from trimfleet.core.manifest import DROP_IN, Manifest
from trimfleet.core.run_sizes import sizes_for
from trimfleet.runtime import Model, load
from trimfleet.runtime.tensors import Array

_WARM_UP_S, _EXERCISE_S = 0.3, 2.0


def lay_out(files: Mapping[str, str], folder: str) -> None:
    """Makes a tuned model's folder. Its code is about to run, so processes are forbidden."""
    sandbox.forbid_processes()
    os.mkdir(folder)
    for name, path in files.items():
        # ONNX Runtime refuses weights that a link leads to.
        place = shutil.copyfile if DROP_IN in files else os.symlink
        place(path, Path(folder, name))


def feed_for(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, Array]:
    # Positive values suit more models than any others.
    feed = sample_inputs(manifest.inputs, positive=True)
    for name, values in manifest.small_inputs.items():
        feed[name][...] = values
    return feed_at(feed, manifest.ranges, sizes_for(manifest, sizes))


def loaded(
    files: Mapping[str, str], threads: int, sizes: Mapping[str, int], folder: str = "the model"
) -> tuple[Model, dict[str, Array]]:
    """The model, and inputs for it, at these sizes if it has ranges."""
    lay_out(files, folder)
    model = load(folder, threads=threads)
    return model, feed_for(model.manifest, sizes)


def exercise(step: Exercise) -> Exercised:
    model, feed = loaded(step.files, step.threads, step.sizes)
    run = functools.partial(model.run, feed)
    timing.sustain(run, _WARM_UP_S)
    seconds: list[float] = []
    window = timing.sustain(lambda: seconds.append(timing.mean_seconds(run, 1)), _EXERCISE_S)
    median, tail = 1e3 * np.percentile(seconds, [50, 99])
    return Exercised(float(median), float(tail), window, sizes_for(model.manifest, step.sizes))
