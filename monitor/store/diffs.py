"""Diffs with their per-tensor rows, and the rest of each save's evidence. Nothing is stored twice.

Names, shapes and dtypes are stored once and referred to. So are the rows of tensors that stand still. What the SQL
views do not show is one compressed value for each save.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from sqlalchemy import Connection, Table, bindparam, select
from xxhash import xxh3_64, xxh3_64_intdigest

from monitor.diff.table import DiffTable, Form
from monitor.diff.tensor import Array
from monitor.evidence import Evidence
from monitor.store.database import Database, summaries_only
from monitor.store.rows import among
from monitor.store.schema import PACKED, diff, evidence, stream, tensor, tensor_diff, tensor_row
from monitor.util.text import printable

_COLUMNS = [column.name for column in tensor_row.c if column.name not in ("diff_id", "tensor_id", "packed")]
_INSERT, _INSERT_EVIDENCE = diff.insert(), evidence.insert()
_OF_CHECKPOINT = select(diff.c.id, diff.c.stream_id, diff.c.old_id).where(diff.c.new_id == bindparam("checkpoint"))
_IS_SHARED = select(diff.c.id).where(diff.c.still_id == bindparam("still")).limit(1)
_EVIDENCE = select(evidence).where(evidence.c.diff_id == bindparam("diff"))
_ROWS = (
    select(tensor.c.name, *(tensor_diff.c[name] for name in _COLUMNS))
    .join_from(tensor_diff, tensor, tensor.c.id == tensor_diff.c.tensor_id)
    .where(tensor_diff.c.diff_id == bindparam("diff"))
)
_FEWEST_SHARED = 4
_ROWS_AT_ONCE = 10_000
"""Turned into Python objects, and sent to the database."""
_SQLITE_ROWS_AT_ONCE = 100
"""In one statement. Longer ones take more time to compile than they save."""
_PRUNED_ROWS, _PRUNED_DIFFS = 50_000, 1_000
"""In one transaction, which holds up recording on SQLite."""


@dataclass(frozen=True, slots=True)
class Case:
    """A save's evidence, and how the save stood in its stream when it was judged."""

    evidence: Evidence
    occurred_at: float
    is_current: bool = True
    """It became its stream's newest save. One that did not is an older step that came late."""
    meant: bool = False
    mirrors: Sequence[int] | None = None
    """For `best`, and for a `last` beside a numbered run, the streams whose weights it copies from time to time."""
    stops_short: str | None = None
    """Why it is no whole save."""


_STANDING = [each.name for each in fields(Case) if each.name != "evidence"]


def insert(
    connection: Connection,
    *,
    stream_id: int,
    old_id: int | None,
    new_id: int,
    created_at: float,
    table: DiffTable,
    case: Case | None = None,
) -> int:
    """Store a diff with a row for each tensor, and return its id. `table` is that of the `case`, if there is one."""
    is_summary = summaries_only(connection) or connection.info.get("is_scratch")
    rows = None if is_summary else _TensorRows(connection, stream_id, table)
    values: dict[str, Any] = {"stream_id": stream_id, "old_id": old_id, "new_id": new_id, "created_at": created_at}
    values |= {each.name: getattr(part, each.name) for part in (table.summary, table.overall) for each in fields(part)}
    values |= {"pruned": rows is None, "still_id": rows and rows.share_still()}
    key = connection.execute(_INSERT, values).inserted_primary_key
    assert key is not None
    diff_id: int = key[0]
    if rows:
        rows.insert_moving(diff_id)
        _insert_case(connection, diff_id, case)
    return diff_id


def rewrite(connection: Connection, checkpoint_id: int, case: Case) -> None:
    """Replace a save's evidence, now that more of the save has been read."""
    diff_id, stream_id, _ = connection.execute(_OF_CHECKPOINT, {"checkpoint": checkpoint_id}).one()
    drop_rows(connection, [diff_id])
    if not summaries_only(connection):
        rows = _TensorRows(connection, stream_id, case.evidence.table)
        connection.execute(diff.update().where(diff.c.id == diff_id).values(pruned=False, still_id=rows.share_still()))
        rows.insert_moving(diff_id)
        _insert_case(connection, diff_id, case)


