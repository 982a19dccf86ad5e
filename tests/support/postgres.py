"""A throwaway Postgres on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.commands import free_port, is_listening, wait_for

PASSWORD = "s3cret%40word"
PGBOUNCER = """
[databases]
* = host=127.0.0.1 port={server_port} user=ckptmon
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
"""


def _programs():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in found if path), None)


def _memory_folder():
    """Each database is 300 files, and some disks take seconds to delete those."""
    folder = Path("/dev/shm")
    return folder if folder.is_dir() and shutil.disk_usage(folder).free > 4 << 30 else None


class Postgres:
    def __init__(self):
        self.psycopg = pytest.importorskip("psycopg", reason="the postgres extra is not installed")
        self.programs = _programs() or pytest.skip("Postgres is not installed")
        self.folder = Path(tempfile.mkdtemp(prefix="ckptmon-pg-", dir=_memory_folder()))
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

    def client(self, name, *args):
        """Runs psql, pg_dump or pg_restore, and returns what it printed."""
        return subprocess.run([self.programs / name, *args], check=True, capture_output=True, text=True).stdout

    @contextmanager
    def pgbouncer(self):
        """PgBouncer in transaction mode, with one server connection for all clients. Yields its port."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        port, file = free_port(), self.folder / "pgbouncer.ini"
        file.write_text(PGBOUNCER.format(server_port=self.port, port=port))
        command = [program or pytest.skip("pgbouncer is not installed"), "--quiet", file]
        with subprocess.Popen(command, user=self.user, cwd=self.folder) as process:
            try:
                wait_for(lambda: is_listening(port), "PgBouncer")
                yield port
            finally:
                process.terminate()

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
