"""Charges a daemon's own CPU time to the work that it does."""

import time


class UnchargedCpuTime:
    """A running count of the process's CPU time, which charges each second exactly once."""

    def __init__(self) -> None:
        self._charged_s = 0.0

    def settle(self) -> float:
        """The CPU seconds since the last call, or at first since the process began."""
        before, self._charged_s = self._charged_s, time.process_time()
        return self._charged_s - before
