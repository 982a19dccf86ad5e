"""Copies such as `last.ckpt`. A copy ends as a `duplicate` of its original, whichever of the two is read first."""

from collections.abc import Sequence
from dataclasses import replace

from monitor.daemon.reading import DiffResult
from monitor.daemon.record import revisions
from monitor.daemon.record.classify import SameWeights
from monitor.daemon.record.findings import close_passed
from monitor.daemon.record.last_good import mark_damaged
from monitor.daemon.record.transaction import JobTransaction, tallied
from monitor.store import checkpoints, diffs, findings, follow_ups, streams
from monitor.store.rows import CheckpointRow, FindingRow, Latest, StreamRow
from monitor.store.states import Status


def record_duplicate(tx: JobTransaction, result: DiffResult, original: CheckpointRow, own: StreamRow | None) -> None:
    connection = tx.connection
    stream = streams.locked(connection, original.stream_id)
    row = tx.new_row(stream, Status.DUPLICATE, original.epoch, original.step)
    row = replace(row, format=result.format, fingerprint=result.comparison.fingerprint, content=result.content)
    checkpoints.insert(connection, _as_duplicate(replace(row, unread_tensors=result.unread_tensors), original))
    streams.save(connection, tallied(stream, {Status.DUPLICATE: 1}))
    if original.path == tx.path:
        revisions.refresh(tx, original, None, has_snapshot=True)  # so that the file can still stand in for its snapshot
    if own and own.id != stream.id:
        _stand_down(tx, streams.locked(connection, own.id))


def earlier_copies(stream: StreamRow, same_weights: Sequence[SameWeights]) -> list[SameWeights]:
    """The copies of a new checkpoint in this stream that were recorded before it, in streams of their own."""
    return [
        each
        for each in same_weights
        if each.stream.alias_rank > stream.alias_rank
        and stream.home in (each.stream.home, each.stream.home.rpartition("/")[0])
    ]


def adopt_copy(tx: JobTransaction, copy: CheckpointRow, original: CheckpointRow) -> list[FindingRow]:
    """Make a copy that was recorded first a duplicate of its original. Returns the findings that it had raised."""
    connection = tx.connection
    own = mark_damaged(connection, streams.locked(connection, copy.stream_id), [copy] if copy.good else [])
    withdrawn = findings.delete_about(connection, copy)
    follow_ups.forget_checkpoint(connection, own.id, copy.id)
    diffs.delete(connection, copy.id)
    checkpoints.save(connection, _as_duplicate(copy, original))
    tx.changed_streams.add(own.name)
    if streams.delete_if_empty(connection, own.id):
        return withdrawn
    if own.head_id != copy.id:
        streams.save(connection, own)
        return withdrawn
    head = next(iter(checkpoints.before(connection, own.id, checkpoints.END, 1)), None)
    latest = Latest(step=head.position[1], at=head.seen_at) if head else Latest()
    head_id = head.id if head else None
    _stand_down(tx, replace(own, head_id=head_id, last_id=head_id, latest=latest))
    return withdrawn


def _as_duplicate(row: CheckpointRow, original: CheckpointRow) -> CheckpointRow:
    return replace(
        row,
        stream_id=original.stream_id,
        status=Status.DUPLICATE,
        reason=f"the same weights as {original.path}",
        epoch=original.epoch,
        step=original.step,
        attempt=original.attempt,
        snapshot=None,
        good=False,
    )


def _stand_down(tx: JobTransaction, own: StreamRow) -> None:
    """End what a copy's own stream expects and reports, because its file now follows the original's stream."""
    streams.save(tx.connection, replace(own, due_at=None))
    known = findings.holding(tx.connection, own.id)
    close_passed(tx.connection, known, [], tx.now)
    findings.mark_passed(tx.connection, [row.id for row in known if not row.lasting])
