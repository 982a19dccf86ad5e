"""Postgres connections with deadlines, which also work through PgBouncer in transaction mode."""

import time
from collections.abc import Generator
from typing import Any, TypeVar

import psycopg
from sqlalchemy import URL, Connection, Engine, create_engine, event, text

_Result = TypeVar("_Result")
_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 60_000, "keepalives_idle": 30, "client_encoding": "utf8"}
_GRACE_SECONDS = 5
"""How much longer we wait than the server does, so that its own, more exact error comes first."""
_SETUP_SECONDS = 10
_IDLE_SECONDS = 300
"""A daemon that is paused inside a transaction holds its locks no longer than this."""
# For one transaction only: PgBouncer refuses startup options, and hands a session's settings to other clients.
_SET_DEADLINES = text(
    "SELECT set_config('statement_timeout', :statement, true), set_config('lock_timeout', :lock, true),"
    " set_config('idle_in_transaction_session_timeout', :idle, true)"
)


class _DeadlineConnection(psycopg.Connection[Any]):
    """Gives up on a server that is frozen, which neither cancels a statement nor drops the TCP connection."""

    answer_seconds: float = _SETUP_SECONDS

    def wait(self, gen: Generator[Any, Any, _Result], *args: Any, **options: Any) -> _Result:
        return super().wait(self._with_deadline(gen), *args, **options)

    def _with_deadline(self, steps: Generator[Any, Any, _Result]) -> Generator[Any, Any, _Result]:
        """psycopg resumes this whenever the socket is ready, and ten times a second while it is not."""
        deadline = time.monotonic() + self.answer_seconds
        try:
            wanted = next(steps)
            while True:
                wanted = steps.send((yield wanted))
                if time.monotonic() > deadline:
                    self.close()
                    raise psycopg.OperationalError(f"no answer in {self.answer_seconds:g} s")
        except StopIteration as end:
            result: _Result = end.value
            return result


def new_engine(url: URL) -> Engine:
    options = {key: value for key, value in _DEFAULTS.items() if key not in url.query}
    # No prepared statements: behind PgBouncer the next transaction may run on another server connection.
    engine = create_engine(
        url, connect_args=options | {"prepare_threshold": None}, hide_parameters=True, max_overflow=-1
    )
    event.listen(engine, "do_connect", lambda _dialect, _record, args, kw: _DeadlineConnection.connect(*args, **kw))
    return engine


def set_deadlines(connection: Connection, statement_seconds: float, lock_seconds: float) -> None:
    """Begins a transaction in which each statement, and each wait for a lock, is limited."""
    driver = connection.connection.driver_connection
    assert isinstance(driver, _DeadlineConnection)
    limits = {"statement": statement_seconds, "lock": lock_seconds, "idle": max(statement_seconds, _IDLE_SECONDS)}
    driver.answer_seconds = min(statement_seconds + _GRACE_SECONDS, _SETUP_SECONDS)
    connection.execute(_SET_DEADLINES, {name: f"{max(1, round(1000 * seconds))}" for name, seconds in limits.items()})
    driver.answer_seconds = statement_seconds + _GRACE_SECONDS
