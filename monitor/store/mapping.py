"""Reading and writing a table's rows as dataclasses, so that mypy checks what is stored."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sqlalchemy import Connection, Executable, Select, Table, select

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Row = TypeVar("_Row", bound="DataclassInstance")


class RowMapping(Generic[_Row]):
    """Pairs each field of a dataclass with the column of its name, or with the one that `stored_as` names."""

    def __init__(self, table: Table, row_type: type[_Row], stored_as: Mapping[str, str] | None = None) -> None:
        self._make: Callable[..., _Row] = row_type
        self._columns = {field.name: (stored_as or {}).get(field.name, field.name) for field in fields(row_type)}
        self._insert = table.insert()
        self.select: Select[*tuple[Any, ...]] = select(*(table.c[name] for name in self._columns.values()))

    def all(self, connection: Connection, query: Executable, values: Mapping[str, object] | None = None) -> list[_Row]:
        """Run a query that was built on `select`."""
        return [self._make(*row) for row in connection.execute(query, values)]

    def first(
        self, connection: Connection, query: Executable, values: Mapping[str, object] | None = None
    ) -> _Row | None:
        row = connection.execute(query, values).first()
        return None if row is None else self._make(*row)

    def values(self, row: _Row) -> dict[str, object]:
        """The row by column, without `id`, which the database gives."""
        return {column: getattr(row, name) for name, column in self._columns.items() if name != "id"}

    def insert(self, connection: Connection, row: _Row) -> int:
        """Insert the row and return its id. RETURNING is not spelt out, because SQLite has it only from 3.35."""
        key = connection.execute(self._insert, self.values(row)).inserted_primary_key
        assert key is not None
        return int(key[0])
