"""What the routes of the pages and the API share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection

from monitor.config.settings import Settings
from monitor.errors import ServiceUnavailable
from monitor.store.database import Database
from monitor.web.health import DaemonMonitor


@dataclass(frozen=True, slots=True)
class Backend:
    settings: Settings
    database: Database
    monitor: DaemonMonitor | None
    """None where no daemon runs."""
    host: str
    """The IP address that the server is bound to."""
    parts: Callable[[], Mapping[str, str | None]] | None = None
    """Where no daemon runs, the server's own parts, as in `Health.parts`."""

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        if self.monitor and not self.monitor.is_ready():
            raise ServiceUnavailable("the daemon is waiting for its database; its log says why.")
        with self.database.reading() as connection:
            yield connection
