"""Federations: their clients' updates, their judged rounds, and the judge's memory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, Connection, bindparam, func, literal, or_, select

from monitor.store import checkpoints, findings, streams
from monitor.store.rows import (
    AwaitingCheckpoint,
    Cause,
    CheckpointRow,
    FederationRow,
    FindingRow,
    Home,
    PendingRound,
    RoundRow,
    RowMapping,
    Status,
    StreamRow,
    UpdateRow,
    UpdateState,
)
from monitor.store.schema import (
    Moment,
    checkpoint,
    client_memory,
    federation,
    finding,
    round_,
    site,
    stream,
    superseded_update,
    update,
)
from monitor.store.upsert import replacing, upsert

GLOBAL = ""
"""In place of a client's name, for the global model's step."""
SHARED = ""
"""In place of a site, for a federation that several sites watch."""

FEDERATIONS = RowMapping(federation, FederationRow)
UPDATES = RowMapping(update, UpdateRow)
ROUNDS = RowMapping(round_, RoundRow)

_f, _u = federation.c, update.c
_BY_ID = FEDERATIONS.select.where(_f.id == bindparam("id"))
_NAMED = FEDERATIONS.select.where(_f.site == bindparam("site"), _f.name == bindparam("name"))
_IN_ROUND = UPDATES.select.where(_u.federation_id == bindparam("of"), _u.round == bindparam("number"))
_OF_CLIENT = _IN_ROUND.where(_u.client == bindparam("who"))
_CHANGE_UPDATE = update.update().where(
    _u.federation_id == bindparam("of"), _u.round == bindparam("number"), _u.client == bindparam("who")
)
_HAS_WORK = stream.c.federation_id.in_(select(_u.federation_id).where(_u.state == UpdateState.READY))
_FIRST_WITH_WORK = select(func.min(stream.c.id)).where(stream.c.site == bindparam("site"), _HAS_WORK)
_WITH_WORK = streams.ROWS.select.where(stream.c.id.in_(_FIRST_WITH_WORK.group_by(stream.c.federation_id)))
_VERDICT_COLUMNS = (
    *("state", "flags", "norm_ratio", "own_cosine"),
    *("nearest_client", "nearest_cosine", "global_cosine", "weight", "measures"),
)
_NO_WEIGHT = 1e-5
_NAMES_AT_ONCE = 10_000  # both databases limit the count of parameters


def named(connection: Connection, site: str, name: str) -> FederationRow | None:
    return FEDERATIONS.first(connection, _NAMED, {"site": site, "name": name})


def by_id(connection: Connection, federation_id: int) -> FederationRow:
    return FEDERATIONS.all(connection, _BY_ID, {"id": federation_id})[0]


def create(connection: Connection, site: str, name: str) -> FederationRow:
    """Insert the federation unless it exists, and return the stored one."""
    insert = upsert(connection, federation).on_conflict_do_nothing()
    connection.execute(insert, FEDERATIONS.values(FederationRow(site, name)))
    return FEDERATIONS.all(connection, _NAMED, {"site": site, "name": name})[0]


def locked(connection: Connection, federation_id: int) -> FederationRow:
    """The federation, locked until the transaction ends, so that one site judges at a time."""
    query = FEDERATIONS.select.where(_f.id == federation_id).with_for_update(key_share=True)
    return FEDERATIONS.all(connection, query)[0]


def set_judged_through(connection: Connection, federation_id: int, number: int) -> None:
    connection.execute(federation.update().where(_f.id == federation_id).values(judged_through=number))


def add_vote(connection: Connection, federation_id: int, vote: int) -> None:
    connection.execute(federation.update().where(_f.id == federation_id).values(delta_votes=_f.delta_votes + vote))


def put_update(connection: Connection, row: UpdateRow) -> None:
    """Store an update. One that the client sent before for the same round is kept as superseded."""
    key = {"of": row.federation_id, "number": row.round, "who": row.client}
    if row.client != GLOBAL and (before := UPDATES.first(connection, _OF_CLIENT, key)):
        row = replace(row, spoils=before.spoils)  # the global model has averaged in the earlier one
        same = (_u.federation_id == row.federation_id) & (_u.round == row.round) & (_u.client == row.client)
        _keep_as_superseded(connection, same & (_u.checkpoint_id != row.checkpoint_id), row.recorded_at)
    connection.execute(replacing(connection.dialect.name, update), UPDATES.values(row))


def _keep_as_superseded(connection: Connection, which: ColumnElement[bool], now: float) -> None:
    copied = [column.name for column in superseded_update.columns if column.name in _u]
    rows = select(*(_u[name] for name in copied), literal(now, Moment)).where(which, _u.client != GLOBAL)
    insert = upsert(connection, superseded_update).from_select([*copied, "superseded_at"], rows)
    connection.execute(insert.on_conflict_do_nothing())


def save_verdicts(connection: Connection, rows: Iterable[UpdateRow]) -> None:
    """Write back what judging changes: the state, the flags and the statistics."""
    values = [
        {"of": row.federation_id, "number": row.round, "who": row.client}
        | {name: getattr(row, name) for name in _VERDICT_COLUMNS}
        for row in rows
    ]
    if values:
        connection.execute(_CHANGE_UPDATE, values)


def updates_in(connection: Connection, federation_id: int, number: int) -> dict[str, UpdateRow]:
    """By client, with the global model's step under `GLOBAL`."""
    return {row.client: row for row in UPDATES.all(connection, _IN_ROUND, {"of": federation_id, "number": number})}


