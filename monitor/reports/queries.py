"""What `status` and `findings` show: streams, federations and findings, of one site or of all."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from monitor.store.database import Record
from monitor.store.schema import checkpoint, diff, federation, finding, round_, stream

Fields = dict[str, Any]

_s, _f = stream.c, finding.c
_RECENT = (
    select(checkpoint.c.step, diff.c.relative_change, diff.c.nonfinite_elements)
    .join_from(diff, checkpoint, checkpoint.c.id == diff.c.new_id)
    .where(diff.c.stream_id == bindparam("stream"))
    .order_by(diff.c.id.desc())
    .limit(bindparam("most"))
)


def among(column: ColumnElement[int], numbers: Iterable[int]) -> ColumnElement[bool]:
    """Written into the statement, since both databases limit the count of parameters."""
    return column.in_(bindparam(None, sorted(numbers), column.type, expanding=True, literal_execute=True))


@lru_cache(maxsize=16)  # all the rows of a diff have one time
def iso(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")


@cache
def _times(columns: tuple[str, ...]) -> list[str]:
    return [name for name in columns if name.endswith("_at")]


def fields(row: Record) -> Fields:
    """The row as JSON and CSV hold it."""
    columns = row._fields
    values = dict(zip(columns, row, strict=True))
    for name in _times(columns):
        values[name] = iso(values[name])
    return values


def all_streams(connection: Connection) -> list[Record]:
    own = (_s[name] for name in ("id", "site", "name", "home", "client", "federation_id", "active_at", "quiet_at"))
    query = select(*own, _s.tallies, _s.latest, federation.c.name.label("federation")).outerjoin_from(
        stream, federation
    )
    return list(connection.execute(query))


def recent_diffs(connection: Connection, stream_id: int, most: int) -> list[Record]:
    return list(connection.execute(_RECENT, {"stream": stream_id, "most": most}))[::-1]


def last_round(connection: Connection, federation_id: int) -> Record | None:
    query = select(round_).where(round_.c.federation_id == federation_id).order_by(round_.c.round.desc())
    return connection.execute(query.limit(1)).first()


def _about(stream_ids: Collection[int], rules: Collection[str]) -> list[ColumnElement[bool]]:
    return [among(_f.stream_id, stream_ids), *([_f.rule.in_(rules)] if rules else [])]


def _findings(connection: Connection, *conditions: ColumnElement[bool]) -> list[Record]:
    """With the columns of `finding_history`, and the stream's id."""
    columns = (
        *(_s.site, _s.name.label("stream"), _s.client, _f.step, _f.id.label("finding_id"), checkpoint.c.path),
        *(_f[name] for name in ("rule", "severity", "message", "created_at", "resolved_at", "resolution", "stream_id")),
    )
    joined = finding.join(stream).outerjoin(checkpoint, checkpoint.c.id == _f.checkpoint_id)
    return list(connection.execute(select(*columns).select_from(joined).where(*conditions).order_by(_f.id)))


def findings(
    connection: Connection, stream_ids: Collection[int], rules: Collection[str] = (), closed_too: bool = False
) -> list[Record]:
    return _findings(connection, *_about(stream_ids, rules), *([] if closed_too else [_f.resolved_at.is_(None)]))


def findings_by_id(connection: Connection, finding_ids: Collection[int]) -> list[Record]:
    return _findings(connection, among(_f.id, finding_ids))


def count_closed(connection: Connection, stream_ids: Collection[int], rules: Collection[str] = ()) -> int:
    return connection.scalar(select(func.count(_f.resolved_at)).where(*_about(stream_ids, rules))) or 0


def finding_fields(row: Record) -> Fields:
    return {key: value for key, value in fields(row).items() if key != "stream_id"}
