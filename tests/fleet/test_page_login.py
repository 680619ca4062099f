"""The live page behind a login: who may read it, and whose jobs it shows them."""

import re
import shutil
import ssl
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from benchmarks.replay import ReplayAgent
from support import programs
from support.processes import TRIMFLEET, Command, eventually
from trimfleet.client import Budget, Client, Search, StopRule
from trimfleet.core.cost import Component, Energy, EnergySource, Phase
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.config import Tls, read_config
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.transport import authority
from trimfleet.transport.identity import Identity, Role

ROOT = Path(__file__).parents[2]
TLS = """
[tls]
ca = "head/ca.pem"
cert = "head/cert.pem"
key = "head/key.pem"
deny = "deny"
"""
UNKNOWN_JOB = "0" * 12


class Metered(ReplayAgent):
    async def measure(self, attempt):
        trial = await super().measure(attempt)
        energy = Energy(Component.CPU_PACKAGE, Phase.RUN, EnergySource.MEASURED, "rapl", 2.0)
        return replace(trial, cost=replace(trial.cost, energy=(energy,)))


def issue(site, name, team="", role=Role.USER, days=100):
    folder = site.folder / f"{team}{name}"
    hosts = ["localhost", "127.0.0.1"] if role in (Role.SCHEDULER, Role.AGENT) else []
    authority.issue(site.folder / "ca", Identity(role, name, team=team), hosts, days, folder)
    return folder


def start(site, settings, *agents):
    """Returns the page's URL."""
    authority.create(site.folder / "ca", 1000)
    issue(site, "head", role=Role.SCHEDULER)
    (site.folder / "deny").write_text("")
    site.start_scheduler(*agents, config=f'http = "{programs.free_address()}"\n{settings}\n{TLS}')
    return re.search(r"url=(\S+)", site.scheduler.log.read_text())[1]


class Visitor:
    """Someone who asks for pages, all on one connection."""

    def __init__(self, url, folder):
        tls = Tls.in_folder(folder)
        context = ssl.create_default_context(cafile=tls.ca)
        context.load_cert_chain(tls.cert, tls.key)
        self.connection = HTTPSConnection(urlsplit(url).netloc, timeout=60, context=context)
        self.connection.connect()
        self.connection.auto_open = False

    def get(self, path):
        self.connection.request("GET", path)
        with self.connection.getresponse() as response:
            return response.status, response.read().decode()


@pytest.fixture
def visit():
    made = []
    yield lambda url, folder: made.append(Visitor(url, folder)) or made[-1]
    for visitor in made:
        visitor.connection.close()


def test_no_route_shows_a_job_to_another_team(site, visit):
    url = start(site, 'use_teams = true\nmetrics_teams = ["crimson"]', "a")
    agent = site.replay("a", 0.01, Metered, tls=issue(site, "a", role=Role.AGENT))
    first, second = issue(site, "ann", "crimson"), issue(site, "ann", "blue")
    with Client(site.scheduler.address, first) as client:
        model = site.model().rename(site.folder / "secret.onnx")
        done = client.wait(client.submit(model, budget=Budget(trials=12))[0].id)
        tireless = Search("random", stop=StopRule.BUDGET)
        agent.trial_s = 600
        model = site.model().rename(site.folder / "hidden.onnx")
        (running,) = client.submit(model, budget=Budget(trials=99), search=tireless)
        eventually(client.ranking)
    owner, other = visit(url, first), visit(url, second)
    admin = visit(url, issue(site, "root", role=Role.ADMIN))

    # For each route: the status that the other team gets, and what the first team finds there.
    cases = {
        "/": (200, [done.id, running.id, "secret", "crimson", "24 J", "of 2 jobs", "<th>Place"]),
        "/jobs/{job}": (404, ["secret", "24 J"]),
        "/metrics": (403, ['trimfleet_energy_joules_total{source="measured"} 24']),
    }
    declared = other.get("/no/such/page")[1].partition("These exist: ")[2].strip().split(", ")
    assert sorted(declared) == sorted(cases), "each route needs a rule, and a case here"
    secrets = [text for _, texts in cases.values() for text in texts] + ["hidden"]
    for route, (status, texts) in cases.items():
        path = route.format(job=done.id)
        for allowed in (owner, admin):
            answer = allowed.get(path)
            assert answer[0] == 200 and [text for text in texts if text not in answer[1]] == []
        answer = other.get(path)
        assert answer[0] == status
        # An answer may repeat the id that was asked for, exactly as it does an unknown one.
        shown = answer[1]
        if "{job}" in route:
            shown = shown.replace(done.id, UNKNOWN_JOB)
            assert (status, shown) == other.get(route.format(job=UNKNOWN_JOB))
        assert [text for text in secrets if text in shown] == []

    assert admin.get("/")[1].count("<td>crimson") == 3 and "<th>Team" not in owner.get("/")[1]
    with Client(site.scheduler.address, site.folder / "root") as client:
        logged = [(e.user, e.team, e.action) for e in client.audit(job=done.id)]
    assert logged == [
        ("ann", "blue", "refused"),
        ("root", "", "download"),
        ("ann", "crimson", "download"),
        ("ann", "crimson", "submit"),
    ]


