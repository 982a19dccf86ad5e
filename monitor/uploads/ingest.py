"""Applies a site's batch to the server's history, whole and at most once."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar, cast

from sqlalchemy import Connection

from monitor.config.settings import Settings
from monitor.rules.registry import RULES
from monitor.store import checkpoints, diffs, federations, findings, replicas, sites, streams
from monitor.store.outbox import RowKind
from monitor.store.rows import CheckpointRow, FindingRow, Latest, StreamRow
from monitor.store.sites import RemoteRow
from monitor.store.states import Resolution
from monitor.uploads import protocol, updates, verdicts
from monitor.uploads.transaction import Refused, UploadTransaction

_Record = TypeVar("_Record")


def ingest(
    connection: Connection, settings: Settings, site: str, batch: protocol.Batch, now: float
) -> protocol.Receipt:
    """Apply the batch if it follows the last one that was applied. The receipt says where the site stands."""
    known, refused = sites.locked(connection, site, now), []
    follows = (batch.history, batch.after) == (known.history, known.sequence)
    if follows and batch.sequence > known.sequence:
        refused = _apply(UploadTransaction(connection, settings, site, now, batch.sent_at), batch)
        known = replace(known, sequence=batch.sequence)
    is_caught_up = follows and batch.caught_up
    caught_up_at = now if is_caught_up else known.caught_up_at
    sites.save(
        connection, replace(known, contact_at=now, caught_up_at=caught_up_at, has_left=is_caught_up and batch.leaving)
    )
    digest, found = verdicts.for_site(connection, site, batch.verdicts_digest)
    return protocol.Receipt(
        site=site,
        history=known.history,
        applied=known.sequence,
        refused=refused,
        verdicts_digest=digest,
        verdicts=found,
    )


def _apply(tx: UploadTransaction, batch: protocol.Batch) -> list[protocol.Refusal]:
    refused = []

    def each(
        kind: RowKind,
        records: Iterable[_Record],
        take: Callable[[UploadTransaction, _Record], None],
        id_of: Callable[[_Record], int],
    ) -> None:
        for record in records:
            try:
                take(tx, record)
            except Refused as error:
                refused.append(protocol.Refusal(kind=int(kind), id=id_of(record), reason=str(error)))

    for name in batch.streams:
        try:
            tx.streams[name.id] = _stream(tx, name)
        except Refused as error:
            tx.streams[name.id] = error
    each(RowKind.CHECKPOINT, batch.checkpoints, _take_checkpoint, lambda record: record.id)
    each(RowKind.FINDING, batch.deleted_findings, _delete_finding, int)
    each(RowKind.FINDING, batch.findings, _take_finding, lambda record: record.id)
    each(RowKind.UPDATE, batch.updates, updates.take_update, lambda record: record.checkpoint)
    each(RowKind.ROUND, batch.rounds, updates.take_round, lambda record: record.stream)
    each(RowKind.STREAM, batch.states, _take_state, lambda record: record.stream)
    each(RowKind.DIFF, batch.diffs, _take_diff, lambda record: record.checkpoint)
    each(RowKind.STREAM, batch.deleted_streams, _delete_stream, int)
    return refused


def _stream(tx: UploadTransaction, name: protocol.StreamName) -> StreamRow:
    connection, owner = tx.connection, federations.SHARED if name.is_shared else tx.site
    row = streams.named(connection, tx.site, name.name) or _new_stream(tx, name, owner)
    federation = federations.by_id(connection, row.federation_id) if row.federation_id else None
    if federation and federation.site == federations.SHARED:
        tx.shared.add(row.id)
    linked = sites.find_row(connection, tx.site, RowKind.STREAM, name.id)
    if linked is None or linked.identity != row.name or linked.local_id != row.id:
        sites.link_row(connection, tx.site, RowKind.STREAM, name.id, RemoteRow(row.id, row.name))
    return row


def _new_stream(tx: UploadTransaction, name: protocol.StreamName, owner: str) -> StreamRow:
    connection, federation_id = tx.connection, None
    if streams.count_at(connection, tx.site) >= tx.settings.max_streams:
        raise Refused(f"the server takes at most {tx.settings.max_streams:,} streams of a site (max_streams)")
    if name.federation:
        federation_id = federations.locked(connection, federations.create(connection, owner, name.federation).id).id
        first = sites.stream_of_client(connection, federation_id, name.client) if name.client else None
        if first and first.site != tx.site:
            raise Refused(f"client {name.client} belongs to another site; give it a name of its own")
    client = name.client if name.federation else None
    return streams.create(
        connection, StreamRow(tx.site, name.name, name.folder, name.home, name.alias_rank, federation_id, client)
    )


def _delete_stream(tx: UploadTransaction, remote_id: int) -> None:
    linked = sites.find_row(tx.connection, tx.site, RowKind.STREAM, remote_id)
    row = streams.named(tx.connection, tx.site, linked.identity) if linked else None
    if row and row.federation_id is None and streams.delete_if_empty(tx.connection, row.id):
        sites.unlink_row(tx.connection, tx.site, RowKind.STREAM, remote_id)


def _take_checkpoint(tx: UploadTransaction, record: protocol.Checkpoint) -> None:
    connection = tx.connection
    row = CheckpointRow(
        stream_id=tx.stream(record.stream).id,
        path=record.path,
        status=record.status,
        epoch=record.epoch,
        step=record.step,
        seen_at=tx.past(record.seen_at),
        modified_at=None if record.modified_at is None else tx.past(record.modified_at),
        reason=record.reason,
        format=record.format,
        size_bytes=record.size_bytes,
        fingerprint=record.fingerprint,
        good=record.good,
        attempt=record.attempt,
        unread_tensors=record.unread_tensors,
        loss=record.loss,
        learning_rate=record.learning_rate,
    )
    if row.is_ok and row.step is None:
        raise Refused("a checkpoint that is ok must have a step")
    # A site whose database was restored or lost gives the same ids to other checkpoints.
    identity = f"{record.fingerprint} {record.path}"
    linked = sites.find_row(connection, tx.site, RowKind.CHECKPOINT, record.id)
    if linked and linked.identity == identity:
        row = replace(row, id=linked.local_id)
        if (stored := replicas.diff_of(connection, row.id)) and not (row.is_ok and stored.stream_id == row.stream_id):
            diffs.delete(connection, row.id)
        checkpoints.save(connection, row)
    else:
        row = replace(row, id=checkpoints.insert(connection, row))
        sites.link_row(connection, tx.site, RowKind.CHECKPOINT, record.id, RemoteRow(row.id, identity))
    if record.gates or linked:
        answers = [each.model_dump() | {"created_at": tx.past(each.created_at)} for each in record.gates]
        replicas.replace_gates(connection, row.id, answers)


def _take_finding(tx: UploadTransaction, record: protocol.Finding) -> None:
    connection = tx.connection
    if record.rule not in RULES:
        raise Refused(f"the server does not know the rule {record.rule}; upgrade it")
    is_closed = record.resolved_at is not None or record.resolution is not None
    row = FindingRow(
        stream_id=tx.stream(record.stream).id,
        checkpoint_id=tx.local_id(RowKind.CHECKPOINT, record.checkpoint),
        step=record.step,
        rule=record.rule,
        subject="",
        severity=record.severity,
        message=record.message,
        lasting=record.lasting,
        created_at=tx.now,  # notifications go by this, so it is when the server learnt of it
        occurred_at=tx.past(record.occurred_at),
        cause=record.cause,
        resolved_at=tx.past(record.resolved_at or tx.sent_at) if is_closed else None,
        resolution=(record.resolution or Resolution.PASSED) if is_closed else None,
        tensors=tuple(record.tensors) if record.tensors else None,
        last_good_id=tx.local_id(RowKind.CHECKPOINT, record.last_good),
        damages=record.damages,
        acknowledged_by=record.acknowledged_by,
        note=record.note,
    )
    identity = f"{record.rule} {record.created_at:.3f}"
    linked = sites.find_row(connection, tx.site, RowKind.FINDING, record.id)
    if linked and linked.identity == identity and (old := findings.by_id(connection, linked.local_id)):
        return findings.save(connection, _revised(old, row))
    if linked:  # the site has deleted that finding, and given its id to this one
        findings.delete(connection, linked.local_id)
    incident_id = None if record.incident == record.id else tx.local_id(RowKind.FINDING, record.incident)
    row_id = findings.insert(connection, replace(row, incident_id=incident_id))
    return sites.link_row(connection, tx.site, RowKind.FINDING, record.id, RemoteRow(row_id, identity))


def _revised(old: FindingRow, new: FindingRow) -> FindingRow:
    """A finding's new form. What was done with it at the server stays: its delivery, and an acknowledgement."""
    new = replace(new, id=old.id, created_at=old.created_at, delivered=old.delivered, incident_id=old.incident_id)
    if old.resolution is not Resolution.ACKNOWLEDGED:
        return new
    new = replace(new, resolved_at=old.resolved_at, resolution=old.resolution)
    return replace(new, acknowledged_by=old.acknowledged_by, note=old.note)


