"""A site's upload queue. Triggers add a key whenever a row changes, in that change's own transaction."""

import secrets
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from sqlalchemy import Connection, Select, func, literal, select

from monitor.store.schema import action, checkpoint, diff, finding, outbox, round_, stream, update, upstream
from monitor.store.upsert import upsert

_o = outbox.c
_LONGEST_STRIDE = 1 << 24
"""An upload takes numbers below 2^53, so this leaves room for a billion batches."""
_RECENT_BATCHES = 50


class RowKind(IntEnum):
    """The stored numbers, which are also the order of the upload: a row comes after those that it refers to."""

    CHECKPOINT = 1
    FINDING = 2
    UPDATE = 3
    """By its checkpoint's id."""
    ROUND = 4
    """By its federation's id, with the round as the part."""
    STREAM = 5
    DIFF = 6
    """By its checkpoint's id. One with many tensors has several parts."""
    ACTION = 7


class Key(NamedTuple):
    kind: RowKind
    row_id: int
    part: int = 0


def _existing_rows() -> dict[RowKind, Select[int, int]]:
    ids = {
        RowKind.CHECKPOINT: (checkpoint.c.id, literal(0)),
        RowKind.FINDING: (finding.c.id, literal(0)),
        RowKind.UPDATE: (update.c.checkpoint_id, literal(0)),
        RowKind.ROUND: (round_.c.federation_id, round_.c.round),
        RowKind.STREAM: (stream.c.id, literal(0)),
        RowKind.DIFF: (diff.c.new_id, literal(0)),
        RowKind.ACTION: (action.c.id, literal(0)),
    }
    return {kind: select(*columns).distinct() for kind, columns in ids.items()}


def all_keys(connection: Connection) -> Iterator[Key]:
    """The keys of the whole history, whether or not there is an upstream."""
    for kind, query in _existing_rows().items():
        yield from (Key(kind, row_id, part) for row_id, part in sorted(connection.execute(query)))


def enable(connection: Connection, site: str) -> None:
    """Start to queue changes, and queue the history so far, unless that has been done for this site."""
    if connection.scalar(select(upstream.c.site)) != site:
        _start_afresh(connection, site)


def identity(connection: Connection) -> str | None:
    """What tells this database from the site's other and earlier ones."""
    found: str | None = connection.scalar(select(upstream.c.identity))
    return found


def _start_afresh(connection: Connection, site: str) -> None:
    connection.execute(upstream.delete())
    connection.execute(outbox.delete())
    connection.execute(upstream.insert().values(site=site, sequence=0, identity=secrets.token_hex(16)))
    for kind, query in _existing_rows().items():
        connection.execute(
            outbox.insert().from_select(["row_id", "part", "kind"], query.add_columns(literal(int(kind))))
        )


def resume_from(connection: Connection, server: str, applied: int) -> None:
    """Queue again whatever was sent after the last batch that the server has applied."""
    site, known_server = connection.execute(select(upstream.c.site, upstream.c.server)).one()
    if applied > (own := _recent_batches(connection))[0] and applied not in own:
        # This database was restored or copied, so its next ids are ones that the server has seen for other rows.
        return _start_afresh(connection, site)
    kept = applied if server == known_server else 0  # another server may lack anything
    connection.execute(outbox.update().where(_o.sent_in > kept).values(sent_in=None))
    connection.execute(upstream.update().values(server=server))
    return None


def next_sequence(connection: Connection) -> int:
    """A batch's number. They rise by chance, so that two copies of a database never take each other's for their own."""
    numbers = _recent_batches(connection)[-_RECENT_BATCHES:]
    numbers.append(numbers[-1] + 1 + secrets.randbelow(_LONGEST_STRIDE))
    connection.execute(upstream.update().values(sequence=numbers[-1], recent=" ".join(map(str, numbers))))
    return numbers[-1]


def _recent_batches(connection: Connection) -> list[int]:
    sequence, recent = connection.execute(select(upstream.c.sequence, upstream.c.recent)).one()
    return [int(each) for each in recent.split()] if recent else [sequence]


def waiting(connection: Connection, most: int) -> list[Key]:
    query = select(_o.kind, _o.row_id, _o.part).where(_o.sent_in.is_(None)).order_by(_o.kind, _o.row_id, _o.part)
    return [Key(RowKind(kind), row_id, part) for kind, row_id, part in connection.execute(query.limit(most))]


def count_waiting(connection: Connection) -> int:
    return connection.scalar(select(func.count()).where(_o.sent_in.is_(None))) or 0


def mark(connection: Connection, keys: Iterable[Key], sent_in: int | None) -> None:
    """Note the batch that has these rows or, with None, queue them."""
    insert = upsert(connection, outbox)
    insert = insert.on_conflict_do_update(
        index_elements=list(outbox.primary_key), set_={"sent_in": insert.excluded.sent_in}
    )
    if rows := [{"kind": int(key.kind), "row_id": key.row_id, "part": key.part, "sent_in": sent_in} for key in keys]:
        connection.execute(insert, rows)


REFUSED = 0
"""In place of a batch's number, for rows that the server has refused. They are tried again at each start."""


def retry_refused(connection: Connection) -> None:
    connection.execute(outbox.update().where(_o.sent_in == REFUSED).values(sent_in=None))
