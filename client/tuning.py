"""Tunes a torch module in one call."""

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from trimfleet.client.api.client import Client
from trimfleet.client.delivery.destination import check_destination
from trimfleet.client.embedded import embedded_fleet
from trimfleet.client.races import winners
from trimfleet.client.sizes.asked import GivenSize, GivenUsual, asked_for
from trimfleet.client.submission import exported_ranges
from trimfleet.client.submission.entry import Entry, options_for
from trimfleet.client.submission.prepared import prepare
from trimfleet.core.budget import Budget
from trimfleet.core.errors import BadInputError, TrimfleetError, WrongStateError, error_for
from trimfleet.core.job import Job, JobState
from trimfleet.core.job_tags import validate_tags
from trimfleet.core.model import Options, Source
from trimfleet.core.precision import Precision
from trimfleet.core.text.config import Tls
from trimfleet.core.tune_spec import Search, TuneSpec

if TYPE_CHECKING:
    from trimfleet.client.torch_module import TunedModule

_ASK_EVERY_S = 0.5


def _finished(client: Client, jobs: Sequence[Job], check: Callable[[], None]) -> Job:
    """Asks rather than watches, since a watch would outlast an embedded agent's death."""
    try:
        while any(job.state is JobState.RUNNING for job in jobs):
            time.sleep(_ASK_EVERY_S)
            check()
            jobs = [client.get(job.id) for job in jobs]
    except KeyboardInterrupt:
        for job in jobs:
            with contextlib.suppress(WrongStateError):  # It has just ended.
                client.pause(job.id)
        raise
    (job,) = winners(jobs)
    if job.failure:
        raise error_for(job.failure.reason, job.failure.message)
    if job.state is JobState.PAUSED and job.pause_reason:
        raise TrimfleetError(
            f"job {job.id} was paused: {job.pause_reason}. The same call then resumes it."
        )
    if job.state is not JobState.DONE:
        raise TrimfleetError(f"job {job.id} was {job.state} by another command")
    return job


def tune(
    module: Any,
    example_inputs: Any,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    budget: Budget | None = None,
    scheduler: str | Sequence[str] = "",
    tls: Tls | str | os.PathLike[str] | None = None,
    state: str | os.PathLike[str] | None = None,
    threads: int = 0,
    name: str = "",
    options: Options | None = None,
    search: Search | None = None,
    seed: int = 0,
    labels: Mapping[str, str] | None = None,
    device_class: str = "",
    exclude_sketches: Sequence[str] = (),
    precision: Precision | str | None = None,
    calibration: Iterable[Any] | str | os.PathLike[str] | None = None,
    max_error: float | None = None,
    dynamic_shapes: Any = None,
    dims: Mapping[str, GivenSize] | None = None,
    usual: Sequence[GivenUsual] | None = None,
    versions: int | None = None,
    tags: Mapping[str, str] | None = None,
) -> "TunedModule":
    """Tunes a torch module for inputs like the examples, and returns what to call in its place.

    `example_inputs` is a tensor, a tuple of positional arguments, or a mapping of keyword ones;
    `example_kwargs` adds keywords to the first two. Without `scheduler`, an embedded fleet in
    `state` does the work. Without `out`, the result's folder lasts as long as the result.
    `exclude_sketches` adds to those that `search` excludes, and `versions` takes the place of its.

    `precision` and `max_error` take the place of those in `options`. `calibration` yields real
    inputs, each in a form that `example_inputs` may have; or it is a path, as `--calibration` is.

    `dynamic_shapes` is as for `torch.export.export`. The result takes every size from a Dim's `min`
    (at least 1) to its `max`, or in the range that `dims` has under its name. Tuning favours the
    `usual` sizes, which are as `Entry` takes them.
    """
    search = (search or Search()).excluding(exclude_sketches)
    if versions is not None:
        search = replace(search, versions=versions)
    TuneSpec(Source(""), budget or Budget(), threads, seed, search=search).validate()
    entry = Entry(
        "",
        labels=labels,
        tags=tags,
        precision=precision,
        calibration=calibration,
        max_error=max_error,
    )
    options_for(entry, options or Options())
    validate_tags(tags or {})
    asked = asked_for(None, dims, usual)
    if dynamic_shapes is None and (asked.dims or asked.usual):
        raise BadInputError(
            "dims and usual name the sizes in dynamic_shapes. Add that, as in "
            "dynamic_shapes={'x': {0: torch.export.Dim('batch', min=1, max=32)}}."
        )
    if out is not None:
        check_destination(Path(out))
    from trimfleet.client.pytorch import modules
    from trimfleet.client.torch_module import TunedModule

    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        keywords = example_kwargs or {}
        interface, file, answers = modules.export(
            module, example_inputs, keywords, path, dynamic_shapes
        )
        asked = exported_ranges.with_exported(file, asked)
        exported_ranges.require_every_range(file, asked)
        if calibration is not None or dynamic_shapes is not None:
            verify = modules.verifier(module, example_inputs, keywords, file)
            file = dataclasses.replace(file, verify=verify)
        is_stacked = isinstance(calibration, str | Mapping | np.ndarray)
        if isinstance(calibration, Iterable) and not is_stacked:
            calibration = modules.calibration_feeds(interface, calibration, keywords)
        name = name or type(module).__name__
        entry = dataclasses.replace(
            entry, model=path, name=name, inputs=answers.inputs, calibration=calibration
        )
        dims = {symbol: str(size) for symbol, size in asked.dims.items()}
        entry = dataclasses.replace(entry, dims=dims, usual=asked.usual)
        model = prepare(entry, file, options)
        model = dataclasses.replace(model, answers=model.answers or answers)
        fleet = None if scheduler else stack.enter_context(embedded_fleet(state))
        client = stack.enter_context(
            Client(fleet.address, patience_s=0) if fleet else Client(scheduler, tls)
        )
        jobs = client.submit_group(
            [model],
            budget=budget,
            options=options,
            search=search,
            threads=threads,
            seed=seed,
            device_classes=[device_class] if device_class else [],
            resume=True,
        )
        job = _finished(client, jobs, fleet.check if fleet else lambda: None)
        folder = Path(tempfile.mkdtemp(prefix="trimfleet-") if out is None else out).absolute()
        tuned = TunedModule(interface, folder, job)
        if out is None:
            weakref.finalize(tuned, shutil.rmtree, folder, ignore_errors=True)
        client.download(job.id, folder, check=functools.partial(model.check_delivered, job))
    return tuned
