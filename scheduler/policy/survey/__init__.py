"""Within one model: which task gets the next trials, and when tuning stops. Pure."""

from trimfleet.scheduler.policy.survey.incumbent import Overruling
from trimfleet.scheduler.policy.survey.pace import Interval
from trimfleet.scheduler.policy.survey.stop import Stop
from trimfleet.scheduler.policy.survey.survey import Proposal, Survey

__all__ = ["Interval", "Overruling", "Proposal", "Stop", "Survey"]
