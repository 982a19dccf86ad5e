"""Freezes a release for the tests in this folder, which then find it by themselves.

    git worktree add ../release v0.2.0
    python -m tests.releases.freeze ../release

It runs that checkout's daemon on `scenario.py`, on SQLite and on Postgres, and writes a folder named for its version:
an archive for each database, and `surface.txt`. Never freeze a release again to make a test pass.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import tomllib
from contextlib import closing, contextmanager
from pathlib import Path

from tests.releases import archive, scenario
from tests.support.daemon import Daemon, save, weights
from tests.support.postgres import Postgres

HERE = Path(__file__).parent


def run_python(checkout, *arguments):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=checkout, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def start(checkout, daemon):
    return daemon.start(cwd=checkout, environment={"PYTHONPATH": str(checkout)})


def surface_of(checkout, daemon):
    """What `surface.py` prints for a checkout, given a daemon with a release unpacked and not yet started."""
    start(checkout, daemon).wait_sql("select * from round_history where step = 8")
    daemon.wait(lambda: daemon.metric("backlog_checkpoints") == 0 and daemon.metric("federation_round") == 8)
    scrape = daemon.root.parent / "metrics.txt"
    scrape.write_text(daemon.get())
    daemon.stop()
    return run_python(checkout, HERE / "surface.py", daemon.root.parent, daemon.db, scrape)


@contextmanager
def locked(daemon, postgres):
    """Keeps the daemon from recording."""
    if postgres:
        with postgres.psycopg.connect(daemon.db) as connection:
            connection.execute("lock table ckptmon_checkpoint in exclusive mode")
            yield
    else:
        with closing(sqlite3.connect(daemon.state / "history.db", timeout=30)) as connection:
            connection.execute("begin immediate")
            yield


def freeze(checkout, daemon, postgres, file):
    root = archive.configure(daemon)
    (root / "gated").mkdir()
    save(root / "reference.safetensors", weights(0))
    scenario.save_recorded(root, start(checkout, daemon).wait_recorded)
    daemon.wait_sql("select * from round_history", 7)
    daemon.wait_sql("select * from gate_history")
    run_python(checkout, "-m", "monitor", "ack", "--stream", "acknowledged", *daemon.options())

    def wait_for_snapshots(count):
        daemon.wait(lambda: len(list(daemon.state.glob("snapshots/*/pending.json"))) == count)

    wait_for_snapshots(0)
    with locked(daemon, postgres):
        scenario.save_pending(root, wait_for_snapshots)
        daemon.kill()
    scenario.rotate(root)
    scenario.save_later(root / "later")
    (root / "views.json").write_text(json.dumps(archive.view_rows(daemon)))
    archive.pack(daemon, postgres, file)


@contextmanager
def new_daemon(db=None):
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder), db)
        try:
            yield daemon
        finally:
            daemon.kill()


def main(checkout):
    release = HERE / tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    release.mkdir()
    with new_daemon() as daemon:
        freeze(checkout, daemon, None, release / "sqlite.tar.xz")
    with Postgres() as postgres, new_daemon(postgres.new_database()) as daemon:
        freeze(checkout, daemon, postgres, release / "postgres.tar.xz")
    with new_daemon() as daemon:
        archive.unpack(release, daemon)
        (release / "surface.txt").write_text(surface_of(checkout, daemon))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
