import pytest

from benchmarks.chaos import KINDS, Chaos


@pytest.mark.sweep
def test_every_kind_of_fault_in_mid_batch_loses_nothing(site):
    chaos = Chaos(site.folder, seed=3)
    try:
        print(figures := chaos.run(len(KINDS)))
    finally:  # The folder is deleted, and a rare failure needs its logs.
        for log in site.folder.glob("*.log"):
            print(log.name, log.read_text(), sep="\n")
    assert figures["failures"] == figures["failed_trials"] == []
    assert figures["spoilt_files"] > 0
    assert figures["jobs_done_and_right"] == figures["jobs"] >= 2
    faults = ("lost", "counted_twice", "miscounted_jobs", "processes_left", "tracebacks")
    assert {name: figures[name] for name in faults} == dict.fromkeys(faults, 0)
