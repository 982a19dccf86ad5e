"""Checkpoint rows, and finding a checkpoint's relatives among them."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, bindparam, func, select, tuple_

from monitor.store.database import Record
from monitor.store.schema import checkpoint, stream

OK, DUPLICATE, MISSED, SUPERSEDED = "ok", "duplicate", "missed", "superseded"
SOUND = (OK, DUPLICATE)
SET_ASIDE = "set aside"
"""How the reason starts for a file that kills or hangs its reader."""

_c = checkpoint.c
_WITH_STREAM = select(checkpoint, stream.c.home, stream.c.standing).join(stream, stream.c.id == _c.stream_id)
_AT_SITE = _WITH_STREAM.where(stream.c.site == bindparam("site")).order_by(_c.id.desc())
_AT_PATH = _AT_SITE.where(_c.path == bindparam("path"), _c.signature.is_not(None)).limit(1)
_ALIKE = _AT_SITE.where(_c.fingerprint == bindparam("fingerprint"), _c.status == OK).limit(200)
_IN_STREAM = select(checkpoint).where(_c.stream_id == bindparam("stream"), _c.status == OK)
_NEWEST_FIRST = _IN_STREAM.order_by(_c.epoch.desc(), _c.step.desc(), _c.id.desc())
_BEFORE = _NEWEST_FIRST.where(tuple_(_c.epoch, _c.step) < tuple_(bindparam("epoch"), bindparam("step")))
_PREDECESSORS, _LAST_GOOD = _BEFORE.limit(3), _BEFORE.where(_c.good).limit(1)
_NEWEST = _NEWEST_FIRST.limit(bindparam("most"))
_AT_STEP = _NEWEST_FIRST.where(_c.epoch == bindparam("epoch"), _c.step == bindparam("step"))
_BY_ID = select(checkpoint).where(_c.id == bindparam("id"))
_INSERT = checkpoint.insert().returning(_c.id)
_CHANGE = checkpoint.update().where(_c.id == bindparam("row"))

Position = tuple[int, int]
END: Position = (1 << 62, 0)


def position(row: Record) -> Position:
    return row.epoch, row.step


def by_id(connection: Connection, row_id: int | None) -> Record | None:
    return None if row_id is None else connection.execute(_BY_ID, {"id": row_id}).first()


def last_at_path(connection: Connection, site: str, path: str) -> Record | None:
    return connection.execute(_AT_PATH, {"site": site, "path": path}).first()


def with_weights(connection: Connection, site: str, fingerprint: str) -> list[Record]:
    return list(connection.execute(_ALIKE, {"site": site, "fingerprint": fingerprint}))


def _near(stream_id: int, at: Position) -> dict[str, int]:
    return {"stream": stream_id, "epoch": at[0], "step": at[1]}


def before(connection: Connection, stream_id: int, at: Position) -> list[Record]:
    """The few nearest earlier checkpoints, the nearest first. Of a step that was saved twice, the later save."""
    return list(connection.execute(_PREDECESSORS, _near(stream_id, at)))


def at_position(connection: Connection, stream_id: int, at: Position) -> list[Record]:
    return list(connection.execute(_AT_STEP, _near(stream_id, at)))


def last_good(connection: Connection, stream_id: int, at: Position = END) -> Record | None:
    return connection.execute(_LAST_GOOD, _near(stream_id, at)).first()


def newest(connection: Connection, stream_id: int, most: int) -> list[Record]:
    return list(connection.execute(_NEWEST, {"stream": stream_id, "most": most}))


def versions(connection: Connection, stream_id: int) -> int:
    return connection.scalar(select(func.max(_c.epoch)).where(_c.stream_id == stream_id)) or 0


def steps_taken(connection: Connection, stream_id: int, first: int, last: int) -> Collection[int]:
    return set(connection.scalars(select(_c.step).where(_c.stream_id == stream_id, _c.step.between(first, last))))


def signatures(connection: Connection, site: str) -> dict[str, str]:
    """What need not be read again. A file that we could not read gets another try, since we may have changed."""
    query = (
        select(_c.path, _c.signature)
        .join(stream, stream.c.id == _c.stream_id)
        .where(stream.c.site == site, _c.signature.is_not(None))
        .where(_c.status.in_((*SOUND, "corrupt")) | _c.reason.startswith(SET_ASIDE))
        .order_by(_c.id)
    )
    return {row.path: row.signature for row in connection.execute(query)}


def insert(connection: Connection, **columns: Any) -> int:
    return int(connection.execute(_INSERT, {"repeats": 0, "good": False, "hollow": False, **columns}).scalar_one())


def change(connection: Connection, row_id: int, **columns: Any) -> None:
    connection.execute(_CHANGE, {"row": row_id, **columns})
