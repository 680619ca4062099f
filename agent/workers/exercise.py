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
from trimfleet.core.manifest import DROP_IN
from trimfleet.core.run_sizes import sizes_for
from trimfleet.runtime import Model, load
from trimfleet.runtime.tensors import Array

_WARM_UP_S, _EXERCISE_S = 0.3, 2.0


def loaded(
    files: Mapping[str, str], threads: int, sizes: Mapping[str, int], folder: str = "the model"
) -> tuple[Model, dict[str, Array]]:
    """The model, and inputs for it, at these sizes if it has ranges."""
    sandbox.forbid_processes()
    os.mkdir(folder)
    for name, path in files.items():
        # ONNX Runtime refuses weights that a link leads to.
        place = shutil.copyfile if DROP_IN in files else os.symlink
        place(path, Path(folder, name))
    model = load(folder, threads=threads)
    # Positive values suit more models than any others.
    feed = sample_inputs(model.manifest.inputs, positive=True)
    for name, values in model.manifest.small_inputs.items():
        feed[name][...] = values
    return model, feed_at(feed, model.manifest.ranges, sizes_for(model.manifest, sizes))


def exercise(step: Exercise) -> Exercised:
    model, feed = loaded(step.files, step.threads, step.sizes)
    run = functools.partial(model.run, feed)
    timing.sustain(run, _WARM_UP_S)
    seconds: list[float] = []
    window = timing.sustain(lambda: seconds.append(timing.mean_seconds(run, 1)), _EXERCISE_S)
    median, tail = 1e3 * np.percentile(seconds, [50, 99])
    return Exercised(float(median), float(tail), window, sizes_for(model.manifest, step.sizes))
