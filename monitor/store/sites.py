"""What a server knows of the sites that upload to it, and its copies of their rows."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from sqlalchemy import Connection, bindparam, func, select

from monitor.diff.names import layer_of
from monitor.store import federations, findings, streams
from monitor.store.outbox import RowKind
from monitor.store.rows import SERVER as SERVER
from monitor.store.rows import FindingRow, RoundRow, RowMapping, StreamRow, UpdateRow
from monitor.store.schema import (
    checkpoint,
    diff,
    finding,
    gate,
    remote_row,
    round_,
    site,
    site_database,
    stream,
    tensor,
    tensor_diff,
    tensor_row,
    token,
    update,
)
from monitor.store.tokens import TokenRole
from monitor.store.upsert import replacing, upsert


@dataclass(frozen=True, slots=True)
class SiteRow:
    name: str
    contact_at: float
    caught_up_at: float | None = None
    """When it last said that it had sent every update that it has."""
    has_left: bool = False
    """Its last call ended a single run, so no other is on its way."""


@dataclass(frozen=True, slots=True)
class SiteDatabase:
    """One of the databases that have uploaded with a site's token. Each has its own ids and its own position."""

    site: str
    identity: str
    """Random, from the site. Empty for a database that began to upload before there were identities."""
    history: str
    sequence: int
    """Of the last batch that was applied."""
    first_at: float
    contact_at: float

    @property
    def origin(self) -> str:
        """What its rows are linked under. No site's name has a line break."""
        return f"{self.site}\n{self.identity}" if self.identity else self.site


@dataclass(frozen=True, slots=True)
class ExpectedSite:
    """A site whose token has not been revoked."""

    name: str
    expected_since: float
    expires_at: float | None
    last_heard_at: float | None


@dataclass(frozen=True, slots=True)
class RemoteRow:
    local_id: int
    identity: str


_ROWS = RowMapping(site, SiteRow)
_DATABASES = RowMapping(site_database, SiteDatabase)
_r = remote_row.c
_IS_ROW = (_r.site == bindparam("site")) & (_r.kind == bindparam("kind")) & (_r.remote_id == bindparam("remote_id"))
_FIND = select(_r.local_id, _r.identity).where(_IS_ROW)
_LOCKED = _ROWS.select.where(site.c.name == bindparam("name")).with_for_update()


def all_sites(connection: Connection) -> list[SiteRow]:
    return _ROWS.all(connection, _ROWS.select.order_by(site.c.name))


def locked(connection: Connection, name: str, now: float) -> SiteRow:
    """The site's row, made at its first call. The lock keeps two uploads of one site apart."""
    if row := _ROWS.first(connection, _LOCKED, {"name": name}):
        return row
    new = SiteRow(name, now)
    connection.execute(upsert(connection, site).on_conflict_do_nothing(), _ROWS.values(new))
    return _ROWS.all(connection, _LOCKED, {"name": name})[0]


def save(connection: Connection, row: SiteRow) -> None:
    connection.execute(site.update().where(site.c.name == row.name).values(_ROWS.values(row)))


def roster(connection: Connection) -> list[ExpectedSite]:
    query = select(token.c.name, token.c.created_at, token.c.expires_at, site.c.contact_at).order_by(token.c.name)
    query = query.outerjoin_from(token, site, site.c.name == token.c.name)
    query = query.where(token.c.role == TokenRole.SITE, token.c.revoked_at.is_(None))
    return [ExpectedSite(*row) for row in connection.execute(query)]


def databases(connection: Connection, name: str) -> list[SiteDatabase]:
    """The oldest first."""
    query = _DATABASES.select.where(site_database.c.site == name)
    return _DATABASES.all(connection, query.order_by(site_database.c.first_at))


def new_database(name: str, identity: str, now: float) -> SiteDatabase:
    return SiteDatabase(name, identity, secrets.token_hex(16), 0, now, now)


def save_database(connection: Connection, row: SiteDatabase) -> None:
    connection.execute(replacing(connection.dialect.name, site_database), _DATABASES.values(row))