def update_of(connection: Connection, federation_id: int, number: int, client: str) -> UpdateRow | None:
    return UPDATES.first(connection, _OF_CLIENT, {"of": federation_id, "number": number, "who": client})


def global_step(connection: Connection, federation_id: int, number: int) -> UpdateRow | None:
    return update_of(connection, federation_id, number, GLOBAL)


def rewind(connection: Connection, federation_id: int, number: int, now: float) -> None:
    """Have this round judged again, because its global model was saved anew. Later updates become superseded."""
    its, later = _u.federation_id == federation_id, _u.round > number
    _keep_as_superseded(connection, its & later, now)
    connection.execute(update.delete().where(its, later))
    judged = update.update().where(its, _u.round == number, _u.state == UpdateState.JUDGED)
    connection.execute(judged.values(state=UpdateState.READY))
    connection.execute(round_.delete().where(round_.c.federation_id == federation_id, round_.c.round >= number))
    set_judged_through(connection, federation_id, number - 1)
    connection.execute(update.update().where(its, _u.spoils >= number).values(spoils=None))
    set_spoilt_from(connection, federation_id, first_spoilt(connection, federation_id))


def mark_faulty(connection: Connection, federation_id: int, client: str, rounds: range, base_offset: int) -> None:
    """Note on these updates which global model each has spoilt, unless the server did not use it."""
    its = _u.federation_id == federation_id, _u.client == client, _u.round >= rounds.start, _u.round < rounds.stop
    was_used = _u.left_out.is_(None), or_(_u.weight.is_(None), func.abs(_u.weight) > _NO_WEIGHT)
    model = _u.round if client == GLOBAL else _u.round - base_offset + 1
    connection.execute(update.update().where(*its, *was_used, _u.spoils.is_(None)).values(spoils=model))


def unmark_faulty(connection: Connection, federation_id: int, client: str | None) -> None:
    marked = update.update().where(_u.federation_id == federation_id, _u.spoils.is_not(None))
    connection.execute((marked if client is None else marked.where(_u.client == client)).values(spoils=None))


def first_spoilt(connection: Connection, federation_id: int) -> int | None:
    number: int | None = connection.scalar(select(func.min(_u.spoils)).where(_u.federation_id == federation_id))
    return number


def set_spoilt_from(connection: Connection, federation_id: int, number: int | None) -> None:
    connection.execute(federation.update().where(_f.id == federation_id).values(spoilt_from=number))


def global_streams(connection: Connection, federation_id: int) -> list[StreamRow]:
    query = streams.ROWS.select.where(stream.c.federation_id == federation_id, stream.c.client.is_(None))
    return streams.ROWS.all(connection, query.order_by(stream.c.id))


def models_from(connection: Connection, stream_id: int, first: int, good: bool) -> list[CheckpointRow]:
    """A stream's global models from this round on, the oldest first."""
    c = checkpoint.c
    query = checkpoints.ROWS.select.where(c.stream_id == stream_id, c.good == good, c.step >= first)
    return checkpoints.ROWS.all(connection, query.where(c.status == Status.OK).order_by(c.step, c.id))


def shared(connection: Connection) -> list[FederationRow]:
    return FEDERATIONS.all(connection, FEDERATIONS.select.where(_f.site == SHARED).order_by(_f.id))


def rename(connection: Connection, row: FederationRow, name: str) -> None:
    if named(connection, row.site, name) is None:
        connection.execute(federation.update().where(_f.id == row.id).values(name=name))


