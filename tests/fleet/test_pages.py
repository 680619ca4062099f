"""The live page, the reports and the metrics, as a browser and Prometheus get them."""

import re
import shutil
import socket
import subprocess
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.replay import ReplayAgent
from support import programs
from support.processes import TRIMFLEET, eventually
from trimfleet.agent.metrics import agent_registry
from trimfleet.agent.streams import Streams
from trimfleet.core.budget import Budget
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase
from trimfleet.core.errors import BadInputError
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.text.config import Tls
from trimfleet.core.trial import Outcome
from trimfleet.daemons import web
from trimfleet.transport.credentials import Credentials

RULES = Path(__file__).parents[2] / "examples/prometheus"
NAME = "<script>window.ran=1<!--\"'&"
ERROR = '</table><img src="/x" onerror="window.ran=1">'


class Metered(ReplayAgent):
    """Every fourth trial fails."""

    count = 0

    async def measure(self, attempt):
        trial, self.count = await super().measure(attempt), self.count + 1
        if self.count % 4 == 0:
            trial = replace(trial, outcome=Outcome.COMPILE_ERROR, error=ERROR, measurements=())
        energy = Energy(Component.CPU_PACKAGE, Phase.RUN, EnergySource.MEASURED, "rapl", 2.0)
        return replace(trial, cost=Cost(cpu_s=0.5, energy=(energy,)))


def url_of(daemon):
    return re.search(r"url=(\S+)", daemon.log.read_text())[1]


