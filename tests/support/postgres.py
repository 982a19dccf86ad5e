"""A throwaway Postgres on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.commands import free_port

PASSWORD = "s3cret%40word"


def _programs():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).parent for path in found if path), None)


class Postgres:
    def __init__(self):
        self.psycopg = pytest.importorskip("psycopg", reason="the postgres extra is not installed")
        self.programs = _programs() or pytest.skip("Postgres is not installed")
        self.folder = Path(tempfile.mkdtemp(prefix="ckptmon-pg-"))
        self.port = free_port()
        # Postgres refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)
        self._run("initdb", "--no-sync", "--auth=trust", "--username=ckptmon", "--encoding=UTF8", "--locale=C")

    def _run(self, name, *args, check=True):
        command = [self.programs / name, "-D", self.folder / "data", *args]
        subprocess.run(command, user=self.user, cwd=self.folder, check=check, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -F"
        self._run("pg_ctl", "--wait", "-l", self.folder / "log", "-o", options, "start")

    def stop(self, check=True):
        self._run("pg_ctl", "--wait", "--mode=fast", "stop", check=check)

    def new_database(self):
        name = f"db_{uuid.uuid4().hex}"
        address = f"postgresql://ckptmon:{PASSWORD}@127.0.0.1:{self.port}"
        with self.psycopg.connect(f"{address}/postgres", autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return f"{address}/{name}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(check=False)
        shutil.rmtree(self.folder)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/history.db"
    return request.getfixturevalue("postgres").new_database()
