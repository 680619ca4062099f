"""Loads and runs a tuned model. Most need only numpy; some need ONNX Runtime or TVM too."""

from trimfleet.core.system.host import ensure_home

ensure_home()  # Before TVM is imported.

from trimfleet.runtime.loading import load  # noqa: E402
from trimfleet.runtime.model import Model  # noqa: E402

__all__ = ["Model", "load"]
