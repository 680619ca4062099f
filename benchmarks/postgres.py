"""A PostgreSQL server of our own, on loopback."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psycopg

PASSWORD = "s3cr@t"


def programs() -> Path | None:
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(each).resolve().parent for each in found if each), None)


class Postgres:
    def __init__(self, folder: Path, binaries: Path) -> None:
        self._bin, self._data, self._log = binaries, folder / "data", folder / "log"
        self._names = itertools.count()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = str(probe.getsockname()[1])
        # It refuses root. Popen's own `user` would fork this process, which gRPC does not survive.
        self._who = ["setpriv", "--reuid=nobody"] * (os.geteuid() == 0)
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        if self._who:
            shutil.chown(folder, "nobody")
        command = [*self._who, str(binaries / "initdb"), str(self._data), "--no-sync", "--locale=C"]
        command += ["-EUTF8", "-Uowner", f"--pwfile={folder}/password", "--auth=scram-sha-256"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/")

    def url(self, database: str) -> str:
        return (
            f"postgresql://owner:{PASSWORD.replace('@', '%40')}@127.0.0.1:{self._port}/{database}"
        )

    @staticmethod
    def rows(url: str, query: str) -> list[Any]:
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []

    def create(self, options: str = "") -> str:
        name = f"site{next(self._names)}"
        self.rows(self.url("postgres"), f"create database {name} {options}")
        return self.url(name)

    def start(self) -> None:
        command = [*self._who, str(self._bin / "postgres"), "-D", str(self._data), "-k", ""]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, "-h", "127.0.0.1", "-p", self._port], stderr=log, cwd="/"
            )
        while self.process.poll() is None:
            with contextlib.suppress(psycopg.OperationalError):
                self.rows(self.url("postgres"), "select 1")
                return
            time.sleep(0.05)
        raise RuntimeError(self._log.read_text())

    def crash(self) -> None:
        """With no checkpoint, so its next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)


@contextlib.contextmanager
def running() -> Iterator[Postgres]:
    if (binaries := programs()) is None:
        raise SystemExit("this needs PostgreSQL's server programs, as in Debian's postgresql")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = Postgres(Path(folder), binaries)
        server.start()
        try:
            yield server
        finally:
            server.crash()
