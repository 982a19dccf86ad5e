"""Making the rules forget what was usual, after a change that was intended."""

from collections.abc import Collection
from dataclasses import replace

from sqlalchemy import Connection

from monitor.rules.stream.judge import Memory
from monitor.rules.stream.spike import Baseline
from monitor.store import federations, streams
from monitor.store.database import Record


def reset(connection: Connection, stream_ids: Collection[int]) -> list[Record]:
    """A client's stream stands for the client, a global one for its federation too. Returns the streams."""
    # Streams, then federations, then findings: the order in which the daemon locks them.
    rows = [streams.locked(connection, stream_id) for stream_id in sorted(stream_ids)]
    for federation_id in sorted({row.federation_id for row in rows} - {None}):
        federations.locked(connection, federation_id)
    for row in rows:
        if row.memory:
            memory = replace(Memory.from_bytes(row.memory), baseline=Baseline())
            streams.change(connection, row.id, memory=memory.to_bytes())
        if row.federation_id:
            federations.forget(connection, row.federation_id, row.client)
    return rows
