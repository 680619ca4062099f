"""The client's calls for advice on serving tuned models."""

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trimfleet.client.api.older_schedulers import require_tags_kept, too_old_for_ranges
from trimfleet.client.api.submitting import SubmittingCalls, class_names
from trimfleet.client.delivery.variants import (
    Folder,
    Variants,
    colocated_variants,
    throttled_variants,
)
from trimfleet.client.files import File, as_text
from trimfleet.client.traces.reading import Trace, read_trace
from trimfleet.client.upload import Upload
from trimfleet.core.budget import Budget
from trimfleet.core.errors import BadInputError
from trimfleet.core.job import Job
from trimfleet.core.job_tags import validate_tags
from trimfleet.core.serving import ColocateSpec, Sampling, ServedModel, ThrottleSpec
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import scheduler_pb2 as pb


def name_of(folder: Folder) -> str:
    return as_text(Path(os.path.abspath(folder)).name)


@dataclass(frozen=True)
class Traffic:
    """What one tuned model must serve. `rate`, in calls a second, defaults to the `trace`'s own.

    `trace_column` is a heading, or a number from 1. `trace_unit` is that of its numbers, as "ms".
    A model with ranges is called at the `sizes`, and at its heaviest usual size for the rest.
    """

    folder: Folder
    _: KW_ONLY
    slo_ms: float
    rate: float | None = None
    trace: File | None = None
    name: str = ""
    trace_column: str | int | None = None
    trace_unit: str | None = None
    sizes: Mapping[str, int] | None = None


def trace_of(traffic: Traffic) -> Trace | None:
    if traffic.trace:
        return read_trace(Path(traffic.trace), traffic.trace_column, traffic.trace_unit)
    if traffic.trace_column is not None or traffic.trace_unit is not None:
        name = traffic.name or name_of(traffic.folder)
        raise BadInputError(f"{name} has a trace's column or unit, but no trace. Give one.")
    return None


def _has_sizes(spec: ThrottleSpec | ColocateSpec) -> bool:
    """An older scheduler drops them, and would measure every variant at one size."""
    return any(each.sizes for model in spec.models for each in model.variants)


class ServingCalls(SubmittingCalls):
    """The part of `Client` that starts throttling and colocating jobs."""

    def _served(self, name: str, variants: Variants, slo_ms: float) -> ServedModel:
        files = {path: self._upload_tuned(path) for path in variants}
        uploaded = (replace(v, files=files[path]) for path, own in variants.items() for v in own)
        return ServedModel(name, tuple(uploaded), slo_ms)

    def _advise(
        self, began: float, name: str, labels: Mapping[str, str] | None, **fields: Any
    ) -> Job:
        spec = fields.get("throttle") or fields["colocate"]
        request = message(pb.SubmitJobRequest, name=name[:256], labels=dict(labels or {}), **fields)
        request.request_id, request.spent_s = str(uuid.uuid4()), time.monotonic() - began
        job = parse(self._call(self._jobs.SubmitJob, request).jobs[0], Job)
        if _has_sizes(spec) and not _has_sizes(job.throttle or job.colocate or spec):
            self._call(self._jobs.CancelJob, pb.CancelJobRequest(id=job.id))
            raise too_old_for_ranges()
        require_tags_kept(bool(request.tags), [job])
        return job

    def throttle(
        self,
        folders: Folder | Sequence[Folder],
        *,
        slo_ms: float,
        budget: Budget | None = None,
        sampling: Sampling | None = None,
        labels: Mapping[str, str] | None = None,
        device_class: str = "",
        resume: bool = False,
        sizes: Mapping[str, int] | None = None,
        batch: str = "",
        tags: Mapping[str, str] | None = None,
    ) -> Job:
        """Starts the search for the least energy within the SLO, which ends up in `throttled`.

        The folders hold one model, tuned for a range of batch sizes or for each that is to be
        tried. `batch` names that range, if it is not the inputs' first axis. The other ranges have
        the `sizes`, or else the heaviest usual size.
        """
        began = time.monotonic()
        validate_tags(tags := tags or {})
        folders = [folders] if isinstance(folders, str | os.PathLike) else folders
        variants = throttled_variants(folders, sizes, batch)
        model = self._served(name_of(folders[0]), variants, slo_ms)
        (spec := ThrottleSpec(model, budget or Budget(), sampling or Sampling())).validate()
        where = {"device_classes": [device_class] if device_class else [], "resume": resume}
        return self._advise(
            began, f"throttle {model.name}", labels, throttle=spec, tags=dict(tags), **where
        )

    def colocate(
        self,
        traffic: Sequence[Traffic],
        *,
        budget: Budget | None = None,
        sampling: Sampling | None = None,
        labels: Mapping[str, str] | None = None,
        device_classes: Sequence[str] = (),
        resume: bool = False,
        tags: Mapping[str, str] | None = None,
    ) -> Job:
        """Starts the search for the cheapest placement. The job's `colocated` has the answer."""
        began, models = time.monotonic(), []
        validate_tags(tags := tags or {})
        classes = class_names(device_classes)
        for each in traffic:
            trace = trace_of(each)
            model = self._served(
                each.name or name_of(each.folder),
                colocated_variants(each.folder, each.sizes),
                each.slo_ms,
            )
            digest = self._send(Upload("the trace", (trace.gaps,))) if trace else ""
            models.append(
                replace(model, rate=each.rate or (trace.rate if trace else 0.0), trace=digest)
            )
        spec = ColocateSpec(tuple(models), classes, budget or Budget(), sampling or Sampling())
        spec.validate()
        name = f"colocate {', '.join(model.name for model in models)}"
        return self._advise(began, name, labels, colocate=spec, resume=resume, tags=dict(tags))
