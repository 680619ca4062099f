"""Pools on a real Slurm, with real agents."""

import json
import signal

import psutil
import pytest

from benchmarks.daemons import layers
from support import slurm as slurm_support
from support.processes import TRIMFLEET, eventually
from support.programs import run
from trimfleet.client import Budget, Client, JobState, Search, StopRule
from trimfleet.transport import authority
from trimfleet.transport.identity import Identity, Role

pytestmark = pytest.mark.slurm
TRIALS = 150


@pytest.fixture(scope="module")
def slurm():
    with slurm_support.running() as cluster:
        yield cluster


def pool(name="spot", **keys):
    keys = {
        "partition": "spot",
        "cores": 1,
        "max_agents": 2,
        "idle": "10s",
        "start_up": "5s",
    } | keys
    return f'[[pools]]\nname = "{name}"\n' + "".join(
        f"{k} = {json.dumps(v)}\n" for k, v in keys.items()
    )


def start(site, slurm, config, *flags):
    config = f'ask_slurm_every = "0.5s"\n{config}'
    site.scheduler = site.daemon(
        "scheduler", "scheduler", "--http=off", *flags, config=config, env=slurm.environment
    )
    return Client(site.scheduler.address, site.folder / "ann" if flags else None)


def certificates(site):
    for name in ("ca", "pool-ca"):
        authority.create(site.folder / name, 1)
    for who, hosts in (
        (Identity(Role.SCHEDULER, "main"), ["localhost"]),
        (Identity(Role.USER, "ann"), []),
    ):
        authority.issue(site.folder / "ca", who, hosts, 1, site.folder / who.name)
    return "--tls", site.folder / "main"


def submit(site, client, trials=TRIALS):
    budget, search = Budget(trials=trials, deadline_s=1), Search("random", stop=StopRule.BUDGET)
    return client.submit(layers(site.folder / "m.onnx", 1, depth=6), budget=budget, search=search)[
        0
    ]


def working(client):
    return [a.name for a in client.agents() if a.state == "ready" and a.devices[0].trials]


def test_a_job_grows_from_no_agents_to_two_survives_a_preemption_and_leaves_nothing(site, slurm):
    config = 'pool_ca = "pool-ca"\n' + pool(
        revocable=True, price_per_hour=0.3, logs=str(site.folder)
    )
    client = start(site, slurm, config, *certificates(site))
    assert client.agents() == [] and slurm.jobs() == []
    job = submit(site, client)
    eventually(lambda: len(working(client)) == 2)
    allocated = slurm.jobs()
    assert slurm.run("squeue", "--noheader", "--format=%m").split() == ["4.50G"] * 2

    site.scheduler.kill()
    site.scheduler.start()
    eventually(lambda: len(working(client)) == 2)
    assert slurm.jobs() == allocated and client.pools()[0].ready == 2  # Adopted, not replaced.

    urgent = slurm.run(
        "sbatch", "--parsable", "-p", "urgent", "-o", "/dev/null", "--wrap", "sleep 600"
    )
    eventually(lambda: client.pools()[0].revocations == 1)
    assert len(set(slurm.jobs("preempted")) & set(allocated)) == 1
    assert client.get(job.id).state is JobState.RUNNING
    assert client.get(job.id).forecast.money.high > 0
    job = client.wait(job.id)
    trials = [each.trial for each in client.trials(job.id)]
    assert (
        job.state is JobState.DONE
        and len({(t.candidate.workload, t.candidate.key) for t in trials}) == TRIALS
    )
    assert {trial.outcome for trial in trials} <= {"ok", "invalid"}
    assert len({trial.agent for trial in trials}) == 2
    eventually(lambda: slurm.jobs() == [urgent] and not client.agents())
    slurm.run("scancel", urgent)
    (status,) = client.pools()
    assert (
        status.start_up_s > 0 and status.lifetime_s > 0 and status.money > 0 and not status.reason
    )
    logs = "".join(path.read_text() for path in site.folder.glob("trimfleet-*.log"))
    assert " tls\n" in logs and "Traceback" not in logs

    flags = ("--scheduler", site.scheduler.address, "--tls", site.folder / "ann", "--json")
    planned = run(TRIMFLEET, "plan", layers(site.folder / "n.onnx", 2), "--deadline", "2h", *flags)
    assert "imported here" in planned.stderr
    assert json.loads(planned.stdout)["mixes"][0]["agents"] == {"spot": 1}
    eventually(lambda: slurm.jobs() == [])


def test_an_agent_killed_without_notice_is_replaced_and_they_leave_a_scheduler_that_has_gone(
    site, slurm
):
    client = start(site, slurm, pool(revocable=True, max_agents=1, cores=0))
    job = submit(site, client, 60)
    (first,) = eventually(lambda: working(client))
    slurm.run("scancel", "--signal=KILL", "--full", *slurm.jobs())
    eventually(lambda: working(client) not in ([], [first]))
    assert set(client.wait(job.id).progress.outcomes) <= {"ok", "invalid"}
    site.scheduler.signal_all(signal.SIGKILL)
    assert slurm.jobs()
    eventually(lambda: slurm.jobs() == [])
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if "trimfleet.agent" in str(p.info["cmdline"])
    ]


def test_pools_that_fail_back_off_and_say_why(site, slurm):
    (site.folder / "agent.toml").write_text("cashe = 1")
    faults = {
        "invalid partition": {"partition": "absent"},
        "exit status 127": {"python": "/absent/python"},
        "Did you mean `cache`": {"agent_config": f"{site.folder}/agent.toml"},
        "Memory specification": {"memory": "1024GiB"},
        "PENDING (PartitionDown)": {"partition": "closed"},
    }
    config = "".join(pool(f"p{n}", min_agents=1, **keys) for n, keys in enumerate(faults.values()))
    client = start(site, slurm, config)
    job = submit(site, client)
    for number, cause in enumerate(faults):
        eventually(lambda n=number, cause=cause: cause in client.pools()[n].reason)
    eventually(lambda: "exit status 127" in client.get(job.id).activity)
    eventually(lambda: client.pools()[0].retry_in_s > 10)
    assert site.scheduler.log.read_text().count('event="allocation failed" pool=p0') == 2
    site.scheduler.kill()
    start(site, slurm, "")  # With its pools gone from the config, it withdraws what they asked for.
    eventually(lambda: slurm.jobs() == [])
