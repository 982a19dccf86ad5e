"""Column types and helpers that all tables share."""

import json
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    Dialect,
    ForeignKey,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
)

_LAST_SECOND = 253402214400  # a file's time can be anything; a datetime ends with the year 9999


class Moment(TypeDecorator[float]):
    """Unix time in Python, a UTC timestamp in SQL."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: Dialect) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(min(max(value, 0), _LAST_SECOND), UTC)

    def process_result_value(self, value: Any, dialect: Dialect) -> float | None:
        return None if value is None else float(value.replace(tzinfo=value.tzinfo or UTC).timestamp())


class EnumText(TypeDecorator[StrEnum]):
    """An enum's member in Python, its value as text in SQL."""

    impl = Text
    cache_ok = True

    def __init__(self, members: type[StrEnum]) -> None:
        super().__init__()
        self.members = members

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else str(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> StrEnum | None:
        return None if value is None else self.members(value)


class Names(TypeDecorator[tuple[str, ...]]):
    """A tuple of names in Python, a JSON array as text in SQL, so that LIKE works on it in both databases."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: tuple[str, ...] | None, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value, ensure_ascii=False)

    def process_result_value(self, value: Any, dialect: Dialect) -> tuple[str, ...] | None:
        return None if value is None else tuple(json.loads(value))


# SQLite numbers rows by itself only where the type is spelt INTEGER; that is 64 bits wide there.
Id = BigInteger().with_variant(Integer, "sqlite")
metadata = MetaData()


def required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def refers(name: str, table: str, nullable: bool = False, **options: Any) -> Column[Any]:
    return Column(name, Id, ForeignKey(f"{table}.id"), nullable=nullable, **options)