def test_the_page_takes_only_a_good_certificate_and_checks_it_at_each_request(site, visit):
    url = start(site, "use_teams = true")
    address, ca = urlsplit(url).netloc, site.folder / "head/ca.pem"
    anonymous = HTTPSConnection(address, context=ssl.create_default_context(cafile=ca))
    for connection in (HTTPConnection(address), anonymous):
        with pytest.raises(OSError):
            connection.request("GET", "/")
            connection.getresponse()
        connection.close()
    assert visit(url, issue(site, "a", role=Role.AGENT)).get("/")[0] == 403

    bob = visit(url, issue(site, "bob", "blue"))
    brief = visit(url, issue(site, "brief", days=4 / 86_400))
    assert brief.get("/")[0] == bob.get("/")[0] == 200
    (site.folder / "deny").write_text("bob")
    eventually(lambda: "deny list" in bob.get("/")[1])
    eventually(lambda: "has expired" in brief.get("/")[1])
    assert bob.get("/")[0] == bob.get("/no/such/page")[0] == brief.get("/")[0] == 403


def test_a_site_with_tls_keeps_its_plain_page_until_it_switches(site):
    url = start(site, "")
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", "/metrics")
    assert url.startswith("http://") and connection.getresponse().status == 200
    connection.close()


def test_a_file_for_browsers_opens_the_page(site):
    programs.require("curl")
    url, folder = start(site, "http_login = true"), issue(site, "ann")
    password = programs.run(TRIMFLEET, "certs", "browser", folder).stdout.split()[-1]
    assert (folder / "browser.p12").stat().st_mode & 0o777 == 0o600
    curl = ("curl", "--fail", "--noproxy", "*", "--cacert", folder / "ca.pem", "--cert-type", "P12")
    curl += ("--cert", f"{folder}/browser.p12:{password}")
    assert "Signed in as ann" in programs.run(*curl, url).stdout
    assert "trimfleet_jobs" in programs.run(*curl, f"{url}metrics").stdout
    assert "a user or an admin" in Command("certs", "browser", site.folder / "head").finish().stderr


def test_the_example_for_prometheus_is_valid(site):
    programs.require("promtool")
    folder = shutil.copytree(ROOT / "examples/prometheus", site.folder / "prometheus")
    authority.create(site.folder / "ca", 1000)
    shutil.copytree(issue(site, "prometheus", "monitoring"), folder / "certs/prometheus")
    assert (
        "SUCCESS" in programs.run("promtool", "check", "config", folder / "prometheus.yml").stdout
    )


def test_the_shipped_config_has_a_login_even_without_teams():
    path = ROOT / "systemd/scheduler.toml"
    assert replace(read_config(SchedulerConfig, path, {}), use_teams=False).page_has_login()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("http_login = true", r"needs \[tls\]"),
        (f"use_teams = true\nhttp_login = false\n{TLS}", "would show every team's jobs"),
        (f'metrics_teams = ["a"]\n{TLS}', "no effect without `use_teams"),
        (f'use_teams = true\nmetrics_teams = ["a, b"]\n{TLS}', "cannot be a team"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, complaint):
    (path := tmp_path / "scheduler.toml").write_text(f'listen = "127.0.0.1:7410"\n{settings}')
    with pytest.raises(BadInputError, match=complaint):
        read_config(SchedulerConfig, path, {}).validate()
