"""Helpers that the reports' queries share."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import ColumnElement, Connection, FromClause, Select, bindparam, select

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

R = TypeVar("R")
Query = Select[*tuple[Any, ...]]
Rows = Generator[R, None, None]
"""Fetched as they are needed. Close them before their connection."""
_BATCH = 2000


def select_for(record: type["DataclassInstance"], *tables: FromClause, **named: ColumnElement[Any]) -> Query:
    """Select each field of `record`: the column given under its name, or else that of the first table that has one."""

    def column(name: str) -> ColumnElement[Any]:
        return named[name] if name in named else next(table.c[name] for table in tables if name in table.c)

    return select(*(column(field.name).label(field.name) for field in fields(record)))


def fetch(connection: Connection, record: Callable[..., R], query: Query) -> list[R]:
    return [record(*row) for row in connection.execute(query)]


def stream_rows(connection: Connection, record: Callable[..., R], query: Query) -> Rows[R]:
    with connection.execute(query.execution_options(yield_per=_BATCH)) as rows:
        for row in rows:
            yield record(*row)


def among(column: ColumnElement[int], numbers: Iterable[int]) -> ColumnElement[bool]:
    """`column IN numbers`, with the numbers written into the statement: both databases limit the parameters."""
    return column.in_(bindparam(None, sorted(numbers), column.type, expanding=True, literal_execute=True))


@dataclass(frozen=True, slots=True)
class Steps:
    """A range of steps or rounds, with both ends included. None leaves an end open."""

    first: int | None = None
    last: int | None = None
    attempt: int | None = None
    """None means every attempt."""

    def conditions(self, step: ColumnElement[Any]) -> list[ColumnElement[bool]]:
        after = [] if self.first is None else [step >= self.first]
        return after if self.last is None else [*after, step <= self.last]

    @property
    def from_start(self) -> bool:
        """Where not all steps fit, whether to keep the first ones rather than the last."""
        return self.first is not None and self.last is None


@dataclass(frozen=True, slots=True)
class Window:
    """One page of a list. A `limit` of None means all the rest."""

    offset: int = 0
    limit: int | None = None

    def of(self, query: Query) -> Query:
        return query.offset(self.offset or None).limit(self.limit)


ALL_STEPS, ALL_ROWS = Steps(), Window()
