"""Streams, and the running totals that the metrics are made from."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, bindparam, select

from monitor.store.database import Record, upsert
from monitor.store.schema import stream

# Statements on the path of every checkpoint are built once; building one costs more than running it.
_NAMED = select(stream).where(stream.c.site == bindparam("site"), stream.c.name == bindparam("name"))
_LOCKED = select(stream).where(stream.c.id == bindparam("id")).with_for_update(key_share=True)
_CHANGE = stream.update().where(stream.c.id == bindparam("stream"))


def named(connection: Connection, site: str, name: str) -> Record | None:
    return connection.execute(_NAMED, {"site": site, "name": name}).first()


def locked(connection: Connection, stream_id: int) -> Record:
    return connection.execute(_LOCKED, {"id": stream_id}).one()


def by_id(connection: Connection, stream_id: int) -> Record:
    return connection.execute(select(stream).where(stream.c.id == stream_id)).one()


def create(connection: Connection, site: str, name: str, **columns: Any) -> Record:
    values = {"site": site, "name": name, "tallies": {}, "latest": {}, **columns}
    connection.execute(upsert(connection, stream).on_conflict_do_nothing(), values)
    return connection.execute(_NAMED, values).one()


def change(connection: Connection, stream_id: int, **columns: Any) -> None:
    connection.execute(_CHANGE, {"stream": stream_id, **columns})


def tallied(row: Record, counts: Mapping[str, int]) -> dict[str, int]:
    """The stream's totals by status and by kind, with these added. They only grow, whatever retention drops."""
    return {**row.tallies, **{key: row.tallies.get(key, 0) + count for key, count in counts.items()}}


def overdue(connection: Connection, site: str, now: float) -> list[Record]:
    query = select(stream).where(stream.c.site == site, stream.c.due_at < now, stream.c.quiet_at > now)
    return list(connection.execute(query))


def originals_beside(connection: Connection, site: str, homes: tuple[str, str], standing: int) -> list[int]:
    """The streams of which one with this standing may hold copies."""
    query = select(stream.c.id).where(stream.c.site == site, stream.c.home.in_(homes), stream.c.standing < standing)
    return list(connection.scalars(query))
