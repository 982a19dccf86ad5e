"""What users do to a history as a whole: remove streams with all that hangs on them, and back it up."""

import os
import sqlite3
import tempfile
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

from sqlalchemy import Connection, exists, select

from monitor.errors import UserError
from monitor.store import diffs, schema
from monitor.store.database import Database
from monitor.store.migrating import VERSION_TABLE
from monitor.store.outbox import RowKind
from monitor.store.rows import among
from monitor.store.schema import checkpoint, diff, federation, finding, forgotten, outbox, remote_row, stream
from monitor.store.sqlite import DatabaseFile

_DIFFS_AT_ONCE = 50


def thin_out(database: Database, stream_ids: Collection[int]) -> None:
    """Drop the streams' per-tensor rows in short transactions, so that a running daemon is not kept waiting."""
    some = select(diff.c.id).where(among(diff.c.stream_id, stream_ids), ~diff.c.pruned).limit(_DIFFS_AT_ONCE)
    while True:
        with database.writing() as connection:
            if not (diff_ids := connection.scalars(some).all()):
                return
            diffs.drop_rows(connection, diff_ids)


def remove_streams(connection: Connection, stream_ids: Collection[int]) -> list[str]:
    """Returns the tokens of their copies. Their files are noted, so that they are not recorded again."""
    is_chosen, c = among(stream.c.id, stream_ids), checkpoint.c
    federation_ids = set(connection.scalars(select(stream.c.federation_id).where(is_chosen).with_for_update())) - {None}
    saves = select(c.id, stream.c.site, c.path, c.signature, c.snapshot).join_from(checkpoint, stream)
    rows = connection.execute(saves.where(is_chosen).order_by(c.id)).all()
    if files := {(row.site, row.path): row.signature for row in rows if row.signature}:
        noted = [{"site": site, "path": path, "signature": signature} for (site, path), signature in files.items()]
        connection.execute(forgotten.insert(), noted)
    own_diffs = select(diff.c.id).where(among(diff.c.stream_id, stream_ids), ~diff.c.pruned)
    diffs.drop_rows(connection, connection.scalars(own_diffs).all())

    checkpoint_ids = [row.id for row in rows]
    finding_ids = connection.scalars(select(finding.c.id).where(among(finding.c.stream_id, stream_ids))).all()
    _unlink_other_streams(connection, stream_ids, checkpoint_ids, finding_ids)
    connection.execute(schema.delivery.delete().where(among(schema.delivery.c.finding_id, finding_ids)))
    connection.execute(schema.gate.delete().where(among(schema.gate.c.checkpoint_id, checkpoint_ids)))
    _delete_where(connection, "stream_id", stream_ids)
    connection.execute(stream.delete().where(is_chosen))
    is_empty = ~exists().where(stream.c.federation_id == federation.c.id)
    emptied = connection.scalars(select(federation.c.id).where(among(federation.c.id, federation_ids), is_empty)).all()
    _delete_where(connection, "federation_id", emptied)
    connection.execute(federation.delete().where(among(federation.c.id, emptied)))

    # The other end of an upload keeps its own rows, until they are forgotten there.
    gone = dict.fromkeys((RowKind.CHECKPOINT, RowKind.UPDATE, RowKind.DIFF), checkpoint_ids)
    for kind, ids in (
        gone | {RowKind.FINDING: finding_ids, RowKind.STREAM: stream_ids, RowKind.ROUND: emptied}
    ).items():
        connection.execute(outbox.delete().where(outbox.c.kind == int(kind), among(outbox.c.row_id, ids)))
        connection.execute(remote_row.delete().where(remote_row.c.kind == int(kind), among(remote_row.c.local_id, ids)))
    return [row.snapshot for row in rows if row.snapshot]


def _unlink_other_streams(
    connection: Connection, stream_ids: Collection[int], checkpoint_ids: Collection[int], finding_ids: Collection[int]
) -> None:
    """A client is compared with the global model, and its findings say to resume from that."""
    f = finding.c
    links = [(diff.c.old_id, checkpoint_ids), (f.resume_stream_id, stream_ids), (f.incident_id, finding_ids)]
    links += [(column, checkpoint_ids) for column in (f.checkpoint_id, f.last_good_id, f.good_before_id)]
    for column, ids in links:
        is_other = ~among(column.table.c.stream_id, stream_ids)
        connection.execute(column.table.update().where(among(column, ids), is_other).values({column: None}))


def _delete_where(connection: Connection, column: str, ids: Collection[int]) -> None:
    for table in reversed(schema.metadata.sorted_tables):
        if column in table.c and table is not stream:
            connection.execute(table.delete().where(among(table.c[column], ids)))


# A backup: a SQLite history of any release, with the state folder's `state.json` in one more table.


def write_backup(history: Path, state_file: Path, target: Path) -> None:
    """The target is whole or as it was. It is private, since it holds the digests of tokens."""
    if not DatabaseFile(history).exists():
        raise UserError(f"{history}: no history here; give the --state-dir, --db or -c that the daemon has.")
    try:
        is_in_use = target.exists() and (target.samefile(history) or Path(f"{target}-wal").exists())
        if is_in_use or (target.exists() and (target.is_dir() or target.stat().st_size) and state_in(target) is None):
            raise UserError(f"{target}: it exists, and is no backup or is in use; name another file.")
        state = state_file.read_bytes() if state_file.exists() else b"{}"
        with tempfile.TemporaryDirectory(prefix=".ckptmon-backup-", dir=target.parent) as folder:
            (draft := Path(folder, "draft")).touch(0o600)
            with closing(sqlite3.connect(history, timeout=30)) as source, closing(sqlite3.connect(draft)) as copy:
                source.execute(f"SELECT version_num FROM {VERSION_TABLE}").fetchall()
                source.backup(copy)  # in one step, and so of one moment
                copy.execute("PRAGMA journal_mode = DELETE")
                copy.execute("CREATE TABLE IF NOT EXISTS backup_state (content BLOB)")
                copy.execute("DELETE FROM backup_state")
                copy.execute("INSERT INTO backup_state VALUES (?)", [state])
                copy.commit()
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(target)
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{target}: cannot back up {history} ({cause}); check both paths and the room.") from None


def state_in(history: Path) -> bytes | None:
    """The `state.json` in a file that is a backup, or was restored from one."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{history.absolute().as_uri()}?mode=ro", uri=True)) as file:
        return next((bytes(content) for (content,) in file.execute("SELECT content FROM backup_state")), None)
    return None
