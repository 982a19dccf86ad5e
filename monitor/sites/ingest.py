"""Applies a site's batch to the server's history, whole and at most once."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TypeVar, cast

import msgspec
import numpy as np
from sqlalchemy import Connection

from monitor.config.settings import Settings
from monitor.diff.sketch import Update
from monitor.history import global_model, reconcile
from monitor.history.updates import with_profile
from monitor.rules.daemon import GLOBAL_MODEL_DIFFERS
from monitor.rules.federation.profile import UpdateProfile
from monitor.rules.registry import RULES
from monitor.rules.rule import Problem
from monitor.sites import protocol, verdicts
from monitor.store import actions, checkpoints, diffs, federations, findings, sites, streams
from monitor.store.federations import GLOBAL
from monitor.store.outbox import RowKind
from monitor.store.rows import (
    Cause,
    CheckpointRow,
    FindingRow,
    Latest,
    Resolution,
    RoundRow,
    StreamRow,
    UpdateRow,
    UpdateState,
)
from monitor.store.sites import RemoteRow, SiteDatabase
from monitor.util.text import duration

_CLOCKS_AGREE_WITHIN = 60.0
_MOST_DATABASES = 10_000
_KEPT = "kept"
"""The identity of a link to a row that another of the site's databases had sent. Such a row is not overwritten."""


class Refused(Exception):
    """A record is left out. The text is for its site, and names no other."""


class TooManyDatabases(Exception):
    """The whole call is refused. The text is for its site."""


@dataclass(frozen=True, slots=True)
class UploadTransaction:
    """Every row is found through the ids of the site's database, so a batch cannot name a row of any other."""

    connection: Connection
    settings: Settings
    site: str
    origin: str
    has_other_databases: bool
    now: float
    sent_at: float
    streams: dict[int, StreamRow | Refused] = field(default_factory=dict)
    """The batch's streams, by the site's ids."""
    shared: set[int] = field(default_factory=set)
    """The ids here of those in a federation that spans sites."""

    def time(self, moment: float) -> float:
        """A time by the site's clock, on ours."""
        offset = self.now - self.sent_at
        return max(moment + offset, 0) if abs(offset) > _CLOCKS_AGREE_WITHIN else moment

    def past(self, moment: float) -> float:
        return min(self.time(moment), self.now)

    def stream(self, remote_id: int) -> StreamRow:
        found = self.streams.get(remote_id, Refused("the batch does not name its stream"))
        if isinstance(found, Refused):
            raise found
        return found

    def stream_of(self, row: CheckpointRow) -> StreamRow:
        for each in self.streams.values():
            if isinstance(each, StreamRow) and each.id == row.stream_id:
                return each
        raise Refused("the batch does not name its stream")

    def local_id(self, kind: RowKind, remote_id: int | None) -> int | None:
        found = None if remote_id is None else self.linked(kind, remote_id)
        return found.local_id if found else None

    def linked(self, kind: RowKind, remote_id: int) -> RemoteRow | None:
        return sites.find_row(self.connection, self.origin, kind, remote_id)

    def link(self, kind: RowKind, remote_id: int, local_id: int, identity: str) -> None:
        sites.link_row(self.connection, self.origin, kind, remote_id, RemoteRow(local_id, identity))

    def is_of_another_database(self, kind: RowKind, local_id: int) -> bool:
        origins = sites.origins_of(self.connection, kind, local_id)
        return bool(origins) and self.origin not in origins

    def is_kept(self, kind: RowKind, remote_id: int) -> bool:
        linked = self.linked(kind, remote_id) if self.has_other_databases else None
        return linked is not None and linked.identity == _KEPT

    def checkpoint(self, remote_id: int) -> CheckpointRow:
        if row := checkpoints.by_id(self.connection, self.local_id(RowKind.CHECKPOINT, remote_id)):
            return row
        raise Refused("its checkpoint has not been taken")


# Takes in the updates and rounds of a site's federations.