def forget(connection: Connection, name: str) -> None:
    """Remove what is known of a site's uploads. If it calls again, it sends its whole history."""
    origins = [each.origin for each in databases(connection, name)]
    connection.execute(remote_row.delete().where(_r.site.in_(origins)))
    connection.execute(site_database.delete().where(site_database.c.site == name))
    connection.execute(site.delete().where(site.c.name == name))


def find_row(connection: Connection, site_name: str, kind: RowKind, remote_id: int) -> RemoteRow | None:
    found = connection.execute(_FIND, {"site": site_name, "kind": int(kind), "remote_id": remote_id}).first()
    return RemoteRow(*found) if found else None


def link_row(connection: Connection, site_name: str, kind: RowKind, remote_id: int, row: RemoteRow) -> None:
    unlink_row(connection, site_name, kind, remote_id)
    key = {"site": site_name, "kind": int(kind), "remote_id": remote_id}
    connection.execute(remote_row.insert(), {**key, "local_id": row.local_id, "identity": row.identity})


def unlink_row(connection: Connection, site_name: str, kind: RowKind, remote_id: int) -> None:
    connection.execute(
        remote_row.delete().where(_IS_ROW), {"site": site_name, "kind": int(kind), "remote_id": remote_id}
    )


def is_linked(connection: Connection, kind: RowKind, local_id: int) -> bool:
    """Whether this row is a copy of one at the other end."""
    return connection.scalar(select(_r.remote_id).where(_r.kind == int(kind), _r.local_id == local_id)) is not None


def origins_of(connection: Connection, kind: RowKind, local_id: int) -> set[str]:
    return set(connection.scalars(select(_r.site).where(_r.kind == int(kind), _r.local_id == local_id)))


def began_at(connection: Connection, stream_id: int) -> float | None:
    query = select(checkpoint.c.seen_at).where(checkpoint.c.stream_id == stream_id)
    seen_at: float | None = connection.scalar(query.order_by(checkpoint.c.id).limit(1))
    return seen_at


def holds_weights(connection: Connection, stream_id: int, fingerprints: Collection[str]) -> bool:
    query = select(checkpoint.c.id).where(
        checkpoint.c.stream_id == stream_id, checkpoint.c.fingerprint.in_(fingerprints)
    )
    return connection.scalar(query.limit(1)) is not None


def findings_like(connection: Connection, stream_id: int, rule: str, step: int | None) -> list[FindingRow]:
    same = finding.c.stream_id == stream_id, finding.c.rule == rule, finding.c.step.is_not_distinct_from(step)
    return findings.ROWS.all(connection, findings.ROWS.select.where(*same).order_by(finding.c.id))


def move_stream(connection: Connection, row: StreamRow) -> None:
    """Give a site's stream the name and the federation that the site has given it since."""
    place = {"name": row.name, "folder": row.folder, "home": row.home, "federation_id": row.federation_id}
    connection.execute(stream.update().where(stream.c.id == row.id).values(place))


def stream_of_client(connection: Connection, federation_id: int, client: str | None) -> StreamRow | None:
    """The first stream that was sent for a client, or for None the global model. A client belongs to its site."""
    is_client = stream.c.client.is_(None) if client is None else stream.c.client == client
    query = streams.ROWS.select.where(stream.c.federation_id == federation_id, is_client, stream.c.site != SERVER)
    return streams.ROWS.first(connection, query.order_by(stream.c.id).limit(1))


# Reading rows at a site and writing their copies at a server, where no other module has a query for that.
# Figures go by their columns' names. The upload's schema gives them their types.

Figures = Mapping[str, object]
_DESCRIPTION = ("name", "old_shape", "new_shape", "old_dtype", "new_dtype", "note")
_NOT_UPLOADED = ("mean", "std", "zero_share", "last_update_cosine", "first_moment_norm", "second_moment_root")
_STATISTICS = [column for column in tensor_diff.c if column.name not in ("diff_id", "tensor_id", *_NOT_UPLOADED)]
_DIFF_LINKS = ("id", "stream_id", "old_id", "new_id", "still_id")
_DIFF_OF = select(diff).where(diff.c.new_id == bindparam("checkpoint"))
_UPDATE_OF = federations.UPDATES.select.select_from(
    checkpoint.join(stream).join(
        update,
        (update.c.federation_id == stream.c.federation_id)
        & (update.c.round == checkpoint.c.step)
        & (update.c.client == func.coalesce(stream.c.client, "")),
    )
).where(checkpoint.c.id == bindparam("checkpoint"), update.c.checkpoint_id == checkpoint.c.id)