def delete(connection: Connection, checkpoint_id: int) -> None:
    if diff_id := connection.scalar(_OF_CHECKPOINT, {"checkpoint": checkpoint_id}):
        drop_rows(connection, [diff_id])
        connection.execute(diff.delete().where(diff.c.id == diff_id))


def base_of(connection: Connection, checkpoint_id: int) -> int | None:
    """The checkpoint that this one was compared with."""
    row = connection.execute(_OF_CHECKPOINT, {"checkpoint": checkpoint_id}).first()
    return row.old_id if row else None


def case_of(connection: Connection, checkpoint_id: int | None) -> Case | None:
    """None where it was pruned, or recorded by an earlier release or another site."""
    diff_id = connection.scalar(_OF_CHECKPOINT, {"checkpoint": checkpoint_id})
    return None if diff_id is None else load_case(connection, diff_id)


def load_case(connection: Connection, diff_id: int) -> Case | None:
    if (stored := connection.execute(_EVIDENCE, {"diff": diff_id}).first()) is None:
        return None
    rows = sorted(map(tuple, connection.execute(_ROWS, {"diff": diff_id})), key=lambda row: row[0])
    figures = np.array([row[1:] for row in rows], np.float64).reshape(len(rows), len(_COLUMNS))
    given = {"names": [row[0] for row in rows], **dict(zip(_COLUMNS, np.ascontiguousarray(figures.T), strict=True))}
    return Case(Evidence.from_bytes(stored.data, given), **{name: getattr(stored, name) for name in _STANDING})


def evidence_of_stream(connection: Connection, stream_id: int) -> Iterator[Evidence]:
    """In the order in which it was judged."""
    for diff_id in connection.scalars(select(diff.c.id).where(diff.c.stream_id == stream_id).order_by(diff.c.id)).all():
        if case := load_case(connection, diff_id):
            yield case.evidence


def _insert_case(connection: Connection, diff_id: int, case: Case | None) -> None:
    if case:
        names = case.evidence.table.names
        rows_tell = "".join(names).isprintable() and names == sorted(names)  # or else they cannot be paired again
        data = case.evidence.to_bytes(without=("names", *_COLUMNS) if rows_tell else ())
        standing = {name: getattr(case, name) for name in _STANDING}
        connection.execute(_INSERT_EVIDENCE, {"diff_id": diff_id, "data": data, **standing})


class _TensorRows:
    def __init__(self, connection: Connection, stream_id: int, table: DiffTable) -> None:
        self._connection, self._stream_id, self._table = connection, stream_id, table
        self._ids = _tensor_ids(connection, table)
        self._figures = np.array([getattr(table, name) for name in _COLUMNS], np.float64)
        order = np.argsort(self._ids)  # that of the primary key
        is_still = ((table.max_abs_diff == 0) & ~(table.second_moment_root > 0))[order]
        is_still &= np.count_nonzero(is_still) >= _FEWEST_SHARED
        self._still, self._moving = order[is_still], order[~is_still]

    def share_still(self) -> int | None:
        """Store the rows of the tensors that stood still, unless the stream has just these. Returns their key."""
        if not len(self._still):
            return None
        digest = xxh3_64(self._ids[self._still].tobytes(), self._stream_id)
        digest.update(self._figures[:, self._still].tobytes())
        still_id = -1 - (digest.intdigest() >> 1)
        if self._connection.scalar(_IS_SHARED, {"still": still_id}) is None:
            self._insert(still_id, self._still)
        return still_id

    def insert_moving(self, diff_id: int) -> None:
        self._insert(diff_id, self._moving)

    def _insert(self, diff_id: int, chosen: Array) -> None:
        for rows in _in_parts(chosen):
            columns: dict[str, Sequence[object]] = {
                "diff_id": [diff_id] * len(rows),
                "tensor_id": self._ids[rows].tolist(),
            }
            if self._connection.dialect.name == "sqlite":  # it takes NaN for null, and a whole number for an integer
                figures, is_packed = _packed(self._figures[:, rows])
                known = np.flatnonzero(~np.isnan(figures).all(axis=1)).tolist()
                columns |= {_COLUMNS[at]: figures[at].tolist() for at in known} | {"packed": is_packed.tolist()}
            else:
                columns |= {name: getattr(self._table, name)[rows].tolist() for name in ("kind", "role")}
                columns |= {name: self._table.optional(name, rows) for name in _COLUMNS if name not in columns}
            _insert_columns(self._connection, tensor_row, columns)