def join(connection: Connection, row: StreamRow, site_name: str, name: str) -> int:
    """Move a site's federation, with all that is known of it, into the one of this name. Returns that one's id."""
    assert row.federation_id is not None
    old, new = locked(connection, row.federation_id), locked(connection, create(connection, site_name, name).id)
    own = stream.c.site == row.site, stream.c.home == row.home, stream.c.federation_id == old.id
    own_ids, own_clients = select(stream.c.id).where(*own), select(stream.c.client).where(*own)
    for table, keys in ((update, ("round", "client")), (round_, ("round",)), (client_memory, ("client",))):
        there = table.alias("there")
        is_taken = select(there).where(there.c.federation_id == new.id, *(there.c[key] == table.c[key] for key in keys))
        is_own = table.c.stream_id.in_(own_ids) if "stream_id" in table.c else table.c.client.in_(own_clients)
        moved = table.update().where(table.c.federation_id == old.id, is_own, ~is_taken.exists())
        # Writing a checkpoint's id, even unchanged, queues its update for the upload, which now needs the sketch.
        again = {"checkpoint_id": _u.checkpoint_id} if table is update else {}
        connection.execute(moved.values(federation_id=new.id, **again))
    superseded = superseded_update.update().where(superseded_update.c.stream_id.in_(own_ids))
    connection.execute(superseded.values(federation_id=new.id))
    connection.execute(stream.update().where(*own).values(federation_id=new.id))
    if new.judged_through is None:
        known = {"judged_through": old.judged_through, "delta_votes": old.delta_votes}
        connection.execute(
            federation.update().where(_f.id == new.id).values(memory=memory(connection, old.id), **known)
        )
    set_spoilt_from(connection, new.id, first_spoilt(connection, new.id))
    return new.id


def with_work(connection: Connection, site: str) -> list[StreamRow]:
    """For each of this site's federations that has updates to judge, one of its streams here."""
    return streams.ROWS.all(connection, _WITH_WORK, {"site": site})


def hand_over_to_server(connection: Connection) -> None:
    """At a site with an upstream, mark the updates of shared federations as done, since the server judges them."""
    shared = _u.federation_id.in_(select(_f.id).where(_f.site == SHARED))
    connection.execute(update.update().where(_u.state == UpdateState.READY, shared).values(state=UpdateState.JUDGED))


def first_pending_round(connection: Connection, federation_id: int) -> PendingRound | None:
    query = select(_u.round, func.max(_u.recorded_at), func.max(_u.occurred_at))
    query = query.where(_u.state == UpdateState.READY, _u.federation_id == federation_id)
    row = connection.execute(query.group_by(_u.round).order_by(_u.round).limit(1)).first()
    return PendingRound(*row) if row else None


def last_global_round(connection: Connection, federation_id: int) -> int | None:
    query = select(_u.round).where(_u.federation_id == federation_id, _u.client == GLOBAL)
    number: int | None = connection.scalar(query.order_by(_u.round.desc()).limit(1))
    return number


def awaiting(connection: Connection, site: str, home: str, number: int | None = None) -> list[AwaitingCheckpoint]:
    query = (
        select(checkpoint.c.id, checkpoint.c.step, checkpoint.c.version, _u.client, stream.c.name, _u.occurred_at)
        .join_from(update, checkpoint, checkpoint.c.id == _u.checkpoint_id)
        .join(stream, stream.c.id == _u.stream_id)
        .where(_u.state == UpdateState.AWAITING, stream.c.site == site, stream.c.home == home)
    )
    rows = connection.execute(query if number is None else query.where(_u.round == number))
    return [AwaitingCheckpoint(*row) for row in rows]


def homes_awaiting(connection: Connection, site: str) -> list[Home]:
    query = select(stream.c.folder, stream.c.home).join_from(stream, update)
    query = query.where(_u.state == UpdateState.AWAITING, stream.c.site == site)
    return [Home(*row) for row in connection.execute(query.distinct())]


def snapshots_awaiting(connection: Connection, stream_id: int) -> list[str | None]:
    query = select(checkpoint.c.snapshot).join_from(checkpoint, update)
    query = query.where(_u.stream_id == stream_id, _u.state == UpdateState.AWAITING)
    return list(connection.scalars(query.order_by(_u.round.desc()).limit(3)))


def give_up(connection: Connection, checkpoint_id: int) -> None:
    """Stop waiting for this checkpoint's global model. Its update is then judged as unusable."""
    waiting = update.update().where(_u.state == UpdateState.AWAITING, _u.checkpoint_id == checkpoint_id)
    connection.execute(waiting.values(state=UpdateState.READY))


