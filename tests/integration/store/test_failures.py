"""Locks, deadlines, full disks, missing rights and faults of our own, on real databases."""

import os
import signal
import uuid

import pytest
from sqlalchemy.exc import DBAPIError

from monitor.errors import ServiceUnavailable, UserError
from monitor.store.failures import DatabaseBusy, DatabaseFull, DatabaseUnavailable, SchemaMissing
from tests.support.commands import ckptmon

COUNT_TO = "with recursive n(i) as (select 1 union all select i + 1 from n where i < {}) select count(*) from n"


def run(database, sql, **options):
    with database.writing(**options) as connection:
        result = connection.exec_driver_sql(sql)
        return result.scalar() if result.returns_rows else None


def test_a_lock_reads_as_busy_until_it_is_released(connect, database_url):
    ours, theirs = connect(database_url), connect(database_url)
    ours.migrate()
    with theirs.writing() as connection:
        if "sqlite" not in database_url:
            connection.exec_driver_sql("lock table ckptmon_stream in share mode")
        for attempt in (ours.check, lambda: run(ours, "delete from ckptmon_stream")):
            with pytest.raises(DatabaseBusy, match="is locked"):
                attempt()
    ours.check()


def test_a_statement_has_a_deadline_unless_the_caller_is_patient(connect, database_url):
    database = connect(database_url)
    with pytest.raises(DatabaseUnavailable, match="did not answer in time"):
        run(database, COUNT_TO.format(10**12), timeout=0.05)
    assert run(database, COUNT_TO.format(200_000)) == 200_000
    assert run(connect(database_url, patient=True), COUNT_TO.format(200_000), timeout=0.001) == 200_000


def test_a_frozen_postgres_has_a_deadline(connect, postgres, monkeypatch):
    monkeypatch.setattr("monitor.store.postgres._GRACE_SECONDS", 0.2)
    database = connect(postgres.new_database())
    backend = run(database, "select pg_backend_pid()")
    os.kill(backend, signal.SIGSTOP)
    try:
        with pytest.raises(DatabaseUnavailable, match="no answer in"):
            run(database, "select 1", timeout=0.1)
    finally:
        os.kill(backend, signal.SIGCONT)
    assert run(database, "select pg_backend_pid()") != backend


@pytest.mark.parametrize("sql", ["select * from ckptmon_absent", "select absent from ckptmon_version"])
def test_absent_tables_and_columns_stop_writing_until_a_migration(connect, database_url, sql):
    database = connect(database_url)
    database.migrate()
    with pytest.raises(SchemaMissing, match="absent"), database.reading() as connection:
        connection.exec_driver_sql(sql)
    with pytest.raises(SchemaMissing):
        run(database, "select 1")
    database.migrate()
    assert run(database, "select 1") == 1


def test_faults_in_our_sql_are_no_outage(connect, database_url):
    database = connect(database_url)
    with pytest.raises(DBAPIError, match="syntax"):
        run(database, "select from from")
    mark, count = ("?", 250_001) if "sqlite" in database_url else ("%s", 66_000)
    with pytest.raises(DBAPIError, match=r"too many|number of parameters"), database.reading() as connection:
        connection.exec_driver_sql(f"select 1 in ({','.join([mark] * count)})", (1,) * count)


def test_a_full_disk_is_named(connect, database_url):
    with pytest.raises(DatabaseFull, match="free some space"), connect(database_url).writing() as connection:
        if "sqlite" in database_url:
            connection.exec_driver_sql("pragma max_page_count = 2")
            connection.exec_driver_sql("create table t as select zeroblob(100000)")
        else:
            connection.exec_driver_sql("do $$ begin raise disk_full; end $$")


def test_behind_pgbouncer_nothing_is_prepared_and_deadlines_hold(connect, postgres):
    direct = postgres.new_database()
    with postgres.pgbouncer() as port:
        url = direct.replace(f":{postgres.port}/", f":{port}/")
        clients = [connect(url), connect(url)]
        for database in clients * 8:
            database.migrate()
            database.check()
        assert run(clients[0], "select count(*) from pg_prepared_statements") == 0
        with pytest.raises(DatabaseUnavailable, match="did not answer in time"):
            run(clients[0], "select pg_sleep(60)", timeout=0.1)
        with connect(direct).writing() as connection, pytest.raises(DatabaseBusy):
            connection.exec_driver_sql("lock table ckptmon_stream")
            clients[1].check()
        assert postgres.client("psql", "-XAtc", "show statement_timeout", url) == "0\n"


def test_missing_rights_are_named(connect, postgres, tmp_path):
    url, role = postgres.new_database(), f"role_{uuid.uuid4().hex}"
    owner, limited = connect(url), url.replace("ckptmon:", f"{role}:")
    run(owner, f"create role {role} login; revoke create on schema public from public")
    with pytest.raises(UserError, match=r"cannot create the schema .* USAGE and CREATE"):
        connect(limited).migrate()
    owner.migrate()
    for command in (["status"], ["run", tmp_path, "--once", "--state-dir", tmp_path / "state"]):
        assert "permission denied for table" in ckptmon(*command, "--db", limited, exits=2).stderr
    run(owner, f"grant all on all tables in schema public to {role}")
    (working := connect(limited)).migrate()
    run(owner, f"revoke all on ckptmon_stream from {role}")
    with pytest.raises(ServiceUnavailable, match="permission denied for table ckptmon_stream"):
        working.check()
    run(owner, "revoke usage on schema public from public")
    with pytest.raises(UserError, match="permission denied for schema public"):
        connect(limited).require_current()
