"""Mutual TLS, roles, and where a daemon will listen."""

import hashlib
import shutil
import stat
import time

import numpy as np
import pytest
from msgspec.structs import replace

from support.processes import Command, eventually
from trimfleet.client import Budget, Client
from trimfleet.core import errors
from trimfleet.core.text.config import Tls
from trimfleet.proto.convert import message
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import agent_pb2, agent_pb2_grpc, blobs_pb2, scheduler_pb2, site_pb2
from trimfleet.transport import authority, channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.dialling import verified_peer
from trimfleet.transport.identity import Identity, Role


def issue(site, role, name, days=100, ca="ca"):
    if not (site.folder / ca).exists():
        authority.create(site.folder / ca, 1000)
    hosts = ["localhost"] * (role in ("agent", "scheduler"))
    authority.issue(
        site.folder / ca, Identity(Role(role), name), hosts, days, site.folder / f"tls-{name}"
    )
    return site.folder / f"tls-{name}"


def secure(site, *agents):
    issue(site, "scheduler", "head")
    (site.folder / "deny").write_text("")
    files = "\n".join(f'{kind} = "tls-head/{kind}.pem"' for kind in ("ca", "cert", "key"))
    site.start_scheduler(*agents, config=f'[tls]\n{files}\ndeny = "deny"')
    site.client = client_of(site, "admin", "root")


def client_of(site, role, name, **options):
    return Client(site.scheduler.address, issue(site, role, name, **options), patience_s=0)


def refused(call):
    try:
        call()
    except errors.DeniedError as error:
        return str(error)
    return ""


def test_a_job_runs_over_tls_and_agents_obey_only_a_scheduler_or_an_admin(site):
    secure(site)
    agent = site.agent("worker", "--tls", issue(site, "agent", "worker"))
    ann = client_of(site, "user", "ann")
    done = ann.wait(ann.submit(site.model(), budget=Budget(trials=1))[0].id)
    assert (done.state, done.owner) == ("done", "ann")
    ann.download(done.id, site.folder / "out")
    assert ann.measure(site.folder / "out").agent == "worker"
    (site.folder / "out/model.so").write_text("other code")
    assert "only an admin" in refused(lambda: ann.measure(site.folder / "out"))
    assert set(site.status("worker").description.isolation.values()) == {True}

    def describe(name):
        channel = channels.channel(
            agent.address, Credentials(Tls.in_folder(site.folder / f"tls-{name}"))
        )
        with translated("the agent"):
            agent_pb2_grpc.AgentServiceStub(channel).Describe(agent_pb2.DescribeRequest())

    assert [bool(refused(lambda n=n: describe(n))) for n in ("root", "head", "ann", "worker")] == [
        False,
        False,
        True,
        True,
    ]
    with pytest.raises(errors.DeniedError, match="role scheduler"):
        Client(agent.address, site.folder / "tls-root").agents()
    (site.folder / "deny").write_text("agent/worker\n")
    assert "deny list" in site.await_state("worker", "unfit").reason


def test_users_change_only_their_own_jobs(site):
    secure(site, "a")
    ann, bob = client_of(site, "user", "ann"), client_of(site, "user", "bob")
    model = site.model()
    (job,), (other,) = (
        ann.submit(model, request_id="1"),
        bob.submit(model, request_id="1", resume=True),
    )
    assert other.id != job.id
    for change in (bob.pause, bob.resume, bob.cancel):
        assert "belongs to ann" in refused(lambda change=change: change(job.id))
    assert "role admin" in refused(lambda: ann.drain("a"))
    for teach in (ann.import_records, ann.import_filter):
        assert "role admin" in refused(lambda teach=teach: teach(model))
    assert "role admin" in refused(lambda: ann.prune_records(agent="a"))
    assert "role admin" in refused(ann.train_filter)
    assert ann.filters()[-1].number == 0
    assert "role user or admin" in refused(lambda: client_of(site, "agent", "x").submit(model))
    assert bob.get(job.id).state == "running"
    assert ann.cancel(job.id).state == site.client.cancel(other.id).state == "cancelled"


def test_a_digest_gives_no_access_to_another_users_model_or_sample(site):
    secure(site, "a")
    ann, bob = client_of(site, "user", "ann"), client_of(site, "user", "bob")
    model, sample = site.model(), site.folder / "sample.npz"
    np.savez(sample, x0=np.ones((21, 48), np.float32))
    source = bob.get(ann.submit(model, inputs=sample)[0].id).tune.source

    def fetch(client, digest):
        with translated("the scheduler"):
            answers = client._blobs.GetBlob(blobs_pb2.GetBlobRequest(digest=digest))
            return hashlib.sha256(b"".join(each.chunk for each in answers)).hexdigest()

    for digest in (source.blob, source.sample):
        assert fetch(ann, digest) == fetch(site.client, digest) == digest
        assert "another user's" in refused(lambda digest=digest: fetch(bob, digest))

    # Nor by having an agent work on it.
    (own,) = bob.submit(site.model())
    mine = own.tune.source
    for stolen in (
        source,
        replace(mine, sample=source.sample),
        replace(mine, weights=(source.blob,)),
    ):
        tune = replace(own.tune, source=stolen)
        job = message(scheduler_pb2.SubmitJobRequest, name="x", request_id="x", tune=tune)
        analysis = message(site_pb2.AnalyzeModelRequest, source=stolen)
        for call in ((bob._jobs.SubmitJob, job), (bob._site.AnalyzeModel, analysis)):
            assert "another user's" in refused(lambda call=call: bob._call(*call))

    bob.submit(model)  # Whoever has the same file uploads it, and may then use it.
    assert fetch(bob, source.blob) == source.blob
    assert refused(lambda: fetch(bob, source.sample))


