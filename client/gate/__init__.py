"""Lets a training loop run beside inference, in the steps that the SLO leaves room for."""

from trimfleet.client.gate.gate import Gate
from trimfleet.client.gate.interference import CoRun, Interference, Weight

__all__ = ["CoRun", "Gate", "Interference", "Weight"]
