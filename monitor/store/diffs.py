"""Diffs and their per-tensor rows. Names, shapes and dtypes are stored once and referred to."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, Table, select
from xxhash import xxh3_64_intdigest

from monitor.diff.compare import Overall
from monitor.diff.names import layer_of
from monitor.diff.results import DiffKind, DiffSummary, TensorDiff, as_dict
from monitor.store.database import Database
from monitor.store.schema import diff, stream, tensor, tensor_diff
from monitor.util.text import printable

# As the view `tensor_history` decodes them.
_KINDS = {
    DiffKind.ADDED: 0,
    DiffKind.REMOVED: 1,
    DiffKind.SHAPE_CHANGED: 2,
    DiffKind.VALUE_CHANGED: 3,
    DiffKind.UNCHANGED: 4,
}
_DESCRIPTION = ("name", "old_shape", "new_shape", "old_dtype", "new_dtype", "note")
_TENSOR_COLUMNS = ("digest", "name", "layer", *_DESCRIPTION[1:])
_described = attrgetter(*_DESCRIPTION)
_statistics = attrgetter(*tensor_diff.columns.keys()[3:11])
_INSERT_DIFF = diff.insert().returning(diff.c.id)
_BATCH = 25_000  # SQLite takes 32,766 values in a statement
_MOST_CACHED = 200_000


def _digest(item: TensorDiff) -> int:
    return xxh3_64_intdigest(ascii(_described(item)).encode()) - (1 << 63)


@lru_cache(1024)
def _form(*described: Any) -> tuple[str | None, ...]:
    """Shapes, dtypes and note as they are stored. Most tensors share them with many others."""
    shapes = (None if shape is None else json.dumps(shape) for shape in described[:2])
    return *shapes, *(text and printable(text) for text in described[2:])


def _tensor_row(digest: int, item: TensorDiff) -> tuple[Any, ...]:
    return digest, printable(item.name), printable(layer_of(item.name)), *_form(*_described(item)[1:])


def _marks(connection: Connection, count: int) -> str:
    """For SQL that goes past the statement compiler, whose cost for each value would exceed the database's."""
    return ", ".join(["?" if connection.dialect.name == "sqlite" else "%s"] * count)


def _insert_many(
    connection: Connection, table: Table, columns: Sequence[str], rows: list[tuple[Any, ...]], clause: str = ""
) -> None:
    marks = _marks(connection, len(columns))
    connection.exec_driver_sql(f"INSERT INTO {table.name} ({', '.join(columns)}) VALUES ({marks}) {clause}", rows)


def _look_up(connection: Connection, digests: list[int]) -> dict[int, int]:
    query = f"SELECT digest, id FROM {tensor.name} WHERE digest IN ({_marks(connection, len(digests))})"
    return dict(connection.exec_driver_sql(query, tuple(digests)).tuples().all())


class TensorIds:
    """New descriptions are committed ahead of their diff, so that a rollback cannot leave stale ids here."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._ids: dict[int, int] = {}

    def of(self, diffs: Sequence[TensorDiff]) -> list[int]:
        if len(self._ids) > _MOST_CACHED:
            self._ids = {}
        ids, digests = self._ids, [_digest(item) for item in diffs]
        unknown = {digest: item for digest, item in zip(digests, diffs, strict=True) if digest not in ids}
        ordered = sorted(unknown)  # one order for all daemons, or two could wait for each other
        for start in range(0, len(ordered), _BATCH):
            batch = ordered[start : start + _BATCH]
            with self._database.writing() as connection:
                found = _look_up(connection, batch)
                if rows := [_tensor_row(digest, unknown[digest]) for digest in batch if digest not in found]:
                    _insert_many(connection, tensor, _TENSOR_COLUMNS, rows, "ON CONFLICT DO NOTHING")
                    found = _look_up(connection, batch)
            ids.update(found)
        return [ids[digest] for digest in digests]


def insert(
    connection: Connection,
    links: dict[str, Any],
    summary: DiffSummary,
    overall: Overall,
    diffs: Sequence[TensorDiff],
    tensor_ids: Sequence[int],
) -> None:
    """`links` are stream_id, old_id, new_id and created_at."""
    values = links | as_dict(summary) | asdict(overall) | {"pruned": False}
    values = {name: value for name, value in values.items() if name in diff.c}
    diff_id = connection.execute(_INSERT_DIFF, values).scalar_one()
    rows = sorted(
        (diff_id, tensor_id, _KINDS[item.kind], *_statistics(item))
        for tensor_id, item in zip(tensor_ids, diffs, strict=True)
    )
    if rows:
        _insert_many(connection, tensor_diff, tensor_diff.columns.keys()[:11], rows)


def delete(connection: Connection, checkpoint_id: int) -> None:
    if diff_id := connection.scalar(select(diff.c.id).where(diff.c.new_id == checkpoint_id)):
        connection.execute(tensor_diff.delete().where(tensor_diff.c.diff_id == diff_id))
        connection.execute(diff.delete().where(diff.c.id == diff_id))


def prune(database: Database, site: str, before: float) -> int:
    """Drop the per-tensor rows of old diffs, each in its own transaction so that recording goes on between."""
    old = (
        select(diff.c.id)
        .join_from(diff, stream)
        .where(stream.c.site == site, diff.c.created_at < before, ~diff.c.pruned)
    )
    with database.reading() as connection:
        diff_ids = list(connection.scalars(old))
    for diff_id in diff_ids:
        with database.writing() as connection:
            connection.execute(tensor_diff.delete().where(tensor_diff.c.diff_id == diff_id))
            connection.execute(diff.update().where(diff.c.id == diff_id).values(pruned=True))
    return len(diff_ids)
