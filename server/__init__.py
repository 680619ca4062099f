"""Serves several tuned models on one CPU, each within its own latency target."""

from trimfleet.server.engine.engine import Activity, Engine
from trimfleet.server.engine.policy import Rules
from trimfleet.server.engine.served import LoadedModel, OverloadedError

__all__ = ["Activity", "Engine", "OverloadedError", "Rules", "LoadedModel"]