@dataclass(frozen=True, slots=True)
class StoredDiff:
    id: int
    stream_id: int
    old_id: int | None
    figures: dict[str, object]


def update_of(connection: Connection, checkpoint_id: int) -> UpdateRow | None:
    return federations.UPDATES.first(connection, _UPDATE_OF, {"checkpoint": checkpoint_id})


def round_of(connection: Connection, federation_id: int, number: int) -> RoundRow | None:
    query = federations.ROUNDS.select.where(round_.c.federation_id == federation_id, round_.c.round == number)
    return federations.ROUNDS.first(connection, query)


def gates(connection: Connection, checkpoint_id: int) -> list[dict[str, object]]:
    query = select(*(column for column in gate.c if column.name not in ("checkpoint_id", "has_run")))
    return [dict(row) for row in connection.execute(query.where(gate.c.checkpoint_id == checkpoint_id)).mappings()]


def replace_gates(connection: Connection, checkpoint_id: int, answers: Sequence[Figures]) -> None:
    connection.execute(gate.delete().where(gate.c.checkpoint_id == checkpoint_id))
    if answers:
        rows = [{**answer, "checkpoint_id": checkpoint_id} for answer in answers]
        connection.execute(upsert(connection, gate).on_conflict_do_nothing(), rows)


def diff_of(connection: Connection, checkpoint_id: int) -> StoredDiff | None:
    row = connection.execute(_DIFF_OF, {"checkpoint": checkpoint_id}).mappings().first()
    if row is None:
        return None
    figures = {name: value for name, value in row.items() if name not in _DIFF_LINKS}
    return StoredDiff(row["id"], row["stream_id"], row["old_id"], figures)


def insert_diff(connection: Connection, stream_id: int, old_id: int | None, new_id: int, figures: Figures) -> None:
    connection.execute(diff.insert(), {**figures, "stream_id": stream_id, "old_id": old_id, "new_id": new_id})


def tensor_rows(connection: Connection, diff_id: int, offset: int, most: int) -> list[dict[str, object]]:
    page = select(tensor_diff).where(tensor_diff.c.diff_id == diff_id).order_by(tensor_diff.c.tensor_id)
    rows = page.offset(offset).limit(most).subquery()
    columns = *(tensor.c[name] for name in _DESCRIPTION), *(rows.c[column.name] for column in _STATISTICS)
    query = select(*columns).join_from(rows, tensor, tensor.c.id == rows.c.tensor_id).order_by(tensor.c.id)
    return [dict(row) for row in connection.execute(query).mappings()]


def add_tensor_rows(connection: Connection, site: str, diff_id: int, rows: Sequence[Figures]) -> None:
    """Each row has a tensor's description and its statistics."""
    digests = [_digest(site, row) for row in rows]
    known = select(tensor.c.digest, tensor.c.id).where(tensor.c.digest.in_(digests))
    ids = dict(connection.execute(known).all())
    new = {digest: row for digest, row in zip(digests, rows, strict=True) if digest not in ids}
    if new:
        described = [
            {"digest": key, "layer": layer_of(str(row["name"])), **{name: row[name] for name in _DESCRIPTION}}
            for key, row in new.items()
        ]
        connection.execute(upsert(connection, tensor).on_conflict_do_nothing(), described)
        ids = dict(connection.execute(known).all())
    values = [
        {"diff_id": diff_id, "tensor_id": ids[digest], **{column.name: row[column.name] for column in _STATISTICS}}
        for digest, row in zip(digests, rows, strict=True)
    ]
    connection.execute(upsert(connection, tensor_row).on_conflict_do_nothing(), values)


def _digest(site: str, row: Figures) -> int:
    """A cryptographic hash that includes the site, so that no site can make another's tensor take a name of its own."""
    text = ascii((site, *(row[name] for name in _DESCRIPTION)))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)
