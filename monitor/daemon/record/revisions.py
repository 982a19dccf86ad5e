"""Changes to rows that exist: a file that was touched, and a row that a later reading supersedes."""

from dataclasses import replace

from monitor.daemon.job import Failure
from monitor.daemon.record.findings import close_passed, of_rules
from monitor.daemon.record.last_good import mark_damaged
from monitor.daemon.record.transaction import JobTransaction
from monitor.store import checkpoints, diffs, findings, follow_ups, streams
from monitor.store.rows import CheckpointRow
from monitor.store.states import Status
from monitor.util.text import printable


def refresh(tx: JobTransaction, row: CheckpointRow, failure: Failure | None, has_snapshot: bool) -> None:
    """Note the new file times of an unchanged checkpoint. A new copy of it is kept only if the row has none."""
    if failure and not row.status.was_read:
        row = replace(tx.with_files(row), reason=printable(failure.reason), seen_at=tx.job.seen_at)
    else:
        row = replace(row, signature=tx.job.files.signature, files=tx.job.files.to_json(), size_bytes=tx.job.files.size)
    if tx.job.snapshot and not (has_snapshot or failure):
        row = replace(row, snapshot=tx.job.snapshot)
        close_passed(
            tx.connection, of_rules(findings.holding(tx.connection, row.stream_id), ["snapshot_space"]), [], tx.now
        )
    checkpoints.save(tx.connection, row)


def supersede(tx: JobTransaction, row: CheckpointRow) -> None:
    """Withdraw a row, with its diff and its findings, since the checkpoint has been read in full after all."""
    connection = tx.connection
    stream = streams.locked(connection, row.stream_id)
    if row.good:
        streams.save(connection, mark_damaged(connection, stream, [row]))
    reason = f"was {row.status}: {row.reason or 'it had zeros where data was still to come'}"
    checkpoints.save(connection, replace(row, status=Status.SUPERSEDED, good=False, reason=reason))
    findings.close_superseded(connection, row, tx.now)
    follow_ups.forget_checkpoint(connection, row.stream_id, row.id)
    diffs.delete(connection, row.id)
