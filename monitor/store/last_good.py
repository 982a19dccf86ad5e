"""A stream's last good checkpoint: the one to resume from."""

from sqlalchemy import Connection, select, true

from monitor.store import checkpoints
from monitor.store.rows import CheckpointRow
from monitor.store.schema import checkpoint, stream
from monitor.store.states import Status


def of_stream(connection: Connection, stream_id: int) -> CheckpointRow | None:
    return checkpoints.by_id(
        connection, connection.scalar(select(stream.c.last_good_id).where(stream.c.id == stream_id))
    )


def good_among_previous(connection: Connection, row: CheckpointRow, count: int) -> list[CheckpointRow]:
    """Those of the `count` saves before this one, in its attempt, that still count as good. The oldest comes first."""
    c = checkpoint.c
    same_attempt = c.attempt == row.attempt
    if row.attempt == 1:
        same_attempt |= c.attempt.is_(None)  # rows from before attempts were numbered
    previous = (
        select(c.id)
        .where(c.stream_id == row.stream_id, c.status == Status.OK, c.id != row.id, same_attempt)
        .where(checkpoints.is_before(row.position))
        .order_by(c.epoch.desc(), c.step.desc())
        .limit(count)
    )
    rows = checkpoints.ROWS.all(connection, checkpoints.ROWS.select.where(c.id.in_(previous)).where(c.good == true()))
    return sorted(rows, key=lambda each: each.position)
