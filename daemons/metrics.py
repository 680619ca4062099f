"""The Prometheus metrics that the daemons have."""

import shutil
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from trimfleet.transport.credentials import Credentials

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def daemon_registry(state: Path | None, credentials: Credentials | None) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    if state:
        free = Gauge("trimfleet_state_free_bytes", "Room on the state's disk.", registry=registry)
        free.set_function(lambda: shutil.disk_usage(state).free)
    if credentials:
        name = "trimfleet_certificate_expiry_timestamp_seconds"
        expiry = Gauge(name, "When the daemon's own certificate expires.", registry=registry)
        expiry.set_function(lambda: credentials.identity.expires_at)
    return registry
