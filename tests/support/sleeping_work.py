"""Work for a fork server that needs no compiler: a child sleeps for half of its time limit."""

import time

from trimfleet.agent.workers.protocol import Ending, Reply


def warm_up(scratch):
    """There is nothing to warm."""


def perform(start):
    time.sleep(start.limits.timeout_s / 2)
    return Reply(start.id, Ending.DONE)