def take_update(tx: UploadTransaction, record: protocol.Update) -> None:
    checkpoint = tx.checkpoint(record.checkpoint)
    stream = tx.stream_of(checkpoint)
    if stream.federation_id is None or checkpoint.step != record.round:
        raise Refused("its checkpoint is not of that round of a federation")
    profile = msgspec.convert(record.profile.model_dump(), UpdateProfile) if record.profile else None
    row = UpdateRow(
        federation_id=stream.federation_id,
        round=record.round,
        client=GLOBAL if stream.client is None else stream.client,
        stream_id=stream.id,
        checkpoint_id=checkpoint.id,
        state=record.state,
        # By our clock alone, so that no site can bring a round's deadline forward.
        recorded_at=tx.now,
        occurred_at=tx.now,
        norm=record.norm,
        flags=",".join(flag for flag in record.flags if flag in RULES) or None,
    )
    row = with_profile(row, profile) if profile else row
    if stream.id in tx.shared:
        _take_to_judge(tx, stream, checkpoint, _with_sketch(row, record))
    elif not (tx.is_kept(RowKind.CHECKPOINT, record.checkpoint) and sites.update_of(tx.connection, checkpoint.id)):
        federations.put_update(tx.connection, _as_judged(row, record.judged))


def take_round(tx: UploadTransaction, record: protocol.JudgedRound) -> None:
    stream = tx.stream(record.stream)
    if stream.federation_id is None or stream.id in tx.shared:
        raise Refused("only the server judges a federation that spans sites")
    row = RoundRow(
        federation_id=stream.federation_id,
        round=record.round,
        stream_id=stream.id,
        clients=record.clients,
        flagged=record.flagged,
        median_norm=record.median_norm,
        residual=record.residual,
        note=record.note,
        judged_at=tx.past(record.judged_at),
    )
    federations.put_round(tx.connection, row)
    judged_through = federations.locked(tx.connection, stream.federation_id).judged_through
    federations.set_judged_through(tx.connection, stream.federation_id, max(record.round, judged_through or 0))


def _as_judged(row: UpdateRow, judged: protocol.Judged | None) -> UpdateRow:
    if judged is None:
        return row
    return replace(
        row,
        norm_ratio=judged.norm_ratio,
        own_cosine=judged.own_cosine,
        nearest_client=judged.nearest_client,
        nearest_cosine=judged.nearest_cosine,
        global_cosine=judged.global_cosine,
        weight=judged.weight,
    )


def _with_sketch(row: UpdateRow, record: protocol.Update) -> UpdateRow:
    """The row as the server is to judge it, whatever the site has made of it."""
    sketch = record.sketch
    update = Update(sketch.norm, np.array(sketch.direction, np.float32)) if sketch else None
    awaits = record.state is UpdateState.AWAITING and row.client != GLOBAL
    return replace(
        row,
        state=UpdateState.AWAITING if awaits else UpdateState.READY,
        norm=update.norm if update else None,
        sketch=update.to_bytes() if update else None,
        flags=",".join(flag for flag in row.flag_list if RULES[flag].scope == "stream") or None,
    )


def _take_to_judge(tx: UploadTransaction, stream: StreamRow, checkpoint: CheckpointRow, row: UpdateRow) -> None:
    connection = tx.connection
    until = tx.now + tx.settings.finished_after_hours * 3600
    locked = streams.locked(connection, stream.id)
    streams.save(connection, replace(locked, quiet_at=until, shown_until=max(until, locked.shown_until or 0)))
    sent_before = sites.update_of(connection, checkpoint.id)
    if sent_before and sent_before.state is not UpdateState.AWAITING:
        return None
    first = federations.global_step(connection, row.federation_id, row.round) if row.client == GLOBAL else None
    if first is None:
        return federations.put_update(connection, row)
    # The first site to send a global model has set that round's step, and nobody replaces it.
    original = checkpoints.by_id(connection, first.checkpoint_id)
    assert original is not None
    if original.fingerprint != checkpoint.fingerprint:
        return _report_difference(tx, stream, checkpoint, original)
    holding = [each for each in findings.holding(connection, stream.id) if each.rule == GLOBAL_MODEL_DIFFERS.name]
    reconcile.close(connection, [each for each in holding if (each.step or 0) < row.round], Resolution.PASSED, tx.now)
    if first.norm is None and row.norm is not None:  # the first site lacked the model before it
        federations.put_update(connection, row)
    return None


