"""Usage and trials of past jobs, from a real scheduler with replaying agents."""

import csv
import datetime
import io

import pytest
from msgspec.structs import replace

from benchmarks.replay import ReplayAgent
from support.processes import Command
from trimfleet.client import Budget
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase
from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.text.moments import parse_moment
from trimfleet.core.trial import Outcome

FORMULA = '=HYPERLINK("x"), é'


class Metered(ReplayAgent):
    """Every trial takes 5 J. On the agent `broken` they are estimated, and the trial fails."""

    async def measure(self, attempt):
        trial, broken = await super().measure(attempt), self.description.name == "broken"
        source = EnergySource.ESTIMATED if broken else EnergySource.MEASURED
        energy = (Energy(Component.CPU_PACKAGE, Phase.RUN, source, "", 5.0),)
        trial = replace(trial, cost=Cost(1e6, 1, 1, 0, energy, None if broken else 0.25))
        failed = replace(trial, outcome=Outcome.TIMEOUT, error=FORMULA, measurements=())
        return failed if broken else trial


def test_usage_counts_failed_jobs_and_keeps_estimates_apart(site):
    site.replay("sound", kind=Metered, labels={"rack": "1", "team": "a"})
    site.replay("broken", kind=Metered, labels={"rack": "2"})
    client = site.start_scheduler("sound", "broken")

    def run(name, **labels):
        return client.wait(
            client.submit(site.model(), name=name, labels=labels, budget=Budget(trials=4))[0].id
        )

    def table(*args):
        command = Command(*args, "--csv", "--scheduler", site.scheduler.address).finish()
        return list(csv.DictReader(io.StringIO(command.stdout)))

    run("first", rack="1", team="a")
    since = datetime.datetime.now()
    assert run(FORMULA, rack="2").state == "failed"
    (total,) = client.usage()
    assert (total.key, total.jobs, total.failed, total.trials) == ("local", 2, 1, 8)
    assert (total.measured_j, total.money) == (20, 1)
    assert total.estimated_j == pytest.approx(20, abs=0.01)  # With the scheduler's own part.
    by_label = {each.key: each.money for each in client.usage(by="label")}
    assert by_label == {"rack=1": 1, "rack=2": None, "team=a": 1}
    assert [each.key for each in client.usage(until=since, by="model")] == ["first"]
    (row,) = table("usage", "--by", "model", "--since", since.isoformat())
    assert (row["model"], row["measured_j"], row["failed"]) == (f"'{FORMULA}", "", "1")

    rows = table("trials", FORMULA)
    assert [(r["number"], r["outcome"], r["error"]) for r in rows] == [
        (str(n), "timeout", f"'{FORMULA}") for n in range(1, 5)
    ]
    with pytest.raises(NotFoundError, match=r"The newest: \w+ \(=HYP"):
        client.trials("nobody")
    with pytest.raises(NotFoundError, match="has 4 trials"):
        client.reproduce("first", 5)
    with pytest.raises(NotFoundError, match="Its tasks: x, y, z"):
        client.explain("first", "w")


def test_dates():
    assert parse_moment(" 2026-03-01 ") == datetime.datetime(2026, 3, 1).astimezone()
    assert parse_moment("2026-03-01t14:00z").timestamp() == 1772373600
    ago = datetime.datetime.now().astimezone() - parse_moment("30 D")
    assert ago.total_seconds() == pytest.approx(30 * 86400, abs=60)
    with pytest.raises(BadInputError, match="months or minutes"):
        parse_moment("1M")
    for text in ("01/02/2026", "2026-13-01", "", "99999999999d"):
        with pytest.raises(BadInputError, match="2026-03-01"):
            parse_moment(text)
