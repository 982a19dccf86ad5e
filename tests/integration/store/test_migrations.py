"""Schema and migrations, on both databases."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

import monitor
from monitor.store import address
from monitor.store.database import Database
from monitor.store.migrating import MIGRATIONS, REVISIONS
from monitor.store.schema import metadata
from tests.support.commands import ckptmon
from tests.support.daemon import query, save, weights

SUMMARY = "added removed shape_changed value_changed unchanged total_changed_elements"
MEASURES = "max_abs_diff l2_distance relative_change cosine_similarity"
PROMISED = {
    "checkpoint_history": "checkpoint_id path format status reason size_bytes modified_at seen_at",
    "diff_history": f"diff_id old_path new_path created_at {SUMMARY} {MEASURES} nonfinite_elements",
    "tensor_history": f"diff_id old_path new_path created_at tensor kind old_shape new_shape old_dtype new_dtype "
    f"{MEASURES} mean_abs_diff changed_elements nan_elements inf_elements",
    "finding_history": "finding_id path rule severity message created_at resolved_at",
    "round_history": "federation round clients median_norm residual",
    "client_history": "federation round update_norm norm_ratio own_cosine nearest_cosine global_cosine weight",
}


def test_migrations_make_the_schema_and_the_views(database_url):
    with closing(Database(address.parse(database_url))) as store:
        store.migrate()
        store.migrate()
        with store.reading() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": "ckptmon_version"})
            assert compare_metadata(context, metadata) == []
            for view, columns in PROMISED.items():
                found = {column["name"] for column in inspect(connection).get_columns(view)}
                assert found >= {"site", "stream", "client", "step", *columns.split()}


def test_every_migration_is_known():
    scripts = ScriptDirectory(str(MIGRATIONS))
    assert [script.revision for script in scripts.walk_revisions()][::-1] == REVISIONS


def test_two_daemons_start_together(database_url, tmp_path):
    save(tmp_path / "runs/step-1.safetensors", weights(1))

    def start(site):
        ckptmon(
            "run", tmp_path / "runs", "--once", "--db", database_url, "--site", site, "--state-dir", tmp_path / site
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(start, "ab"))
    assert query(database_url, "select site, count(*) from tensor_history group by 1 order by 1") == [
        ("a", 3),
        ("b", 3),
    ]
    assert query(database_url, "select count(*) from ckptmon_tensor") == [(3,)]


def test_a_failed_transaction_leaves_nothing(database_url):
    with closing(Database(address.parse(database_url))) as store:
        store.migrate()
        with pytest.raises(ZeroDivisionError), store.writing() as connection:
            connection.execute(metadata.tables["ckptmon_federation"].insert().values(site="", name="", delta_votes=0))
            raise ZeroDivisionError
    assert query(database_url, "select * from ckptmon_federation") == []


def test_no_query_needs_a_newer_sqlite_than_3_34():
    """`.ci/versions oldest` runs a daemon on that version; this also reaches the queries that it does not."""
    newer = re.compile(r"\.returning\(|\bRETURNING (id|\*)|DROP COLUMN|full=True")
    files = [*Path(monitor.__file__).parent.rglob("*.py"), *MIGRATIONS.rglob("*.py")]
    assert [str(file) for file in files if newer.search(file.read_text())] == []
