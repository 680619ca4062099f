"""A PostgreSQL server of the tests' own, on loopback."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from support.processes import eventually
from support.programs import free_address, missing, run

PASSWORD = "s3cr@t"


def _programs():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    if not any(found):
        missing("not installed: PostgreSQL")
    return Path(next(filter(None, found))).resolve().parent


class Postgres:
    def __init__(self, folder):
        self._bin, self._data, self._names = _programs(), folder / "data", itertools.count()
        self.address, self._log = free_address(), folder / "log"
        # It refuses root. Popen's own `user` would fork this process, which gRPC does not survive.
        self._who = ["setpriv", "--reuid=nobody"] * (os.geteuid() == 0)
        (folder / "password").write_text(PASSWORD)
        if self._who:
            shutil.chown(folder, "nobody")
        flags = ("--username=owner", f"--pwfile={folder}/password", "--auth=scram-sha-256")
        run(
            *self._who,
            self._bin / "initdb",
            self._data,
            *flags,
            "--no-sync",
            "-E",
            "UTF8",
            "--locale=C",
            cwd="/",
        )

    def url(self, database):
        return f"postgresql://owner:{PASSWORD.replace('@', '%40')}@{self.address}/{database}"

    def rows(self, url, query):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []

    def create(self, options=""):
        name = f"site{next(self._names)}"
        self.rows(self.url("postgres"), f"create database {name} {options}")
        return self.url(name)

    def _answers(self):
        assert self.process.poll() is None, self._log.read_text()
        with contextlib.suppress(psycopg.OperationalError):
            return self.rows(self.url("postgres"), "select 1")

    def start(self):
        host, port = self.address.split(":")
        with self._log.open("a") as log:
            command = [self._bin / "postgres", "-D", self._data, "-h", host, "-p", port, "-k", ""]
            self.process = subprocess.Popen([*self._who, *command], stderr=log, cwd="/")
        eventually(self._answers)

    def crash(self):
        """With no checkpoint, so its next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.crash()
