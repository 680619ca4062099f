"""Talks to a scheduler, or starts one for the occasion."""

from trimfleet.client.client import Client
from trimfleet.client.embedded import embedded_fleet
from trimfleet.client.entry import Entry
from trimfleet.client.races import winners
from trimfleet.client.serving import Traffic
from trimfleet.client.tuning import tune
from trimfleet.core.cost import Objective
from trimfleet.core.job import Budget, Job, JobState, Search, StopRule, Strategy
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.model import Options, SpaceKind
from trimfleet.core.serving import Sampling
from trimfleet.core.trial import Limits

__all__ = [
    "Budget",
    "Client",
    "Entry",
    "FilterMode",
    "Job",
    "JobState",
    "Limits",
    "Objective",
    "Options",
    "Sampling",
    "Search",
    "SpaceKind",
    "StopRule",
    "Strategy",
    "Traffic",
    "embedded_fleet",
    "tune",
    "winners",
]
