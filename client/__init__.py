"""Talks to a scheduler, or starts one for the occasion.

The other types that its calls return are in `trimfleet.client.results`.
"""

from trimfleet.client.api.client import Client
from trimfleet.client.api.serving import Traffic
from trimfleet.client.api.submitting import Settings
from trimfleet.client.embedded import EmbeddedFleet, embedded_fleet
from trimfleet.client.races import winners
from trimfleet.client.submission.entry import Entry
from trimfleet.client.tuning import tune
from trimfleet.core.budget import Budget
from trimfleet.core.cost import Objective
from trimfleet.core.history import Grouping
from trimfleet.core.job import Job, JobState
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.model import Options, SpaceKind
from trimfleet.core.precision import Precision
from trimfleet.core.serving import Sampling
from trimfleet.core.text.config import Tls
from trimfleet.core.trial import Limits
from trimfleet.core.tune_spec import Search, StopRule, Strategy

__all__ = [
    "Budget",
    "Client",
    "EmbeddedFleet",
    "Entry",
    "FilterMode",
    "Grouping",
    "Job",
    "JobState",
    "Limits",
    "Objective",
    "Options",
    "Precision",
    "Sampling",
    "Search",
    "Settings",
    "SpaceKind",
    "StopRule",
    "Strategy",
    "Tls",
    "Traffic",
    "embedded_fleet",
    "tune",
    "winners",
]
