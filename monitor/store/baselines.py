"""Making the rules forget what was usual, after a change that was intended."""

from collections.abc import Collection

from sqlalchemy import Connection

from monitor.rules.stream.judge import StreamState
from monitor.store import federations, streams
from monitor.store.rows import StreamRow


def reset(connection: Connection, stream_ids: Collection[int]) -> list[StreamRow]:
    """A client's stream stands for the client, a global one for its federation too. Returns the streams."""
    # Streams, then federations, then findings: the order in which the daemon locks them.
    rows = [streams.locked(connection, stream_id) for stream_id in sorted(stream_ids)]
    for federation_id in sorted({row.federation_id for row in rows if row.federation_id}):
        federations.locked(connection, federation_id)
    for row in rows:
        if state := streams.rule_state(connection, row.id):
            streams.save_rule_state(connection, row.id, StreamState.from_bytes(state).without_baselines().to_bytes())
        if row.federation_id:
            federations.forget(connection, row.federation_id, row.client)
    return rows
