"""Federations: their clients' updates, their judged rounds, and the judge's memory."""

from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from monitor.store.database import Record, upsert
from monitor.store.schema import checkpoint, client_memory, federation, finding, round_, stream, update
from monitor.store.states import Cause

AWAITING, READY, JUDGED = "awaiting_global", "ready", "judged"
GLOBAL = ""
"""In place of a client's name, for the global model's step."""
SHARED = ""
"""In place of a site, for a federation that several sites watch."""

_u = update.c
_NAMED = select(federation).where(federation.c.site == bindparam("site"), federation.c.name == bindparam("name"))
_ONE_UPDATE = update.update().where(
    _u.federation_id == bindparam("of"), _u.round == bindparam("number"), _u.client == bindparam("who")
)


def named(connection: Connection, site: str, name: str) -> Record | None:
    return connection.execute(_NAMED, {"site": site, "name": name}).first()


def create(connection: Connection, site: str, name: str) -> Record:
    values = {"site": site, "name": name, "delta_votes": 0}
    connection.execute(upsert(connection, federation).on_conflict_do_nothing(), values)
    return connection.execute(_NAMED, values).one()


def locked(connection: Connection, federation_id: int) -> Record:
    """One site judges at a time."""
    return connection.execute(
        select(federation).where(federation.c.id == federation_id).with_for_update(key_share=True)
    ).one()


def change(connection: Connection, federation_id: int, **columns: Any) -> None:
    connection.execute(federation.update().where(federation.c.id == federation_id).values(**columns))


def add_vote(connection: Connection, federation_id: int, vote: int) -> None:
    change(connection, federation_id, delta_votes=federation.c.delta_votes + vote)


def put_update(connection: Connection, values: dict[str, Any]) -> None:
    insert = upsert(connection, update)
    anew = {name: insert.excluded[name] for name in update.columns.keys() if name not in update.primary_key.columns}  # noqa: SIM118
    connection.execute(insert.on_conflict_do_update(index_elements=list(update.primary_key), set_=anew), values)


def change_updates(
    connection: Connection, federation_id: int, number: int, changes: Mapping[str, dict[str, Any]]
) -> None:
    if changes:
        rows = [{"of": federation_id, "number": number, "who": client, **values} for client, values in changes.items()]
        connection.execute(_ONE_UPDATE, rows)


def updates(connection: Connection, federation_id: int, number: int, client: str | None = None) -> dict[str, Record]:
    query = select(update).where(_u.federation_id == federation_id, _u.round == number)
    return {
        row.client: row for row in connection.execute(query if client is None else query.where(_u.client == client))
    }


def rewind(connection: Connection, federation_id: int, number: int) -> None:
    """The run has been resumed and has made this round anew: what came after it is void."""
    mine = _u.federation_id == federation_id
    connection.execute(update.delete().where(mine, _u.round > number))
    connection.execute(update.update().where(mine, _u.round == number, _u.state == JUDGED).values(state=READY))
    connection.execute(round_.delete().where(round_.c.federation_id == federation_id, round_.c.round >= number))
    change(connection, federation_id, judged_through=number - 1)


def with_work(connection: Connection, site: str) -> list[Record]:
    """This site's federations that have updates to judge, each with one of its streams here."""
    waiting = select(_u.federation_id).where(_u.state == READY)
    first = select(func.min(stream.c.id)).where(stream.c.site == site, stream.c.federation_id.in_(waiting))
    return list(connection.execute(select(stream).where(stream.c.id.in_(first.group_by(stream.c.federation_id)))))


def unjudged_rounds(connection: Connection, federation_id: int) -> list[Record]:
    times = func.max(_u.recorded_at).label("recorded_at"), func.max(_u.occurred_at).label("occurred_at")
    query = select(_u.round, *times).where(_u.state == READY, _u.federation_id == federation_id)
    return list(connection.execute(query.group_by(_u.round).order_by(_u.round)))


def last_global_round(connection: Connection, federation_id: int) -> int | None:
    query = select(_u.round).where(_u.federation_id == federation_id, _u.client == GLOBAL)
    number: int | None = connection.scalar(query.order_by(_u.round.desc()).limit(1))
    return number


def awaiting(connection: Connection, site: str, home: str, number: int | None = None) -> list[Record]:
    """Clients' checkpoints that came before the global model that they started from."""
    query = (
        select(checkpoint, stream.c.client, stream.c.name.label("stream"), _u.occurred_at)
        .select_from(
            update.join(checkpoint, checkpoint.c.id == _u.checkpoint_id).join(stream, stream.c.id == _u.stream_id)
        )
        .where(_u.state == AWAITING, stream.c.site == site, stream.c.home == home)
    )
    return list(connection.execute(query if number is None else query.where(_u.round == number)))


def homes_awaiting(connection: Connection, site: str) -> list[Record]:
    query = (
        select(stream.c.folder, stream.c.home)
        .join_from(stream, update)
        .where(_u.state == AWAITING, stream.c.site == site)
    )
    return list(connection.execute(query.distinct()))


def snapshots_awaiting(connection: Connection, stream_id: int) -> list[str | None]:
    query = (
        select(checkpoint.c.snapshot)
        .join_from(checkpoint, update)
        .where(_u.stream_id == stream_id, _u.state == AWAITING)
    )
    return list(connection.scalars(query.order_by(_u.round.desc()).limit(3)))


def give_up(connection: Connection, checkpoint_id: int) -> None:
    connection.execute(
        update.update().where(_u.state == AWAITING, _u.checkpoint_id == checkpoint_id).values(state=READY)
    )


def put_round(connection: Connection, values: dict[str, Any]) -> None:
    insert = upsert(connection, round_).values(values)
    connection.execute(insert.on_conflict_do_update(index_elements=list(round_.primary_key), set_=values))


def memories(connection: Connection, federation_id: int, clients: Collection[str]) -> dict[str, bytes]:
    mine = client_memory.c.federation_id == federation_id
    rows = connection.execute(select(client_memory).where(mine, client_memory.c.client.in_(clients)))
    return {row.client: row.memory for row in rows}


def put_memories(connection: Connection, federation_id: int, changed: Mapping[str, bytes]) -> None:
    insert = upsert(connection, client_memory)
    insert = insert.on_conflict_do_update(
        index_elements=list(client_memory.primary_key), set_={"memory": insert.excluded.memory}
    )
    if changed:
        rows = [
            {"federation_id": federation_id, "client": client, "memory": memory} for client, memory in changed.items()
        ]
        connection.execute(insert, rows)


def forget(connection: Connection, federation_id: int, client: str | None) -> None:
    """Start a client's baseline afresh or, without a client, the federation's."""
    if client is None:
        change(connection, federation_id, memory=None)
    else:
        mine = client_memory.c.federation_id == federation_id
        connection.execute(client_memory.delete().where(mine, client_memory.c.client == client))


def holding_findings(connection: Connection, federation_id: int) -> list[Record]:
    query = select(finding, stream.c.client).join_from(finding, stream)
    return list(
        connection.execute(query.where(stream.c.federation_id == federation_id, finding.c.cause == Cause.HOLDS))
    )


def drop_old_sketches(connection: Connection, site: str, before: float) -> None:
    mine = _u.stream_id.in_(select(stream.c.id).where(stream.c.site == site))
    old = (_u.state == JUDGED) & (_u.recorded_at < before) & _u.sketch.is_not(None)
    connection.execute(update.update().where(mine, old).values(sketch=None))
