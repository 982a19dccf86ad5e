"""Stream rows, what is kept beside each for its next save, and the changes that users have declared in it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from sqlalchemy import Connection, bindparam, func, select

from monitor.evidence import OptimizerReport, SaveFacts
from monitor.store.rows import DeclarationRow, RowMapping, StreamRow
from monitor.store.schema import checkpoint, declaration, finding, folder, stream
from monitor.store.upsert import upsert

ROWS = RowMapping(stream, StreamRow, {"alias_rank": "standing"})
DECLARATIONS = RowMapping(declaration, DeclarationRow)

# Statements that every checkpoint needs are built once; building one costs more than running it.
_s = stream.c
_NAMED = ROWS.select.where(_s.site == bindparam("site"), _s.name == bindparam("name"))
_NAMED_LOCKED = _NAMED.with_for_update(key_share=True)
_BY_ID = ROWS.select.where(_s.id == bindparam("id"))
_LOCKED = _BY_ID.with_for_update(key_share=True)
_UPDATE = stream.update().where(_s.id == bindparam("stream"))
_ADVANCE = _UPDATE.values(memory_before=_s.memory)
_RULE_STATE = select(_s.memory).where(_s.id == bindparam("id"))
_FOR_READER = select(_s.facts, _s.optimizer, _s.last_update).where(_s.id == bindparam("id"))
_DECLARED = DECLARATIONS.select.where(declaration.c.stream_id == bindparam("id")).order_by(declaration.c.id)
_PENDING = _DECLARED.where(declaration.c.is_pending)
_NEVER_CHANGE = ("site", "name", "folder", "home", "standing", "federation_id", "client")


def named(connection: Connection, site: str, name: str, lock: bool = False) -> StreamRow | None:
    return ROWS.first(connection, _NAMED_LOCKED if lock else _NAMED, {"site": site, "name": name})


def by_id(connection: Connection, stream_id: int) -> StreamRow:
    return ROWS.all(connection, _BY_ID, {"id": stream_id})[0]


def find(connection: Connection, stream_id: int) -> StreamRow | None:
    return ROWS.first(connection, _BY_ID, {"id": stream_id})


def count_at(connection: Connection, site: str) -> int:
    return connection.scalar(select(func.count()).where(_s.site == site)) or 0


def locked(connection: Connection, stream_id: int) -> StreamRow:
    """The stream, locked until the transaction ends. Its checkpoints and findings are changed only under this lock."""
    return ROWS.all(connection, _LOCKED, {"id": stream_id})[0]


def create(connection: Connection, row: StreamRow) -> StreamRow:
    """Insert the stream unless its site has one of that name, and return the stored one, locked."""
    connection.execute(upsert(connection, stream).on_conflict_do_nothing(), ROWS.values(row))
    return ROWS.all(connection, _NAMED_LOCKED, {"site": row.site, "name": row.name})[0]


def save(connection: Connection, row: StreamRow) -> None:
    """Write back a row that was read with a lock."""
    connection.execute(_UPDATE, _changes(row))


def advance(
    connection: Connection, row: StreamRow, rule_state: bytes | None, last_update: bytes | None, facts: SaveFacts | None
) -> None:
    """The same for a stream that has a new current checkpoint. The rules' state from before that is kept too."""
    kept = {"memory": rule_state, "last_update": last_update} | ({"facts": _stored(facts)} if facts else {})
    connection.execute(_ADVANCE, _changes(row) | kept)


def _changes(row: StreamRow) -> dict[str, object]:
    return {"stream": row.id, **{name: value for name, value in ROWS.values(row).items() if name not in _NEVER_CHANGE}}


def delete_if_empty(connection: Connection, stream_id: int) -> bool:
    tables = (checkpoint, finding, declaration)
    in_use = (select(table.c.id).where(table.c.stream_id == stream_id).exists() for table in tables)
    return bool(connection.execute(stream.delete().where(_s.id == stream_id, *(~each for each in in_use))).rowcount)


def rule_state(connection: Connection, stream_id: int) -> bytes | None:
    state: bytes | None = connection.scalar(_RULE_STATE, {"id": stream_id})
    return state


