"""Takes in the updates and rounds of a site's federations."""

from dataclasses import replace

import msgspec
import numpy as np

from monitor.diff.sketch import Update
from monitor.rules.federation.profile import UpdateProfile
from monitor.rules.registry import RULES
from monitor.rules.sites import GLOBAL_MODEL_DIFFERS
from monitor.store import checkpoints, federations, findings, replicas, streams
from monitor.store.federation_rows import RoundRow, UpdateRow, UpdateState
from monitor.store.federations import GLOBAL
from monitor.store.rows import CheckpointRow, FindingRow, StreamRow
from monitor.store.states import Resolution
from monitor.uploads import protocol
from monitor.uploads.transaction import Refused, UploadTransaction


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
        profile=profile.to_bytes() if profile else None,
        examples=profile.examples if profile else None,
        left_out=profile.left_out if profile else None,
        flags=",".join(flag for flag in record.flags if flag in RULES) or None,
    )
    if stream.id in tx.shared:
        _take_to_judge(tx, stream, checkpoint, _with_sketch(row, record))
    else:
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
    sent_before = replicas.update_of(connection, checkpoint.id)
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
    findings.close(connection, [each.id for each in holding if (each.step or 0) < row.round], Resolution.PASSED, tx.now)
    if first.norm is None and row.norm is not None:  # the first site lacked the model before it
        federations.put_update(connection, row)
    return None


def _report_difference(tx: UploadTransaction, stream: StreamRow, own: CheckpointRow, first: CheckpointRow) -> None:
    rule, settings = GLOBAL_MODEL_DIFFERS.name, tx.settings.rules.of(GLOBAL_MODEL_DIFFERS)
    if not settings.enabled or any(each.rule == rule for each in findings.holding(tx.connection, stream.id)):
        return
    other = streams.by_id(tx.connection, first.stream_id).site
    whose = "the one that it sent before" if other == tx.site else f"the one from site {other}"
    message = f"Round {own.step}: the global model from site {tx.site} differs from {whose}, which is the one in use."
    row = FindingRow(stream.id, own.id, own.step, rule, "", settings.severity, message, True, tx.now, tx.now)
    findings.insert(tx.connection, row)
