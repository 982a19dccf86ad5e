"""The verdict on a federation's global models: one that averaged in a faulty update is not good, nor is any after it.

That ends when the run goes back to a good model, or when a user says that the change was meant.
"""

from dataclasses import replace

from sqlalchemy import Connection

from monitor.history import reconcile
from monitor.store import checkpoints, federations, streams
from monitor.store.federations import GLOBAL
from monitor.store.rows import FederationRow, StreamRow


def note_fault(connection: Connection, federation_id: int, client: str, rounds: range, base_offset: int) -> None:
    """Note that these updates of a client are faulty. Those that the server did not use harm nothing."""
    federations.mark_faulty(connection, federation_id, client, rounds, base_offset)
    _settle(connection, federation_id)


def excuse(connection: Connection, stream: StreamRow) -> None:
    """Take a client's faulty updates as meant. The global model's stream stands for all clients."""
    assert stream.federation_id is not None
    federations.unmark_faulty(connection, stream.federation_id, stream.client)
    _settle(connection, stream.federation_id)


def is_spoilt(connection: Connection, stream: StreamRow, number: int) -> bool:
    """Whether a global model that is being recorded stems from a faulty update."""
    assert stream.federation_id is not None
    first = federations.by_id(connection, stream.federation_id).spoilt_from
    if first is None or number < first:
        return False
    known = federations.global_step(connection, stream.federation_id, number)
    return not (number == first and known and known.stream_id == stream.id)  # that round is being redone


def _settle(connection: Connection, federation_id: int) -> None:
    first = federations.first_spoilt(connection, federation_id)
    set_spoilt_from(connection, federations.by_id(connection, federation_id), first)


def set_spoilt_from(connection: Connection, federation: FederationRow, first: int | None) -> None:
    if first == (before := federation.spoilt_from):
        return
    federations.set_spoilt_from(connection, federation.id, first)
    if before is not None and (first is None or first > before):
        for stream in federations.global_streams(connection, federation.id):
            _make_good(connection, streams.locked(connection, stream.id), before, first)
    for stream in federations.global_streams(connection, federation.id) if first is not None else ():
        hold_to_verdict(connection, stream.id)


def hold_to_verdict(connection: Connection, stream_id: int) -> None:
    """Have none of a site's copies of a spoilt global model count as good. It locks no other site's stream."""
    stream = streams.locked(connection, stream_id)
    assert stream.federation_id is not None
    if (first := federations.by_id(connection, stream.federation_id).spoilt_from) is None:
        return
    last_good = checkpoints.of_stream(connection, stream.id)
    spoilt = federations.models_from(connection, stream.id, first, good=True)
    stream = reconcile.mark_damaged(connection, stream, spoilt, for_good=False)
    if last_good and last_good.position[1] >= first:
        before = checkpoints.good_before(connection, stream.id, (0, first))
        streams.save(connection, reconcile.with_last_good(connection, stream, before[0] if before else None))


def _make_good(connection: Connection, stream: StreamRow, first: int, end: int | None) -> None:
    """Those stay as they are that have a fault of their own, or are of rounds that were redone."""
    assert stream.federation_id is not None
    rows = [
        row
        for row in federations.models_from(connection, stream.id, first, good=False)
        if row.doubted and (end is None or row.position[1] < end)
        if (step := federations.update_of(connection, stream.federation_id, row.position[1], GLOBAL)) and not step.flags
        if step.checkpoint_id == row.id or step.stream_id != stream.id
    ]
    checkpoints.mark(connection, [row.id for row in rows], good=True)
    last_good = checkpoints.of_stream(connection, stream.id)
    if rows and (last_good is None or last_good.position < rows[-1].position):
        streams.save(connection, reconcile.with_last_good(connection, stream, replace(rows[-1], good=True)))
