"""The queue of work that follows a checkpoint's row, and the answers of its gates."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, bindparam, select

from monitor.store.rows import FollowUpKind, FollowUpRow, GateFigures, RowMapping
from monitor.store.schema import checkpoint, follow_up, gate, stream
from monitor.store.upsert import upsert

_ROWS = RowMapping(follow_up, FollowUpRow)
_u = follow_up.c
_OF_STREAM = _ROWS.select.where(_u.stream_id == bindparam("stream"), _u.kind == bindparam("kind")).order_by(_u.id)
_SNAPSHOTS = (
    select(checkpoint.c.snapshot)
    .join_from(follow_up, checkpoint, (checkpoint.c.id == _u.checkpoint_id) | (checkpoint.c.id == _u.base_id))
    .where(_u.stream_id == bindparam("stream"), checkpoint.c.snapshot.is_not(None))
    .where(_u.kind.in_(bindparam("kinds", expanding=True)))
)


def add(connection: Connection, row: FollowUpRow) -> None:
    _ROWS.insert(connection, row)


def waiting(
    connection: Connection, site: str, folders: Collection[str], kinds: Collection[FollowUpKind], most: int
) -> list[FollowUpRow]:
    """The follow-ups of these watched folders, in the order in which they fall due."""
    query = _ROWS.select.join_from(follow_up, stream).where(stream.c.site == site, stream.c.folder.in_(folders))
    return _ROWS.all(connection, query.where(_u.kind.in_(kinds)).order_by(_u.due_at, _u.id).limit(most))


def postpone(connection: Connection, row: FollowUpRow, due_at: float) -> None:
    connection.execute(follow_up.update().where(_same_as(row)).values(due_at=due_at))


def remove(connection: Connection, row: FollowUpRow) -> bool:
    """Take a follow-up off the queue. False if it is gone already, because its checkpoint was superseded."""
    return bool(connection.execute(follow_up.delete().where(_same_as(row))).rowcount)


def exists(connection: Connection, row: FollowUpRow) -> bool:
    return connection.scalar(select(_u.id).where(_same_as(row))) is not None


def _same_as(row: FollowUpRow) -> ColumnElement[bool]:
    """The id alone would not do: SQLite gives a deleted row's id out again."""
    return (_u.id == row.id) & (_u.checkpoint_id == row.checkpoint_id) & (_u.kind == row.kind)


def forget_checkpoint(connection: Connection, stream_id: int, checkpoint_id: int) -> None:
    """Drop a checkpoint's follow-ups and its gates' answers."""
    connection.execute(follow_up.delete().where(_u.stream_id == stream_id, _u.checkpoint_id == checkpoint_id))
    connection.execute(gate.delete().where(gate.c.checkpoint_id == checkpoint_id))


def snapshots_needed(connection: Connection, stream_id: int, kinds: Collection[FollowUpKind]) -> list[str]:
    """The snapshots of the checkpoints that await a follow-up of these kinds, and of their predecessors."""
    return list(connection.scalars(_SNAPSHOTS, {"stream": stream_id, "kinds": list(kinds)}))


def of_stream(connection: Connection, stream_id: int, kind: FollowUpKind) -> list[FollowUpRow]:
    return _ROWS.all(connection, _OF_STREAM, {"stream": stream_id, "kind": kind})


def has_failed_a_gate(connection: Connection, checkpoint_id: int) -> bool:
    failed = select(gate.c.gate).where(gate.c.checkpoint_id == checkpoint_id, gate.c.has_run, ~gate.c.passed)
    return connection.scalar(failed.limit(1)) is not None


def add_gate_answer(
    connection: Connection, row: FollowUpRow, summary: str, figures: GateFigures, has_run: bool, now: float
) -> None:
    values = {"checkpoint_id": row.checkpoint_id, "gate": row.kind.value, "summary": summary, "created_at": now}
    connection.execute(upsert(connection, gate).on_conflict_do_nothing(), {**values, **figures, "has_run": has_run})
