"""Is a site with 200,000 old jobs as quick as an empty one? `ONLY=N` takes another number."""

import contextlib
import functools
import hashlib
import json
import random
import signal
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.daemons import Daemon
from benchmarks.paths import ROOT, TRIMFLEET
from trimfleet.core.history import Grouping
from trimfleet.scheduler.store.engines import engine_for, migrate
from trimfleet.transport import authority
from trimfleet.transport.identity import Identity, Role

JOBS, TARGET_S = 200_000, 2.0
_TEAMS, _USERS_A_TEAM, _MODELS_A_TEAM, _PROJECTS = 8, 5, 100, 30
_EVENTS_A_JOB, _YEAR_S = 8, 365 * 86_400
_RELEASED = ROOT / "tests/compatibility/releases/0.1.0/state/scheduler/trimfleet.db"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _old_jobs(count: int) -> Iterator[dict[str, Any]]:
    """Variations of a real job, over a year. Each is changed in place to give the next."""
    with contextlib.closing(sqlite3.connect(f"file:{_RELEASED}?immutable=1", uri=True)) as real:
        job = json.loads(real.execute("SELECT body FROM jobs ORDER BY number").fetchone()[0])
    chance, files, now = random.Random(0), job["result"]["evaluation"]["files"], time.time()
    for number in range(count):
        # The first team is the largest by far, with about a third of the jobs.
        team = int(_TEAMS * chance.random() ** 2)
        name = f"model-{team}-{chance.randrange(_MODELS_A_TEAM)}"
        job["id"], job["group"] = _digest(number)[:12], _digest(number)[12:24]
        job["team"], job["owner"] = f"team{team}", f"user{team}-{chance.randrange(_USERS_A_TEAM)}"
        job["name"], job["analysis"] = name, _digest(name)
        job["state"] = chance.choices(("done", "failed", "cancelled"), (90, 5, 5))[0]
        job["created_at"] = now - _YEAR_S * (1 - number / count)
        job["selector"]["labels"] = {"zone": chance.choice("abc")}
        job["tags"] = {"project": f"p{chance.randrange(_PROJECTS)}", "from": "ci"}
        job["tune"]["source"]["blob"] = _digest(number, "source")
        files.update({each: _digest(number, each) for each in files})
        yield job


def _fill(folder: Path, count: int) -> None:
    """Writes a store of revision 3, and an empty file for each blob that its jobs keep."""
    (blobs := folder / "blobs").mkdir(parents=True)
    engine = engine_for(path := folder / "trimfleet.db")
    with engine.begin() as connection:
        migrate(connection, path, "3")
    engine.dispose()
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for job in _old_jobs(count):
            row = (job["id"], job["state"], job["owner"], job["group"], json.dumps(job))
            database.execute(
                "INSERT INTO jobs (id, state, owner, group_id, body) VALUES (?, ?, ?, ?, ?)", row
            )
            database.executemany(
                "INSERT INTO events VALUES (?, ?, ?, 'epoch', 'the model takes 4.2 ms', '{}')",
                [(job["id"], n + 1, job["created_at"] + n) for n in range(_EVENTS_A_JOB)],
            )
            for digest in (job["analysis"], *job["result"]["evaluation"]["files"].values()):
                (blobs / digest).open("w").close()


def _timed(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def _migrate(path: Path) -> None:
    engine = engine_for(path)
    with engine.begin() as connection:
        migrate(connection, path)
    engine.dispose()


def _start(scheduler: Daemon) -> None:
    scheduler.log.unlink(missing_ok=True)
    scheduler.start()
    while "event=serving" not in scheduler.log.read_text():
        assert scheduler.process.poll() is None, scheduler.log.read_text()
        time.sleep(0.01)


def _certificates(folder: Path) -> dict[str, Path]:
    authority.create(folder / "ca", 1000)
    holders = {
        "scheduler": Identity(Role.SCHEDULER, "head"),
        "admin": Identity(Role.ADMIN, "root"),
        "user": Identity(Role.USER, "user0-0", team="team0"),
    }
    for name, holder in holders.items():
        hosts = ["localhost"] if holder.role is Role.SCHEDULER else []
        authority.issue(folder / "ca", holder, hosts, 100, folder / f"tls-{name}")
    return {name: folder / f"tls-{name}" for name in holders}


def _load_live_page(scheduler: Daemon, tls: Path) -> None:
    port = urllib.parse.urlsplit(scheduler.log.read_text().partition("url=")[2].split()[0]).port
    context = ssl.create_default_context(cafile=tls / "ca.pem")
    context.load_cert_chain(tls / "cert.pem", tls / "key.pem")
    with urllib.request.urlopen(f"https://localhost:{port}/", context=context) as page:
        assert b"Jobs running" in page.read()


def site_with(count: int, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """The seconds of each thing that has the target, and of the upgrade's one-off steps.

    The commands run right after the start, while the first sweep goes through the blobs.
    """
    tls = _certificates(folder)
    (config := folder / "scheduler.toml").write_text("use_teams = true\n")
    flags = (f"--config={config}", f"--tls={tls['scheduler']}")
    scheduler = Daemon(folder, "scheduler", "scheduler", *flags)
    _fill(state := scheduler.state / "scheduler", count)

    def command(caller: str, *words: str) -> float:
        line = [TRIMFLEET, *words, f"--scheduler={scheduler.address}", f"--tls={tls[caller]}"]
        return _timed(lambda: subprocess.run(line, check=True, capture_output=True))

    with contextlib.ExitStack() as stack:
        stack.callback(scheduler.signal_all, signal.SIGKILL)
        once = {"migration": _timed(lambda: _migrate(state / "trimfleet.db"))}
        once["first start, which writes the inventories"] = _timed(lambda: _start(scheduler))
        scheduler.stop()
        assert len(list((state / "blobs/inventories").iterdir())) == count
        times = {"start-up": _timed(lambda: _start(scheduler))}
        for caller in ("admin", "user"):
            loading = functools.partial(_load_live_page, scheduler, tls[caller])
            times[f"live page, as {caller}"] = _timed(loading)
            times[f"jobs, as {caller}"] = command(caller, "jobs")
            for by in Grouping:
                times[f"usage --by {by}, as {caller}"] = command(caller, "usage", f"--by={by}")
        scheduler.stop()
    return times, once


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        empty, full = site_with(0, Path(first)), site_with(count, Path(second))
    targets, once = (
        {name: {"empty_s": before[name], f"{count}_jobs_s": after[name]} for name in after}
        for before, after in zip(empty, full, strict=True)
    )
    for name, took_s in full[0].items():
        targets[name]["under_target"] = took_s < TARGET_S
    harness.report(targets, once)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else JOBS)