def _delete_finding(tx: UploadTransaction, remote_id: int) -> None:
    if (local_id := tx.local_id(RowKind.FINDING, remote_id)) is not None:
        findings.delete(tx.connection, local_id)
        sites.unlink_row(tx.connection, tx.site, RowKind.FINDING, remote_id)


def _take_state(tx: UploadTransaction, record: protocol.StreamState) -> None:
    row = streams.locked(tx.connection, tx.stream(record.stream).id)
    quiet_at, shown_until = (None if at is None else tx.time(at) for at in (record.quiet_at, record.shown_until))
    if row.id in tx.shared:
        # A finished stream's findings close, and a site must not be able to close the server's.
        quiet_at, shown_until = max(quiet_at or 0, row.quiet_at or 0), max(shown_until or 0, row.shown_until or 0)
    latest = record.latest.model_dump() | {"at": tx.past(record.latest.at)} if record.latest else {}
    head_id = tx.local_id(RowKind.CHECKPOINT, record.head)
    row = replace(
        row,
        head_id=head_id,
        last_id=head_id,
        last_good_id=tx.local_id(RowKind.CHECKPOINT, record.last_good),
        completed=record.completed,
        active_at=None if record.active_at is None else tx.past(record.active_at),
        quiet_at=quiet_at,
        shown_until=shown_until,
        tallies=record.tallies,
        latest=cast(Latest, latest),
    )
    streams.save(tx.connection, row)


def _take_diff(tx: UploadTransaction, record: protocol.Diff) -> None:
    connection, row = tx.connection, tx.checkpoint(record.checkpoint)
    if not row.is_ok:
        return  # it has been superseded since
    if summary := record.summary:
        diffs.delete(connection, row.id)
        figures = summary.model_dump(exclude={"base"}) | {"created_at": tx.past(summary.created_at)}
        replicas.insert_diff(connection, row.stream_id, tx.local_id(RowKind.CHECKPOINT, summary.base), row.id, figures)
    if (stored := replicas.diff_of(connection, row.id)) and record.tensors:
        replicas.add_tensor_rows(connection, tx.site, stored.id, [_stored_form(each) for each in record.tensors])


def _stored_form(row: protocol.TensorRow) -> dict[str, object]:
    shapes = {"old_shape": row.old_shape, "new_shape": row.new_shape}
    texts = {key: None if shape is None else json.dumps(shape) for key, shape in shapes.items()}
    return row.model_dump() | texts