_PACKED_AT = [_COLUMNS.index(name) for name in PACKED]


def _packed(figures: Array) -> tuple[Array, Array]:
    """The figures with those rows packed that lose no digit by it, and which rows those are. See `schema.PACKED`."""
    plain = figures[_PACKED_AT]
    fraction, exponent = np.frexp(np.where(np.isfinite(plain), plain, 0))
    digits = np.ldexp(fraction, 53).astype(np.int64)
    _, last_digit = np.frexp((digits & -digits).astype(np.float64))
    shift = np.where(digits == 0, 0, np.clip(54 - last_digit - exponent, 0, 62))
    with np.errstate(over="ignore"):
        whole = np.ldexp(plain, shift)
    is_packed = (np.isnan(plain) | ((whole == np.rint(whole)) & (abs(whole) < 2.0**40))).all(axis=0)
    figures[_PACKED_AT] = np.where(is_packed, np.where(is_packed, whole, 0) * 64 + shift, plain)
    return figures, is_packed


def drop_rows(connection: Connection, diff_ids: Sequence[int]) -> None:
    """Leave only the summaries of these diffs."""
    chosen = among(diff.c.id, diff_ids)
    shared = set(connection.scalars(select(diff.c.still_id).where(chosen, diff.c.still_id.is_not(None))))
    connection.execute(diff.update().where(chosen).values(pruned=True, still_id=None))
    unused = [each for each in shared if connection.scalar(_IS_SHARED, {"still": each}) is None]
    connection.execute(tensor_row.delete().where(among(tensor_row.c.diff_id, [*diff_ids, *unused])))
    connection.execute(evidence.delete().where(among(evidence.c.diff_id, diff_ids)))


def prune(database: Database, site: str, before: float) -> int:
    """Drop the per-tensor rows of old diffs, in short transactions, and return the number of those diffs."""
    size = diff.c.added + diff.c.removed + diff.c.shape_changed + diff.c.value_changed + diff.c.unchanged
    old = (
        select(diff.c.id, size)
        .join_from(diff, stream)
        .where(stream.c.site == site, diff.c.created_at < before, ~diff.c.pruned)
        .order_by(diff.c.id)
        .limit(_PRUNED_DIFFS)
    )
    with database.reading() as connection:
        first = connection.scalar(old.limit(1))  # the search for it may be long, and takes no lock
    pruned = 0
    while first is not None:
        with database.writing() as connection:
            # Chosen in this transaction, since a restored database may give the same ids to other diffs.
            found = connection.execute(old.where(diff.c.id >= first)).all()
            fitting = np.count_nonzero(np.cumsum([rows for _, rows in found]) <= _PRUNED_ROWS)
            ids = [diff_id for diff_id, _ in found[: max(int(fitting), 1)]]
            # Under their streams' locks, so that no new diff begins to share the rows that are going.
            owners = stream.c.id.in_(select(diff.c.stream_id).where(among(diff.c.id, ids), diff.c.still_id < 0))
            connection.execute(select(stream.c.id).where(owners).order_by(stream.c.id).with_for_update(key_share=True))
            drop_rows(connection, ids)
        pruned += len(ids)
        first = ids[-1] + 1 if ids else None
    return pruned


def _tensor_ids(connection: Connection, table: DiffTable) -> Array:
    """Each row's id in the table of tensor descriptions, which gains those that it lacks.

    The ids are looked up for every diff, in its transaction. Cached ones would name other tensors after a restore or a
    failover of the database.
    """
    digests, ids = _digests(table), np.zeros(len(table), np.int64)
    # All daemons insert in the order of the names, or two could wait for each other.
    for rows in _in_parts(np.arange(len(table))):
        ids[rows] = _look_up(connection, digests[rows])
        if len(unknown := rows[ids[rows] < 0]):
            columns = {"digest": digests[unknown].tolist(), **_descriptions(table, unknown)}
            _insert_columns(connection, tensor, columns, "ON CONFLICT DO NOTHING")
            ids[unknown] = _look_up(connection, digests[unknown])
    return ids


def _digests(table: DiffTable) -> Array:
    """A hash of `ascii((name, *form))` for each row. Digests are stored, so that text cannot change."""
    endings = [ascii(tuple(form))[1:] for form in table.forms]
    texts = (f"({name!a}, {endings[form]}" for name, form in zip(table.names, table.form.tolist(), strict=True))
    hashes = np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(table))
    return (hashes ^ np.uint64(1 << 63)).view(np.int64)


