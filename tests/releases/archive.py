"""A daemon's folder and history as one archive that can be unpacked anywhere.

Only the root of the stored paths is rewritten. Times, blobs and every other stored byte stay as the release wrote them.
"""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from datetime import datetime
from pathlib import Path

from sqlalchemy import create_engine, inspect, text
from sqlalchemy.pool import NullPool

from monitor.store import address
from tests.releases.scenario import CONFIG

NEUTRAL_ROOT = "/srv/training"
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def configure(daemon):
    """Returns the folder that holds the daemon's configuration, state and watched folders."""
    daemon.config, daemon.paths = CONFIG, []
    return daemon.root.parent


def view_rows(daemon):
    """The rows of every view, as JSON values, with the neutral root in paths."""
    with create_engine(address.parse(daemon.db), poolclass=NullPool).connect() as connection:
        views = {
            name: [dict(row) for row in connection.execute(text(f"select * from {name}")).mappings()]
            for name in inspect(connection).get_view_names()
        }
    written = json.dumps(
        views, default=lambda value: value.timestamp() if isinstance(value, datetime) else float(value)
    )
    return json.loads(written.replace(str(daemon.root.parent), NEUTRAL_ROOT))


def pack(daemon, postgres, file):
    root = daemon.root.parent
    if postgres:
        pg_dump = (postgres.programs / "initdb").resolve().with_name("pg_dump")
        command = [pg_dump, "--no-owner", "--rows-per-insert=100", daemon.db]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        # Comments name the server's build, and lines with a backslash are for psql alone.
        (root / "history.sql").write_text(re.sub(r"(?m)^(--|\\).*\n", "", dump))
    _replace_everywhere(root, str(root), NEUTRAL_ROOT)
    _replace_everywhere(root, _BOOT_ID.read_text().strip(), "00000000-0000-0000-0000-000000000000")
    daemon.log_file.unlink()
    with tarfile.open(file, "w:xz") as archive:
        for path in sorted(root.rglob("*")):
            assert path.is_dir() or bytes(root) not in path.read_bytes(), f"{path} still names {root}"
            entry = archive.gettarinfo(path, path.relative_to(root).as_posix())
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            entry.pax_headers["comment"] = str(path.stat().st_mtime_ns)  # tar's own float would round it
            with open(path if path.is_file() else os.devnull, "rb") as content:  # noqa: PTH123
                archive.addfile(entry, content)


def unpack(release, daemon):
    """Fills a new daemon's folder and database. Returns the view rows that the release showed."""
    root, on_sqlite = configure(daemon), daemon.db.startswith("sqlite")
    with tarfile.open(release / f"{'sqlite' if on_sqlite else 'postgres'}.tar.xz") as archive:
        for entry in filter(tarfile.TarInfo.isfile, archive):
            path = root / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(entry).read())
            os.utime(path, ns=(int(entry.pax_headers["comment"]),) * 2)
    expected = json.loads((root / "views.json").read_text())
    _replace_everywhere(root, NEUTRAL_ROOT, str(root))
    if on_sqlite:
        daemon.db = f"sqlite:///{daemon.state}/history.db"
    else:
        import psycopg

        with psycopg.connect(daemon.db) as connection:
            connection.execute((root / "history.sql").read_text())
    return expected


def save_later(daemon):
    root = daemon.root.parent
    shutil.copytree(root / "later", root, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _replace_everywhere(root, old, new):
    for path in [*root.glob("state/**/*.json"), *root.glob("history.sql")]:
        path.write_text(path.read_text().replace(old, new))
    for path in root.glob("state/history.db"):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            columns = "select t.name, c.name from sqlite_master t, pragma_table_info(t.name) c where t.type = 'table'"
            for table, column in database.execute(columns).fetchall():
                holds_it = f"typeof([{column}]) = 'text' and instr([{column}], ?1)"
                database.execute(
                    f"update {table} set [{column}] = replace([{column}], ?1, ?2) where {holds_it}", (old, new)
                )
            database.execute("vacuum")
