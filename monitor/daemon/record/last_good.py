"""Moving a stream's last good checkpoint: forward with each good save, and back when a fault began earlier."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Connection

from monitor.daemon.record.findings import with_new_advice
from monitor.store import checkpoints, findings
from monitor.store.rows import CheckpointRow, StreamRow


def mark_damaged(connection: Connection, stream: StreamRow, rows: Sequence[CheckpointRow]) -> StreamRow:
    """Note that these checkpoints, the oldest first, are not good after all. The caller saves the returned stream.

    The stream and its findings, where they named one of them as the last good one, name an earlier one.
    """
    if not rows:
        return stream
    row_ids = {row.id for row in rows}
    checkpoints.mark_not_good(connection, row_ids)
    earlier = good_before(connection, rows[0])
    earlier_id = earlier.id if earlier else None
    for finding in findings.naming_last_good(connection, stream.id, row_ids):
        findings.set_last_good(connection, finding.id, earlier_id, with_new_advice(finding.message, stream, earlier))
    return replace(stream, last_good_id=earlier_id) if stream.last_good_id in row_ids else stream


def good_before(connection: Connection, row: CheckpointRow) -> CheckpointRow | None:
    return next(iter(checkpoints.good_before(connection, row.stream_id, row.position)), None)
