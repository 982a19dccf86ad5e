"""/metrics and /healthz. A source that fails or hangs costs only its own series, which keep their last values."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

from anyio import CapacityLimiter, to_thread
from prometheus_client import ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from monitor.errors import UserError
from monitor.store.database import Database
from monitor.store.overview import Overview, overview
from monitor.util import logs
from monitor.util.text import printable
from monitor.web import metrics
from monitor.web.health import DaemonMonitor

SOURCE_SECONDS = 2.0
"""How long a scrape waits for a source."""
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

T = TypeVar("T")


class Source(Generic[T]):
    """A blocking read with a deadline. While one read is under way no other starts, so a hang holds one thread."""

    def __init__(self, name: str, read: Callable[[], T]) -> None:
        self._name, self._read = name, read
        self._thread = CapacityLimiter(1)
        self._reading: asyncio.Task[bool] | None = None
        self._failure_logged = False
        self.last: T | None = None

    async def refresh(self) -> bool:
        """Read into `last`, and say whether that succeeded in time."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_in_thread())
        reading = self._reading
        await asyncio.wait([reading], timeout=SOURCE_SECONDS)
        return reading.done() and reading.result()

    async def _read_in_thread(self) -> bool:
        try:
            self.last = await to_thread.run_sync(self._read, abandon_on_cancel=True, limiter=self._thread)
        except Exception as error:
            if not self._failure_logged:
                is_ours = not isinstance(error, UserError)
                logs.event("scrape_failed", logging.WARNING, traceback=is_ours, source=self._name, reason=error)
            self._failure_logged = True
            return False
        self._failure_logged = False
        return True


class Scraper(Collector):
    def __init__(self, database: Database, site: str | None, monitor: DaemonMonitor | None, max_clients: int) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._database, self._site, self._monitor, self._max_clients = database, site, monitor, max_clients
        self._history = Source("database", self._read_history)
        self._health = Source("daemon", monitor.health if monitor else lambda: None)
        self._process = ProcessCollector(registry=None)
        self._thread = CapacityLimiter(1)  # not the pages' threads, which may all be taken
        self._database_answers = self._daemon_answers = False

    async def metrics(self, request: Request) -> Response:
        self._database_answers, self._daemon_answers = await asyncio.gather(
            self._history.refresh(), self._health.refresh()
        )
        text = await to_thread.run_sync(partial(generate_latest, self), limiter=self._thread)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    async def healthz(self, request: Request) -> Response:
        if not await self._health.refresh():
            return PlainTextResponse("stuck\nhealth: the daemon does not report its state\n", 503)
        if stopped := self._health.last and self._health.last.stopped_parts:
            # A reason may hold a path, and this route needs no token. The log and the overview give the reasons.
            return PlainTextResponse("stuck\n" + "".join(f"{printable(name)}: stopped\n" for name in stopped), 503)
        return PlainTextResponse("ok\n")

    def collect(self) -> Iterator[Metric]:
        health, history = self._health.last, self._history.last
        is_up = self._database_answers and history is not None and (health is None or health.database_up)
        sources: dict[str, Callable[[], Iterator[Metric]]] = {
            "process": lambda: iter(self._process.collect()),
            "history": lambda: metrics.of_history(history or Overview(), self._max_clients),
        }
        if health:
            sources["daemon"] = lambda: metrics.of_daemon(health, self._daemon_answers)
        if self._monitor:
            yield from self._monitor.diff_duration.collect()
        yield metrics.of_database(is_up)
        for name, families in sources.items():
            try:
                yield from families()
            except Exception:
                logs.event("scrape_failed", logging.WARNING, traceback=True, source=name)

    def _read_history(self) -> Overview | None:
        if self._monitor and not self._monitor.is_ready():
            return None
        with self._database.reading() as connection:
            return overview(connection, self._site)
