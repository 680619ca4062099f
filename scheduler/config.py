"""A scheduler's settings. docs/fleet.md describes each key."""

from typing import Annotated

from msgspec import Meta

from trimfleet.core.config import DaemonConfig, Seconds


class SchedulerConfig(DaemonConfig, frozen=True):
    agents: tuple[str, ...] = ()
    wait_for_agent: Seconds = Seconds(3600)
    calibrate_every: Seconds = Seconds(30)
    max_jobs_per_user: Annotated[int, Meta(ge=1)] = 500
    retrain_every: Annotated[int, Meta(ge=0)] = 2000
    http: str = ""
    expose_http: bool = False
