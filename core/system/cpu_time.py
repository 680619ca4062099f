"""Charges a daemon's own CPU time to the work that it does."""

import time


class CpuTab:
    """Each second since the process began is handed out exactly once."""

    def __init__(self) -> None:
        self._charged_s = 0.0

    def settle(self) -> float:
        before, self._charged_s = self._charged_s, time.process_time()
        return self._charged_s - before