def _report_difference(tx: UploadTransaction, stream: StreamRow, own: CheckpointRow, first: CheckpointRow) -> None:
    other = streams.by_id(tx.connection, first.stream_id).site
    whose = "the one that it sent before" if other == tx.site else f"the one from site {other}"
    message = f"Round {own.step}: the global model from site {tx.site} differs from {whose}, which is the one in use."
    at, known = (
        reconcile.FindingLocation(stream.id, own.id, own.step, tx.now),
        findings.holding(tx.connection, stream.id),
    )
    reconcile.raise_findings(
        tx.connection, at, [Problem(GLOBAL_MODEL_DIFFERS.name, message)], known, tx.settings.rules, tx.now
    )


_Record = TypeVar("_Record")


def ingest(
    connection: Connection, settings: Settings, site: str, batch: protocol.Batch, now: float
) -> protocol.Receipt:
    """Apply the batch if it follows the last one that was applied. The receipt says where the site stands."""
    row, databases, refused = sites.locked(connection, site, now), sites.databases(connection, site), []
    identity = batch.database or ""
    others = [each for each in databases if each.identity != identity]
    known = next((each for each in databases if each.identity == identity), None)
    notice = _notice(known, others, now)
    if known is None and len(others) >= _MOST_DATABASES:
        raise TooManyDatabases(f"{len(others):,} databases have used this token; keep the site's state folder")
    known = known or sites.new_database(site, identity, now)
    follows = (batch.history, batch.after) == (known.history, known.sequence)
    if follows and batch.sequence > known.sequence:
        tx = UploadTransaction(connection, settings, site, known.origin, bool(others), now, batch.sent_at)
        refused, known = _apply(tx, batch), replace(known, sequence=batch.sequence)
    is_caught_up = follows and batch.caught_up
    caught_up_at, has_left = now if is_caught_up else row.caught_up_at, is_caught_up and batch.leaving
    sites.save(connection, replace(row, contact_at=now, caught_up_at=caught_up_at, has_left=has_left))
    sites.save_database(connection, replace(known, contact_at=now))
    digest, found = verdicts.for_site(connection, site, batch.verdicts_digest)
    return protocol.Receipt(
        site=site,
        history=known.history,
        applied=known.sequence,
        refused=refused,
        verdicts_digest=digest,
        verdicts=found,
        spoilt_from=verdicts.spoilt_models(connection, site),
        notice=notice,
    )