def put_round(connection: Connection, row: RoundRow) -> None:
    connection.execute(replacing(connection.dialect.name, round_), ROUNDS.values(row))


def memory(connection: Connection, federation_id: int) -> bytes | None:
    stored: bytes | None = connection.scalar(select(_f.memory).where(_f.id == federation_id))
    return stored


def save_memory(connection: Connection, federation_id: int, stored: bytes | None) -> None:
    connection.execute(federation.update().where(_f.id == federation_id).values(memory=stored))


def client_memories(connection: Connection, federation_id: int, clients: Collection[str]) -> dict[str, bytes]:
    query = select(client_memory.c.client, client_memory.c.memory).where(client_memory.c.federation_id == federation_id)
    names = sorted(clients)
    return {
        client: stored
        for at in range(0, len(names), _NAMES_AT_ONCE)
        for client, stored in connection.execute(
            query.where(client_memory.c.client.in_(names[at : at + _NAMES_AT_ONCE]))
        )
    }


def save_client_memories(connection: Connection, federation_id: int, changed: Mapping[str, bytes]) -> None:
    rows = [{"federation_id": federation_id, "client": client, "memory": stored} for client, stored in changed.items()]
    if rows:
        connection.execute(replacing(connection.dialect.name, client_memory), rows)


def forget(connection: Connection, federation_id: int, client: str | None) -> None:
    """Start a client's baseline afresh or, without a client, the federation's."""
    if client is None:
        save_memory(connection, federation_id, None)
    else:
        its = client_memory.c.federation_id == federation_id
        connection.execute(client_memory.delete().where(its, client_memory.c.client == client))


def holding_findings(connection: Connection, federation_id: int) -> Mapping[str | None, Sequence[FindingRow]]:
    """The findings whose cause holds, at any site: by client, and under None for the global model."""
    query = findings.ROWS.select.add_columns(stream.c.client).join_from(finding, stream)
    by_client: defaultdict[str | None, list[FindingRow]] = defaultdict(list)
    rows = connection.execute(query.where(stream.c.federation_id == federation_id, finding.c.cause == Cause.HOLDS))
    for *columns, client in rows:
        by_client[client].append(FindingRow(*columns))
    return by_client


def drop_old_sketches(connection: Connection, site: str, before: float) -> None:
    at_site = _u.stream_id.in_(select(stream.c.id).where(stream.c.site == site))
    old = (_u.state == UpdateState.JUDGED) & (_u.recorded_at < before) & _u.sketch.is_not(None)
    connection.execute(update.update().where(at_site, old).values(sketch=None, profile=None))


# What a server asks about the federations that span its sites.


@dataclass(frozen=True, slots=True)
class UnjudgedRound:
    number: int
    first_at: float
    last_at: float


def with_uploaded_work(connection: Connection) -> list[FederationRow]:
    """Those with updates to judge and a stream from a site that uploads."""
    uploaded = select(stream.c.id).where(
        stream.c.federation_id == federation.c.id, stream.c.site.in_(select(site.c.name))
    )
    has_work = federation.c.id.in_(select(_u.federation_id).where(_u.state == UpdateState.READY))
    query = FEDERATIONS.select.where(federation.c.site == SHARED, has_work, uploaded.exists())
    return FEDERATIONS.all(connection, query)


def unjudged(connection: Connection, federation_id: int, after: int, through: int, most: int) -> list[UnjudgedRound]:
    query = select(_u.round, func.min(_u.recorded_at), func.max(_u.recorded_at)).group_by(_u.round).order_by(_u.round)
    query = query.where(_u.state == UpdateState.READY, _u.federation_id == federation_id)
    return [
        UnjudgedRound(*row)
        for row in connection.execute(query.where(_u.round > after, _u.round <= through).limit(most))
    ]


def first_round(connection: Connection, federation_id: int) -> int:
    return connection.scalar(select(func.min(_u.round)).where(_u.federation_id == federation_id)) or 0


def sites_with_clients(connection: Connection, federation_id: int) -> set[str]:
    query = select(stream.c.site).where(stream.c.federation_id == federation_id, stream.c.client.is_not(None))
    return set(connection.scalars(query.distinct()))


def sites_in_rounds(connection: Connection, federation_id: int, first: int, last: int) -> set[str]:
    """The sites that have sent a client's update for one of these rounds."""
    query = select(stream.c.site).join_from(update, stream).where(_u.federation_id == federation_id)
    return set(connection.scalars(query.where(_u.round.between(first, last), _u.client != GLOBAL).distinct()))
