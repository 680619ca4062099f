"""A tuned model as a torch module, which is called like the one that it was made from."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from trimfleet.client.delivery import destination
from trimfleet.client.pytorch import exporting
from trimfleet.client.pytorch.modules import Interface
from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.job import Job
from trimfleet.core.manifest import MANIFEST
from trimfleet.core.system.files import digest_of

__all__ = ["TunedModule"]


class TunedModule(torch.nn.Module):  # type: ignore[misc]
    """A tuned model as a torch module.

    Called like the module that was tuned, with tensors of the same shapes, or of any within the
    ranges that it was tuned for. It has no gradients.

    `folder` holds the tuned model, and `job` says what tuning found and cost.
    """

    folder: Path
    job: Job

    def __init__(self, interface: Interface, folder: Path, job: Job) -> None:
        super().__init__()
        self._interface, self.folder, self.job = interface, folder, job

    def _require_own(self) -> None:
        assert self.job.result is not None
        path = self.folder / MANIFEST
        if not path.is_file() or digest_of(path) != self.job.result.evaluation.files[MANIFEST]:
            raise BadInputError(
                f"{self.folder} no longer holds this module's model. Give each its own `out`."
            )

    @functools.cached_property
    def _model(self) -> Any:
        """Loaded late, so that a model for another kind of host can still be saved."""
        from trimfleet.runtime import load

        self._require_own()
        return load(self.folder)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        feed, model = self._interface.feed(args, kwargs), self._model
        device = next(iter(feed.values())).device
        if model.manifest.gpu and device.type == "cuda":
            layout = torch.contiguous_format
            given = {n: t.detach().clone(memory_format=layout) for n, t in feed.items()}
            outputs = map(torch.from_dlpack, model.run(given))
        else:
            given = {name: exporting.as_array(tensor) for name, tensor in feed.items()}
            outputs = map(torch.from_numpy, model.run(given))
        return self._interface.result([output.to(device) for output in outputs])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Copies the tuned model, whole or not at all, for `trimfleet.runtime.load`."""
        self._require_own()
        try:
            with destination.staging(Path(folder)) as stage:
                for name in destination.DELIVERED:
                    if path := destination.delivered_as(self.folder, name):
                        shutil.copy(path, stage / name)
        except OSError as error:
            raise TrimfleetError(f"cannot write to {folder}: {error.strerror}") from None