def _notice(own: SiteDatabase | None, others: list[SiteDatabase], now: float) -> str | None:
    """What a database is told on its first call, and whenever another has used its token since its last."""
    last = max(others, key=lambda each: each.contact_at, default=None)
    if last is None or (own and last.contact_at < own.contact_at):
        return None
    if own:
        return f"another machine uploads with the token of site {last.site} too; give each machine a token of its own"
    return (
        f"site {last.site} uploaded from another database until {duration(now - last.contact_at)} ago, so this one "
        "has lost its state or shares its token; the server keeps what it had, and takes what is new"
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
            tx.streams[name.id] = _stream(tx, name, batch)
        except Refused as error:
            tx.streams[name.id] = error
    each(RowKind.CHECKPOINT, batch.checkpoints, _take_checkpoint, lambda record: record.id)
    each(RowKind.FINDING, batch.deleted_findings, _delete_finding, int)
    each(RowKind.FINDING, batch.findings, _take_finding, lambda record: record.id)
    each(RowKind.UPDATE, batch.updates, take_update, lambda record: record.checkpoint)
    each(RowKind.ROUND, batch.rounds, take_round, lambda record: record.stream)
    each(RowKind.STREAM, batch.states, _take_state, lambda record: record.stream)
    each(RowKind.DIFF, batch.diffs, _take_diff, lambda record: record.checkpoint)
    each(RowKind.STREAM, batch.deleted_streams, _delete_stream, int)
    each(RowKind.ACTION, batch.actions, _take_action, lambda record: record.id)
    shared = [row for row in tx.streams.values() if isinstance(row, StreamRow) and row.id in tx.shared]
    for stream_id in sorted({row.id for row in shared if row.federation_id and row.client is None}):
        if streams.find(tx.connection, stream_id):  # the batch may have deleted it
            global_model.hold_to_verdict(tx.connection, stream_id)  # the site may not have heard of it yet
    return refused


def _stream(tx: UploadTransaction, name: protocol.StreamName, batch: protocol.Batch) -> StreamRow:
    """The stream here that the site's stands for. It follows the site's renames, where the new name is free."""
    connection, identity = tx.connection, f"{name.name}\n{name.began_at}"
    linked = tx.linked(RowKind.STREAM, name.id)
    old_name, _, began_at = linked.identity.partition("\n") if linked else ("", "", "")
    is_same = linked and (old_name == name.name or (name.began_at is not None and began_at == str(name.began_at)))
    row = streams.find(connection, linked.local_id) if linked and is_same else None
    row = row if row and row.site == tx.site else _continued_stream(tx, name, batch) or _new_stream(tx, name)
    federation = federations.by_id(connection, row.federation_id) if row.federation_id else None
    is_shared = federation is not None and federation.site == federations.SHARED
    if federation and name.is_shared and (not is_shared or federation.name != name.federation):
        row, is_shared = replace(row, federation_id=_federation_of(tx, name)), True  # it has been named since
        sites.move_stream(connection, row)
    if row.name != name.name and streams.named(connection, tx.site, name.name) is None:
        row = replace(row, name=name.name, folder=name.folder, home=name.home)
        sites.move_stream(connection, row)
        if federation and not is_shared and name.federation:
            federations.rename(connection, federation, name.federation)
    if is_shared:
        tx.shared.add(row.id)
    if linked != RemoteRow(row.id, identity):
        tx.link(RowKind.STREAM, name.id, row.id, identity)
    return row


def _continued_stream(tx: UploadTransaction, name: protocol.StreamName, batch: protocol.Batch) -> StreamRow | None:
    """The stream of this name, unless that is another run: one that was sent before, and has none of these weights."""
    row = streams.named(tx.connection, tx.site, name.name)
    if row is None or batch.version == 1 or not sites.is_linked(tx.connection, RowKind.STREAM, row.id):
        return row
    federation = federations.by_id(tx.connection, row.federation_id) if row.federation_id else None
    if federation and (federation.site, federation.name) == (federations.SHARED, name.federation):
        return row
    sent = {each.fingerprint for each in batch.checkpoints if each.stream == name.id and each.fingerprint}
    return row if sites.holds_weights(tx.connection, row.id, sent) else None


def _new_stream(tx: UploadTransaction, name: protocol.StreamName) -> StreamRow:
    """Where its name is taken it becomes NAME~2, and so does a federation of the site's own."""
    connection = tx.connection
    if streams.count_at(connection, tx.site) >= tx.settings.max_streams:
        raise Refused(f"the server takes at most {tx.settings.max_streams:,} streams of a site (max_streams)")
    suffixes = (f"~{number}" if number > 1 else "" for number in count(1))
    suffix = next(each for each in suffixes if streams.named(connection, tx.site, name.name + each) is None)
    federation_id = _federation_of(tx, name, "" if name.is_shared else suffix) if name.federation else None
    place = name.name + suffix, name.folder, name.home, name.alias_rank
    return streams.create(connection, StreamRow(tx.site, *place, federation_id, name.client if federation_id else None))


def _federation_of(tx: UploadTransaction, name: protocol.StreamName, suffix: str = "") -> int:
    owner = federations.SHARED if name.is_shared else tx.site
    created = federations.create(tx.connection, owner, f"{name.federation}{suffix}")
    federation_id = federations.locked(tx.connection, created.id).id
    first = sites.stream_of_client(tx.connection, federation_id, name.client) if name.client else None
    if first and first.site != tx.site:
        raise Refused(f"client {name.client} belongs to another site; give it a name of its own")
    return federation_id


def _delete_stream(tx: UploadTransaction, remote_id: int) -> None:
    linked = tx.linked(RowKind.STREAM, remote_id)
    row = streams.find(tx.connection, linked.local_id) if linked else None
    if row and row.federation_id is None and streams.delete_if_empty(tx.connection, row.id):
        sites.unlink_row(tx.connection, tx.origin, RowKind.STREAM, remote_id)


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
    identity, linked = f"{record.fingerprint} {record.path}", tx.linked(RowKind.CHECKPOINT, record.id)
    old = checkpoints.by_id(connection, linked.local_id) if linked else None
    # A moved folder changes the path. A site that has deleted a row may give its id to another checkpoint.
    is_same = old and (old.stream_id, old.position, old.fingerprint) == (row.stream_id, row.position, row.fingerprint)
    if linked and linked.identity == _KEPT and is_same:
        return
    if linked and old and (linked.identity == identity or is_same):
        row = replace(row, id=old.id)
        if (stored := sites.diff_of(connection, row.id)) and not (row.is_ok and stored.stream_id == row.stream_id):
            diffs.delete(connection, row.id)
        checkpoints.save(connection, row)
    elif kept := _sent_by_another_database(tx, row):
        tx.link(RowKind.CHECKPOINT, record.id, kept.id, _KEPT)
        return
    else:
        row = replace(row, id=checkpoints.insert(connection, row))
    if linked != RemoteRow(row.id, identity):
        tx.link(RowKind.CHECKPOINT, record.id, row.id, identity)
    if record.gates or linked:
        answers = [each.model_dump() | {"created_at": tx.past(each.created_at)} for each in record.gates]
        sites.replace_gates(connection, row.id, answers)


def _sent_by_another_database(tx: UploadTransaction, row: CheckpointRow) -> CheckpointRow | None:
    rows = checkpoints.at_position(tx.connection, row.stream_id, row.position) if tx.has_other_databases else []
    same = (each for each in rows if (each.fingerprint, each.status) == (row.fingerprint, row.status))
    return next((each for each in same if tx.is_of_another_database(RowKind.CHECKPOINT, each.id)), None)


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
        evidence=record.evidence.model_dump() if record.evidence else None,
    )
    identity, linked = f"{record.rule} {record.created_at:.3f}", tx.linked(RowKind.FINDING, record.id)
    if linked and linked.identity == identity and (old := findings.by_id(connection, linked.local_id)):
        # A round's finding in a shared federation is from before that had a name, and the server judges it now.
        is_taken_over = row.stream_id in tx.shared and RULES[old.rule].scope == "federation"
        return None if is_taken_over else reconcile.revise_copy(connection, old, row)
    for old in sites.findings_like(connection, row.stream_id, row.rule, row.step) if tx.has_other_databases else ():
        if tx.is_of_another_database(RowKind.FINDING, old.id) or linked == RemoteRow(old.id, _KEPT):
            if row.cause is Cause.OVER and old.cause is not Cause.OVER:
                reconcile.close(connection, [old], row.resolution or Resolution.PASSED, tx.now)
            return tx.link(RowKind.FINDING, record.id, old.id, _KEPT)
    _delete_finding(tx, record.id)  # if there is one, the site has deleted it and given its id to this one
    incident_id = None if record.incident == record.id else tx.local_id(RowKind.FINDING, record.incident)
    row_id = reconcile.open_copy(connection, replace(row, incident_id=incident_id))
    return tx.link(RowKind.FINDING, record.id, row_id, identity)


