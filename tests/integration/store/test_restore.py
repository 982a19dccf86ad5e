"""The database is restored, replaced or deleted while a daemon has it open."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic import command
from alembic.config import Config

from monitor.store.database import EMPTY_POSTGRES_SECONDS, SETTLE_SECONDS
from monitor.store.failures import SchemaMissing
from monitor.store.migrating import MIGRATIONS, REVISIONS
from tests.support.daemon import query

INSERT = "insert into ckptmon_federation (site, name, delta_votes) values ('', '{}', 0)"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def add(database, name):
    with database.writing() as connection:
        connection.exec_driver_sql(INSERT.format(name))


def names(url):
    return [name for (name,) in query(str(url), "select name from ckptmon_federation order by id")]


def assert_left_alone(database):
    for attempt in (lambda: add(database, "too early"), database.migrate, database.check):
        with pytest.raises(SchemaMissing):
            attempt()


def test_a_postgres_restore_is_not_disturbed_at_any_stage(connect, postgres, tmp_path):
    url, clock, dump = postgres.new_database(), Clock(), tmp_path / "dump"
    database = connect(url, clock=clock)
    database.migrate()
    add(database, "kept")
    postgres.client("pg_dump", "--format=custom", "--file", dump, url)
    add(database, "lost")
    postgres.client("psql", "-Xc", "drop schema public cascade; create schema public", url)
    assert_left_alone(database)
    for section in ("pre-data", "data", "post-data"):
        assert_left_alone(database)
        postgres.client("pg_restore", "--exit-on-error", "--section", section, "--dbname", url, dump)
        clock.now += 10 * EMPTY_POSTGRES_SECONDS
    database.migrate()
    add(database, "new")
    assert names(url) == ["kept", "new"]


def test_an_emptied_postgres_gets_a_new_schema_in_the_end(connect, postgres):
    url, clock = postgres.new_database(), Clock()
    database = connect(url, clock=clock)
    database.migrate()
    postgres.client("psql", "-Xc", "drop schema public cascade; create schema public", url)
    assert_left_alone(database)
    clock.now += EMPTY_POSTGRES_SECONDS
    database.migrate()
    add(database, "new")
    assert names(url) == ["new"]


@pytest.mark.parametrize("revision", sorted({REVISIONS[0], REVISIONS[-1]}))
def test_a_file_moved_into_place_is_used_whole_and_the_old_one_keeps_its_rows(connect, tmp_path, revision):
    file, clock = tmp_path / "history.db", Clock()
    with closing(connect(tmp_path / "backup.db")) as backup, backup.writing() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, revision)
        connection.exec_driver_sql(INSERT.format("restored"))
    database = connect(file, clock=clock)
    database.migrate()
    add(database, "old")
    with pytest.raises(SchemaMissing, match="deleted or replaced"), database.writing():
        file.rename(tmp_path / "aside.db")
        (tmp_path / "backup.db").rename(file)
    if revision != REVISIONS[-1]:
        assert_left_alone(database)
        clock.now += SETTLE_SECONDS
    database.migrate()
    add(database, "new")
    assert (names(file), names(tmp_path / "aside.db")) == (["restored", "new"], ["old"])
    assert query(str(file), "pragma integrity_check") == [("ok",)]
    assert query(str(file), "pragma journal_mode") == [("wal",)]


@pytest.mark.parametrize("pattern", ["history.db", "history.db*"])
@pytest.mark.parametrize("is_restored", [False, True])
def test_a_deleted_file_is_restored_or_made_anew(connect, tmp_path, pattern, is_restored):
    file, clock = tmp_path / "history.db", Clock()
    database = connect(file, clock=clock)
    database.migrate()
    add(database, "kept")
    with closing(sqlite3.connect(file)) as live, closing(sqlite3.connect(tmp_path / "backup.db")) as backup:
        live.backup(backup)
    add(database, "lost")
    for path in list(tmp_path.glob(pattern)):
        path.unlink()
    assert_left_alone(database)
    assert not file.exists()
    if is_restored:
        shutil.copy(tmp_path / "backup.db", file)
    else:
        clock.now += SETTLE_SECONDS
    database.migrate()
    add(database, "new")
    assert names(file) == ["kept"] * is_restored + ["new"]


def test_a_dropped_table_is_named(connect, database_url):
    database = connect(database_url)
    database.migrate()
    with database.writing() as connection:
        connection.exec_driver_sql("alter table ckptmon_gate rename to elsewhere")
    for attempt in (database.check, database.migrate, connect(database_url).require_current):
        with pytest.raises(SchemaMissing, match="ckptmon_gate is absent"):
            attempt()
