"""How `tune` reports a job that did not finish."""

import pytest

from trimfleet.client.tuning import _finished
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.job import Job, JobState


@pytest.mark.parametrize(
    ("reason", "said"),
    [("", "paused by another command"), ("the quota is spent", "paused: the quota is spent")],
)
def test_a_paused_job_says_who_paused_it(reason, said):
    job = Job("id", "tiny", state=JobState.PAUSED, pause_reason=reason)
    with pytest.raises(TrimfleetError, match=said):
        _finished(None, [job], lambda: None)