def _delete_finding(tx: UploadTransaction, remote_id: int) -> None:
    if linked := tx.linked(RowKind.FINDING, remote_id):
        sites.unlink_row(tx.connection, tx.origin, RowKind.FINDING, remote_id)
        if linked.identity != _KEPT and not sites.is_linked(tx.connection, RowKind.FINDING, linked.local_id):
            reconcile.withdraw_copy(tx.connection, linked.local_id)


def _take_action(tx: UploadTransaction, record: protocol.Action) -> None:
    told = record.model_dump(exclude={"id", "created_at", "finding"})
    finding_id = tx.local_id(RowKind.FINDING, record.finding)
    row = actions.ActionRow(**told, created_at=tx.past(record.created_at), site=tx.site, finding_id=finding_id)
    actions.record_once(tx.connection, row)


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
    if tx.is_kept(RowKind.CHECKPOINT, record.checkpoint) and sites.diff_of(connection, row.id):
        return
    if summary := record.summary:
        diffs.delete(connection, row.id)
        figures = summary.model_dump(exclude={"base"}) | {"created_at": tx.past(summary.created_at)}
        sites.insert_diff(connection, row.stream_id, tx.local_id(RowKind.CHECKPOINT, summary.base), row.id, figures)
    if (stored := sites.diff_of(connection, row.id)) and record.tensors:
        sites.add_tensor_rows(connection, tx.site, stored.id, [_stored_form(each) for each in record.tensors])


def _stored_form(row: protocol.TensorRow) -> dict[str, object]:
    shapes = {"old_shape": row.old_shape, "new_shape": row.new_shape}
    texts = {key: None if shape is None else json.dumps(shape) for key, shape in shapes.items()}
    return row.model_dump() | texts
