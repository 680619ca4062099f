"""How long a job stands still when its scheduler or the database fails, and what it loses."""

import contextlib
import signal
import tempfile
import time
from pathlib import Path

from benchmarks import harness, postgres
from benchmarks.daemons import Daemon, layers
from trimfleet.client import Budget, Client, JobState, Search, StopRule

TRIALS = 150
_QUERY = "select attempt_id, body from trials order by number"


def measure(fault: str) -> harness.Figures:
    """Two schedulers with the default lease, and a real agent that registers with both."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(postgres.running())
        folder, url = Path(stack.enter_context(tempfile.TemporaryDirectory())), server.create()
        shared = (f"--store={url}", f"--blobs={folder}/blobs", "--http=off")
        leader, standby = (Daemon(folder, "scheduler", name, *shared) for name in "ab")
        both = f"{leader.address},{standby.address}"
        agent = Daemon(folder, "agent", "agent", f"--scheduler={both}")
        for daemon in (agent, leader, standby):
            stack.callback(daemon.start().signal_all, signal.SIGKILL)
            if daemon is leader:
                leader.ready_client(agents=1).close()
        client = stack.enter_context(Client(both))
        settings = {
            "budget": Budget(trials=TRIALS),
            "search": Search("random", stop=StopRule.BUDGET),
        }
        (job,) = client.submit(layers(folder / "model.onnx", 1, depth=6), **settings)
        while len(before := server.rows(url, _QUERY)) < TRIALS // 3:
            time.sleep(0.05)
        began = time.monotonic()
        if fault == "database-crashed":
            server.crash()
            server.start()
        else:
            leader.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            time.sleep(0.2)  # For a commit that was on its way.
        count = len(server.rows(url, _QUERY))
        while len(server.rows(url, _QUERY)) == count:
            time.sleep(0.05)
        gap_s, job = time.monotonic() - began, client.wait(job.id)
        trials = [each.trial.candidate for each in client.trials(job.id)]
        return {
            "next_trial_s": gap_s,
            "done": job.state is JobState.DONE,
            "trials": len(trials),
            "lost": len(set(before) - set(server.rows(url, _QUERY))),
            "twice": len(trials) - len({(each.workload, each.key) for each in trials}),
        }


if __name__ == "__main__":
    harness.report(harness.run_cases("standby", ("killed", "frozen", "database-crashed"), measure))