def test_no_certificate_or_a_strangers_gets_nowhere(site):
    secure(site)
    with pytest.raises(errors.UnavailableError, match="--tls"):
        Client(site.scheduler.address, patience_s=0).agents()
    stranger = issue(site, "admin", "stranger", ca="other-ca")
    with pytest.raises(errors.DeniedError, match="not trusted"):
        Client(site.scheduler.address, stranger).agents()
    shutil.copy(site.folder / "ca/ca.pem", stranger)
    with pytest.raises(errors.UnavailableError, match="its CA issued your certificate"):
        Client(site.scheduler.address, stranger, patience_s=0).agents()


def test_one_identity_is_denied_without_a_restart_even_in_mid_watch(site):
    secure(site)
    ann = client_of(site, "user", "ann")
    watch = ann.watch(ann.submit(site.model())[0].id)
    next(watch)
    (site.folder / "deny").write_bytes(b"\xef\xbb\xbf# left\r\n Ann  # laptop lost\r\n")
    assert "deny list" in refused(lambda: list(watch))
    assert refused(ann.agents)
    assert site.client.agents() == []


def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(site):
    secure(site)
    own = Credentials(Tls.in_folder(site.folder / "tls-root"))

    def days_left():
        return round(verified_peer(site.scheduler.address, own, Role.SCHEDULER).days_left)

    assert days_left() == 100
    issue(site, "scheduler", "head", days=200)
    eventually(lambda: days_left() == 200)
    (site.folder / "tls-head/cert.pem").write_text("half written")
    eventually(
        lambda: days_left() == 200 and "keeping the previous" in site.scheduler.log.read_text()
    )


def test_an_open_client_takes_up_its_renewed_certificate(site):
    site.start_scheduler(tls=issue(site, "scheduler", "head"))
    client = Client(site.scheduler.address, issue(site, "user", "ann", days=4 / 86_400))
    ends_at = time.time() + 4
    assert client.agents() == []
    issue(site, "user", "ann")
    time.sleep(max(0, ends_at - time.time()) + 1.1)
    assert client.agents() == []


def test_expiry_is_warned_of_and_enforced_on_open_connections(site):
    site.start_scheduler(tls=issue(site, "scheduler", "head", days=3))
    eventually(lambda: "expires in 3.0 days" in site.scheduler.log.read_text())
    said, ends_at = [], time.time() + 4
    brief = Client(
        site.scheduler.address, issue(site, "user", "ann", days=4 / 86_400), say=said.append
    )
    assert "expires in" in said[0]
    assert brief.agents() == []
    assert "has expired" in eventually(lambda: refused(brief.agents))
    assert time.time() > ends_at - 1


def test_certs_from_the_command_line(tmp_path):
    def certs(*args):
        return Command("certs", *args, cwd=tmp_path).finish()

    assert certs("init", "ca").status == 0
    assert "never replaced" in certs("init", "ca").stderr
    assert "--host" in certs("issue", "ca", "agent", "a", "--out", "a").stderr
    assert certs("issue", "ca", "agent", "a", "--host", "127.0.0.1", "--out", "a").status == 0
    assert "certificate of agent/a" in certs("issue", "ca", "user", "b", "--out", "a").stderr
    assert str(Credentials(Tls.in_folder(tmp_path / "a")).identity) == "agent/a"
    assert stat.S_IMODE((tmp_path / "a/key.pem").stat().st_mode) == 0o600
    wrong = Command("scheduler", "--listen", "unix:s", "--tls", "a", cwd=tmp_path).finish()
    assert (wrong.status, "not for the role scheduler" in wrong.stderr) == (2, True)


@pytest.mark.parametrize("role", ["agent", "scheduler"])
def test_without_tls_a_daemon_stays_local(role):
    command = Command(role, "--listen", "0.0.0.0:7400").finish()
    assert (command.status, "without TLS" in command.stderr) == (2, True)


def test_a_socket_is_its_owners_and_is_not_taken_over(site):
    site.start_scheduler()
    assert stat.S_IMODE((site.folder / "scheduler.sock").stat().st_mode) == 0o600
    second = Command("scheduler", "--listen", site.scheduler.address).finish()
    assert (second.status, "another program" in second.stderr) == (2, True)
    (site.folder / "file").write_text("mine")
    assert Command("scheduler", "--listen", f"unix:{site.folder}/file").finish().status == 2
    assert (site.folder / "file").read_text() == "mine"