def ask(url, path, method="GET", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def two_jobs(site):
    """One that is done, and one that waits for an agent."""
    agent = site.replay("a", 0, Metered)
    registry = agent_registry(agent.streams, ["cpu0"], site.folder, None)
    client = site.start_scheduler("a")
    assert samples(ask(url_of(site.scheduler), "/metrics")[1])["trimfleet_jobs", "done"] == 0
    model = site.model().rename(site.folder / f"{NAME}.onnx")
    done = client.wait(client.submit(model, budget=Budget(trials=12))[0].id)
    (waiting,) = client.submit(site.model(), labels={"rack": "none"})
    eventually(lambda: "waiting for an agent" in client.get(waiting.id).activity)
    assert agent.count == done.progress.trials == 12
    return done, waiting, registry


def test_a_browser_shows_users_text_as_text_and_fetches_nothing(site, tmp_path):
    programs.require("chromium")
    done, waiting, _ = two_jobs(site)
    url, saved = url_of(site.scheduler), tmp_path / "report.html"
    blobs = Blobs(site.scheduler.state / "scheduler/blobs")
    shutil.copy(blobs.existing(done.result.evaluation.files["report.html"]), saved)
    flags = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, asked, complaints = browser.new_page(), set(), []
        page.on("request", lambda request: asked.add(request.url))
        page.on("console", lambda said: complaints.append(said.text))
        page.on("pageerror", complaints.append)
        pages = {
            url: [NAME, "24 J measured", "waiting for an agent", "ready"],
            f"{url}jobs/{waiting.id}": ["Still running", "has not been imported", "absent"],
            f"{url}jobs/{done.id}": [NAME, ERROR],
            saved.as_uri(): [NAME, ERROR, "3 failed", f"reproduce {done.id} 4", "12 of 12 trials"],
        }
        for address, texts in pages.items():
            page.goto(address)
            shown, markup, ran = page.evaluate(
                "[document.body.innerText, document.querySelector('script, img'), window.ran]"
            )
            assert [text for text in texts if text not in shown] == []
            assert not markup and not ran
        assert page.inner_text("h1") == f"{NAME} done"
        assert page.locator("#latency circle").count() >= 2
        ink = "getComputedStyle(document.body).color"
        light = page.evaluate(ink)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(ink) != light
    assert asked == set(pages) and complaints == []


def test_work_is_counted_once_and_only_this_host_may_read(site):
    done, waiting, agent = two_jobs(site)
    seen = samples(generate_latest(agent).decode())
    assert seen["trimfleet_agent_trials_total", "cpu0", "ok"] == 9
    assert seen["trimfleet_agent_trial_energy_joules_total", "cpu0", "measured"] == 24
    url = url_of(site.scheduler)
    seen = samples(ask(url, "/metrics")[1])
    assert seen["trimfleet_jobs", "running"] == seen["trimfleet_jobs_without_agent",] == 1
    site.client.cancel(waiting.id)
    for _ in range(2):
        seen = samples(ask(url, "/metrics")[1])
        jobs = [seen["trimfleet_jobs", state] for state in ("running", "done", "cancelled")]
        assert jobs == [0, 1, 1]
        assert seen["trimfleet_trials_total", "compile_error"] == 3
        assert seen["trimfleet_energy_joules_total", "measured"] == 24
        assert ("trimfleet_energy_joules_total", "estimated") not in seen
    assert waiting.id not in ask(url, "/?after=2")[1] and waiting.id in ask(url, "/")[1]
    site.client.delete(done.id)
    counters = {name: value for name, value in seen.items() if name[0].endswith("_total")}
    now = samples(ask(url, "/metrics")[1])
    assert [name for name, value in counters.items() if now[name] < value - 1e-9] == []
    assert done.id not in ask(url, "/")[1] and ask(url, f"/jobs/{done.id}")[0] == 404
    assert ask(url, "/", Host="localhost.example.com")[0] == 403
    assert ask(url, "/", Host="localhost:9")[0] == 200
    assert ask(url, "/", "POST")[0] == 405
    assert (ask(url, "/jobs/none")[0], ask(url, "/?after=x")[0]) == (404, 400)
    assert site.scheduler.stop() == 0


def test_the_alert_rules_work_and_name_only_exported_metrics(site, tmp_path):
    programs.require("promtool")
    programs.run("promtool", "check", "rules", RULES / "alerts.yml")
    programs.run("promtool", "test", "rules", RULES / "alerts.test.yml")
    site.start_scheduler()
    url = url_of(site.agent("a", "--metrics", programs.free_address()))
    assert (ask(url, "/")[0], ask(url, "/metrics", Host="example.com")[0]) == (404, 403)
    scrapes = [ask(each, "/metrics")[1] for each in (url, url_of(site.scheduler))]
    for scrape in scrapes:
        programs.run("promtool", "check", "metrics", input=scrape)
    ca, own = tmp_path / "ca", tmp_path / "own"
    programs.run(TRIMFLEET, "certs", "init", ca)
    programs.run(TRIMFLEET, "certs", "issue", ca, "agent", "a", "--host=localhost", "--out", own)
    with_tls = agent_registry(Streams(1), [], tmp_path, Credentials(Tls.in_folder(own)))
    scrapes.append(generate_latest(with_tls).decode())
    named = set(re.findall(r"trimfleet_\w+", (RULES / "alerts.yml").read_text()))
    assert named and named <= {name for scrape in scrapes for name, *_ in samples(scrape)}


def test_a_taken_port_is_an_error_unless_it_is_the_default(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with web.listening(address, "http", or_any_port=True) as other:
            assert other.getsockname()[0] == "127.0.0.1" and address not in web.url_of(other)
        flags = ["--listen", programs.free_address(), "--state", tmp_path, "--http", address]
        done = subprocess.run([TRIMFLEET, "scheduler", *flags], capture_output=True, text=True)
    assert done.returncode == 2 and "already in use. Give another --http" in done.stderr


def test_a_unix_socket_is_its_owner_s_and_is_not_taken_over(site):
    path = site.folder / "http.sock"
    with web.listening(f"unix:{path}", "http"):
        assert path.stat().st_mode & 0o777 == 0o600
        with pytest.raises(BadInputError, match="another program"):
            web.listening(f"unix:{path}", "http").__enter__()
    assert not path.exists()


def test_an_address_beyond_loopback_needs_consent():
    with pytest.raises(BadInputError, match="expose_http = true"):
        web.require_private("0.0.0.0:7480", "http", exposed=False)
    web.require_private("0.0.0.0:7480", "http", exposed=True)
