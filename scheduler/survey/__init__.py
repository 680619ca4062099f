"""Within one model: which task gets the next trials, and when tuning stops. Pure."""

from trimfleet.scheduler.survey.pace import Interval
from trimfleet.scheduler.survey.stop import Stop
from trimfleet.scheduler.survey.survey import Proposal, Survey

__all__ = ["Interval", "Proposal", "Stop", "Survey"]
