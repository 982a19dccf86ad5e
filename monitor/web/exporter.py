"""/metrics and /healthz. A scrape is answered from the last good reading when the database does not answer."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import Metric

from monitor.errors import ServiceUnavailable, UserError
from monitor.store.overview import Overview
from monitor.util import logs
from monitor.web import metrics
from monitor.web.metrics import Health

_WAIT_FOR_DATABASE = 1.0
_DURATIONS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Exporter:
    def __init__(
        self, read: Callable[[], Overview], health: Callable[[], Health], healthy: Callable[[], bool], max_clients: int
    ) -> None:
        self._read, self._health, self.healthy, self._max_clients = read, health, healthy, max_clients
        self._overview = Overview()
        self._lock = threading.Lock()
        self._reader: threading.Thread | None = None
        self.registry = CollectorRegistry()
        self.diff_duration = Histogram(
            "ckptmon_diff_duration_seconds",
            "Time to read and compare a checkpoint.",
            registry=self.registry,
            buckets=_DURATIONS,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            if self._reader is None or not self._reader.is_alive():
                self._reader = threading.Thread(target=self.refresh, daemon=True)
                self._reader.start()
            reader = self._reader
        reader.join(_WAIT_FOR_DATABASE)
        health = self._health()
        yield metrics.of_database(health.database_up)
        yield from metrics.of_daemon(health)
        yield from metrics.of_history(self._overview, self._max_clients)

    def refresh(self) -> None:
        with suppress(ServiceUnavailable):
            self._overview = self._read()


class Server(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, exporter: Exporter) -> None:
        self.exporter = exporter
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UserError(f"cannot listen on {host}:{port} ({error.strerror}); give another --listen.") from None

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own would also ask DNS for our name

    def handle_error(self, request: Any, client_address: Any) -> None:
        logs.event("scrape_failed", logging.WARNING, traceback=True)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        route, exporter = urlsplit(self.path).path, self.server.exporter
        if route == "/metrics":
            status, body = 200, generate_latest(exporter.registry)
        elif route == "/healthz":
            status, body = (200, b"ok\n") if exporter.healthy() else (503, b"stuck\n")
        else:
            status, body = 404, b"ckptmon serves /metrics and /healthz\n"
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", _TEXT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not events."""