def _descriptions(table: DiffTable, rows: Array) -> dict[str, Sequence[object]]:
    at, forms = rows.tolist(), table.form[rows].tolist()
    stored = {form: _stored_form(table.forms[form]) for form in set(forms)}
    names, layers = (list(map(column.__getitem__, at)) for column in (table.names, table.layers))
    if not "".join(names).isprintable():
        names, layers = list(map(printable, names)), list(map(printable, layers))
    return {
        "name": names,
        "layer": layers,
        **dict(zip(Form._fields, zip(*map(stored.__getitem__, forms), strict=True), strict=True)),
    }


def _stored_form(form: Form) -> tuple[str | None, ...]:
    shapes = (None if shape is None else json.dumps(shape) for shape in (form.old_shape, form.new_shape))
    return *shapes, *(text and printable(text) for text in (form.old_dtype, form.new_dtype, form.note))


def _in_parts(rows: Array) -> Iterator[Array]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


# What follows goes past SQLAlchemy's statement compiler, whose cost for each value would exceed the database's.


def _look_up(connection: Connection, digests: Array) -> Array:
    """The id for each of these digests, or -1. They come as one text, since fetching rows would take as long again."""
    order = np.argsort(digests)
    pairs, wanted = f"(digest || ',' || id, ',') FROM {tensor.name} WHERE digest", digests[order].tolist()
    if connection.dialect.name == "sqlite":
        query, values = f"SELECT group_concat{pairs} IN ({', '.join('?' * len(wanted))})", tuple(wanted)
    else:
        query, values = f"SELECT string_agg{pairs} = ANY(%s::bigint[])", (_array_literal(wanted),)
    found = connection.exec_driver_sql(query, values).scalar() or ""
    known, known_ids = np.array(msgspec.json.decode(f"[{found}]"), np.int64).reshape(-1, 2).T
    ids = np.full(len(digests), -1)
    ids[order[np.searchsorted(digests[order], known)]] = known_ids
    return ids


def _insert_columns(
    connection: Connection, table: Table, columns: Mapping[str, Sequence[object]], on_conflict: str = ""
) -> None:
    if connection.dialect.name == "sqlite":
        _insert_into_sqlite(connection, table, columns, on_conflict)
        return
    arrays = ", ".join(f"%s::{table.c[name].type.compile(connection.dialect)}[]" for name in columns)
    statement = f"INSERT INTO {table.name} ({', '.join(columns)}) SELECT * FROM unnest({arrays}) {on_conflict}"
    connection.exec_driver_sql(statement, tuple(map(_array_literal, columns.values())))


def _insert_into_sqlite(
    connection: Connection, table: Table, columns: Mapping[str, Sequence[object]], on_conflict: str
) -> None:
    """Binding values takes half the time, so one that all rows share is bound once for each statement."""
    alike = (name for name, column in columns.items() if column[0] == column[-1] and len(column) > 1)
    shared = {name: columns[name][0] for name in alike if columns[name].count(columns[name][0]) == len(columns[name])}
    varying = [name for name in columns if name not in shared]
    head = f"INSERT INTO {table.name} ({', '.join([*shared, *varying])}) SELECT {'?, ' * len(shared)}*"
    values = tuple(chain.from_iterable(zip(*(columns[name] for name in varying), strict=True)))
    step, row = _SQLITE_ROWS_AT_ONCE * len(varying), f"({', '.join('?' * len(varying))})"
    parameters = [(*shared.values(), *values[start : start + step]) for start in range(0, len(values), step)]
    for batch in filter(None, (parameters[:-1], parameters[-1:])):  # the last statement may have fewer rows
        rows = ", ".join([row] * ((len(batch[0]) - len(shared)) // len(varying)))
        # Without WHERE, SQLite would take ON for the start of a join's condition.
        connection.exec_driver_sql(f"{head} FROM (VALUES {rows}) WHERE true {on_conflict}", batch)


def _array_literal(values: Sequence[object]) -> str:
    """A Postgres array. For numbers, nulls and text without control characters, that is JSON between braces."""
    return f"{{{msgspec.json.encode(values)[1:-1].decode()}}}"