def rule_state_before(connection: Connection, stream_id: int) -> bytes | None:
    """What the stream's current checkpoint was judged from."""
    state: bytes | None = connection.scalar(select(_s.memory_before).where(_s.id == stream_id))
    return state


def save_rule_states(connection: Connection, stream_id: int, state: bytes | None, before: bytes | None) -> None:
    connection.execute(_UPDATE, {"stream": stream_id, "memory": state, "memory_before": before})


@dataclass(frozen=True, slots=True)
class LastSave:
    """What the next save is read and judged against."""

    facts: SaveFacts | None = None
    update_sketches: bytes | None = None
    is_from_release: bool = False
    """Release 0.2 kept only its last check of the optimizer, and not with the rules' state."""


def last_save(connection: Connection, stream_id: int) -> LastSave:
    facts, check, sketches = connection.execute(_FOR_READER, {"id": stream_id}).one()
    if facts is None and check:
        stored = json.loads(check)
        return LastSave(SaveFacts(OptimizerReport.from_json(stored["report"]), stored["step"]), sketches, True)
    return LastSave(facts and SaveFacts.from_json(facts), sketches)


def save_facts(connection: Connection, stream_id: int, facts: SaveFacts) -> None:
    connection.execute(_UPDATE, {"stream": stream_id, "facts": _stored(facts)})


def _stored(facts: SaveFacts) -> str:
    return replace(facts, log=()).to_json()


def declarations(connection: Connection, stream_id: int, only_pending: bool = False) -> list[DeclarationRow]:
    return DECLARATIONS.all(connection, _PENDING if only_pending else _DECLARED, {"id": stream_id})


def end_declaration(connection: Connection, row: DeclarationRow) -> None:
    connection.execute(declaration.update().where(declaration.c.id == row.id).values(is_pending=False))


def overdue(connection: Connection, site: str, now: float) -> list[StreamRow]:
    return ROWS.all(connection, ROWS.select.where(_s.site == site, _s.due_at < now, _s.quiet_at > now))


def has_later_attempt(connection: Connection, row: StreamRow) -> bool:
    """Whether a federation has started again, in a folder `attempt-N` of its first one."""
    attempts = _s.home.startswith(re.sub(r"/attempt-\d+$", "", row.home) + "/attempt-", autoescape=True)
    query = select(_s.id).where(_s.site == row.site, attempts, _s.home != row.home, _s.active_at >= row.active_at)
    return connection.scalar(query.limit(1)) is not None


def originals_beside(
    connection: Connection, site: str, homes: Collection[str], alias_rank: int, most: int
) -> list[StreamRow]:
    """The streams in these folders that a stream of this rank may hold copies of, the newest first."""
    query = ROWS.select.where(_s.site == site, _s.home.in_(homes), _s.standing < alias_rank)
    return ROWS.all(connection, query.order_by(_s.id.desc()).limit(most))


# Which path each name of a watched folder stands for, at a site. A stream's name begins with it.


def claim_folder(connection: Connection, site: str, name: str, path: str) -> str:
    """Give the name to this path if it is free. Returns the path that has it."""
    connection.execute(upsert(connection, folder).on_conflict_do_nothing(), {"site": site, "name": name, "path": path})
    return str(connection.scalar(select(folder.c.path).where(folder.c.site == site, folder.c.name == name)))


def reassign_folder(connection: Connection, site: str, name: str, path: str) -> None:
    connection.execute(folder.update().where(folder.c.site == site, folder.c.name == name).values(path=path))


def claimed_folders(connection: Connection, site: str) -> dict[str, str]:
    """Each name's path."""
    rows = connection.execute(select(folder.c.name, folder.c.path).where(folder.c.site == site))
    return dict(rows.all())


def is_folder_claimed(connection: Connection, site: str, name: str) -> bool:
    return connection.scalar(select(folder.c.path).where(folder.c.site == site, folder.c.name == name)) is not None


def recorded_path(connection: Connection, site: str, name: str) -> str | None:
    """The path of a checkpoint that was recorded under this name. Histories from before claims have only that."""
    query = select(checkpoint.c.path).join_from(stream, checkpoint, checkpoint.c.id == stream.c.head_id)
    query = query.where(stream.c.site == site, stream.c.folder == name)
    path: str | None = connection.scalar(query.order_by(checkpoint.c.id.desc()).limit(1))
    return path
