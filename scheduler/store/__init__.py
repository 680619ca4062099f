"""The scheduler's memory: jobs, their events, every trial, the filter's versions and more."""

from trimfleet.scheduler.store.schema import UNFINISHED
from trimfleet.scheduler.store.store import Store

__all__ = ["UNFINISHED", "Store"]
