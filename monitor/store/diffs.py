"""Diffs and their per-tensor rows, inserted from columns. Names, shapes and dtypes are stored once and referred to."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain

import msgspec
import numpy as np
from sqlalchemy import Connection, Table, select
from xxhash import xxh3_64_intdigest

from monitor.diff.table import STATISTICS, DiffTable, Form
from monitor.diff.tensor import Array
from monitor.store.database import Database
from monitor.store.schema import diff, stream, tensor, tensor_diff
from monitor.util.text import printable

_INSERT = diff.insert()
_ROWS_AT_ONCE = 10_000
"""Turned into Python objects, and sent to the database."""
_SQLITE_ROWS_AT_ONCE = 100
"""In one statement. Longer ones take more time to compile than they save."""
_PRUNED_ROWS, _PRUNED_DIFFS = 50_000, 1_000
"""In one transaction, which holds up recording on SQLite."""


def insert(
    connection: Connection, *, stream_id: int, old_id: int | None, new_id: int, created_at: float, table: DiffTable
) -> int:
    """Store a diff with a row for each tensor, and return its id."""
    links = {"stream_id": stream_id, "old_id": old_id, "new_id": new_id, "created_at": created_at, "pruned": False}
    values = links | asdict(table.summary) | asdict(table.overall)
    key = connection.execute(_INSERT, values).inserted_primary_key
    assert key is not None
    diff_id: int = key[0]
    tensor_ids = _tensor_ids(connection, table)
    codes = {"diff_id": np.full(len(table), diff_id), "tensor_id": tensor_ids, "kind": table.kind, "role": table.role}
    for rows in _in_parts(np.argsort(tensor_ids)):  # the order of the primary key
        columns = {name: column[rows].tolist() for name, column in codes.items()}
        columns |= {name: table.optional(name, rows) for name in STATISTICS if name in tensor_diff.c}
        _insert_columns(connection, tensor_diff, columns)
    return diff_id


def delete(connection: Connection, checkpoint_id: int) -> None:
    if diff_id := connection.scalar(select(diff.c.id).where(diff.c.new_id == checkpoint_id)):
        connection.execute(tensor_diff.delete().where(tensor_diff.c.diff_id == diff_id))
        connection.execute(diff.delete().where(diff.c.id == diff_id))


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
            connection.execute(tensor_diff.delete().where(tensor_diff.c.diff_id.in_(ids)))
            connection.execute(diff.update().where(diff.c.id.in_(ids)).values(pruned=True))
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
    """The id for each of these digests, or -1."""
    order = np.argsort(digests)
    query, wanted = f"SELECT digest, id FROM {tensor.name} WHERE digest", digests[order].tolist()
    if connection.dialect.name == "sqlite":
        found = connection.exec_driver_sql(f"{query} IN ({', '.join('?' * len(wanted))})", tuple(wanted))
    else:
        found = connection.exec_driver_sql(f"{query} = ANY(%s::bigint[])", (_array_literal(wanted),))
    known, known_ids = np.fromiter(chain.from_iterable(found.all()), np.int64).reshape(-1, 2).T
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
    shared = {name: column[0] for name, column in columns.items() if column.count(column[0]) == len(column) > 1}
    varying = [name for name in columns if name not in shared]
    head = f"INSERT INTO {table.name} ({', '.join([*shared, *varying])}) SELECT {'?, ' * len(shared)}*"
    values = tuple(chain.from_iterable(zip(*(columns[name] for name in varying), strict=True)))
    step, row = _SQLITE_ROWS_AT_ONCE * len(varying), f"({', '.join('?' * len(varying))})"
    parameters = [(*shared.values(), *values[start : start + step]) for start in range(0, len(values), step)]
    for alike in filter(None, (parameters[:-1], parameters[-1:])):  # the last statement may have fewer rows
        rows = ", ".join([row] * ((len(alike[0]) - len(shared)) // len(varying)))
        # Without WHERE, SQLite would take ON for the start of a join's condition.
        connection.exec_driver_sql(f"{head} FROM (VALUES {rows}) WHERE true {on_conflict}", alike)


def _array_literal(values: Sequence[object]) -> str:
    """A Postgres array. For numbers, nulls and text without control characters, that is JSON between braces."""
    return f"{{{msgspec.json.encode(values)[1:-1].decode()}}}"
