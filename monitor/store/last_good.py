"""A stream's last good checkpoint: the one to resume from."""

from sqlalchemy import Connection, select

from monitor.store.mapping import RowMapping
from monitor.store.rows import CheckpointRow
from monitor.store.schema import checkpoint, stream

_ROWS = RowMapping(checkpoint, CheckpointRow, {"files": "version", "maybe_unfinished": "hollow"})


def of_stream(connection: Connection, stream_id: int) -> CheckpointRow | None:
    last_good_id = select(stream.c.last_good_id).where(stream.c.id == stream_id).scalar_subquery()
    return _ROWS.first(connection, _ROWS.select.where(checkpoint.c.id == last_good_id))
