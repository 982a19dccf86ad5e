"""One look at a bucket: within it, each prefix is listed once and each object keeps one version."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class View:
    by_listing: bool = False
    """Learn of an object from its folder's listing. That is cheaper where many of the folder's objects are wanted."""
    listings: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    """Both by URL."""


_current: ContextVar[View | None] = ContextVar("view", default=None)


def current_view() -> View:
    """Outside `one_look`, a view that nothing else shares."""
    return _current.get() or View()


@contextmanager
def one_look(by_listing: bool = False) -> Iterator[None]:
    """Remember what buckets answer in this thread. An inner look is part of the outer one. Local files ignore it."""
    token = _current.set(_current.get() or View(by_listing))
    try:
        yield
    finally:
        _current.reset(token)
