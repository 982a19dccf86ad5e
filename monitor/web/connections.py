"""Runs uvicorn with a limit on open connections, and a deadline for each.

uvicorn's own limit only refuses requests, and its own timeout only starts after a first response. Neither stops
clients that connect and send nothing from taking the file descriptors that the daemon needs to read checkpoints.
"""

import asyncio
import resource
import socket
import ssl
import threading
from typing import cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 10.0
"""The time that a client has to send the head of its next request."""
REQUEST_SECONDS = 120.0
"""The time for one whole exchange, with a slow upload or download."""
_FEWEST_CONNECTIONS, _MOST_CONNECTIONS = 8, 512
_KERNEL_QUEUE = 1024


def connection_limit() -> int:
    """An eighth of the process's file descriptors."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(max(descriptors // 8, _FEWEST_CONNECTIONS), _MOST_CONNECTIONS)


class _Config(uvicorn.Config):
    tls: ssl.SSLContext | None = None


class _LimitedConnection(H11Protocol):
    """At the limit, a new connection replaces the one that has been idle longest, so a scrape always gets in."""

    _deadline: asyncio.TimerHandle
    _waiting_since: float
    _socket: asyncio.Transport
    """Under TLS, the transport below it."""
    _early_data: bytes | None = None
    """During a TLS handshake, what the client has sent right behind it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        others = cast(set[_LimitedConnection], self.connections)
        if len(others) >= connection_limit():
            min(others, key=lambda other: (other._is_busy(), other._waiting_since))._drop()
        super().connection_made(transport)
        self._socket = transport
        self._start_deadline()
        if tls := cast(_Config, self.config).tls:
            self._early_data = b""
            self._handshake = self.loop.create_task(self._start_tls(tls))

    async def _start_tls(self, tls: ssl.SSLContext) -> None:
        """uvicorn's own TLS shows us a connection only after its handshake, so a stalled one would not be counted."""
        try:
            secured = None
            if not self._socket.is_closing():
                secured = await self.loop.start_tls(self._socket, self, tls, server_side=True)
        except OSError:  # no TLS, a certificate that the client refuses, or dropped meanwhile
            secured = None
        if secured is None or self._socket.is_closing():
            self._deadline.cancel()
            self._drop()
            return
        super().connection_made(secured)
        early, self._early_data = self._early_data, None
        if early:
            self.data_received(early)

    def data_received(self, data: bytes) -> None:
        if self._early_data is None:
            super().data_received(data)
        else:
            self._early_data += data

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._start_deadline()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _start_deadline(self) -> None:
        self._waiting_since = self.loop.time()
        self._deadline = self.loop.call_later(IDLE_SECONDS, self._drop_if_late)

    def _drop_if_late(self) -> None:
        if self._is_busy() and self.loop.time() - self._waiting_since < REQUEST_SECONDS:
            self._deadline = self.loop.call_later(IDLE_SECONDS, self._drop_if_late)
        else:
            self._drop()

    def _is_busy(self) -> bool:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        return is_answering or self._socket.get_write_buffer_size() > 0

    def _drop(self) -> None:
        self.connections.discard(self)
        self._socket.abort()


class _StoppableServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopping: threading.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_KERNEL_QUEUE)  # connections that wait there cost us no descriptor

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stopping.is_set()


def serve(app: ASGIApp, listener: socket.socket, stopping: threading.Event, tls: ssl.SSLContext | None = None) -> None:
    """Answer requests on `listener` until `stopping` is set."""
    config = _Config(
        app,
        http=_LimitedConnection,
        loop="asyncio",
        ws="none",
        lifespan="off",
        backlog=1,  # asyncio accepts this many at once, before the limit is checked
        log_config=None,
        log_level="error",  # a client's malformed request is not our event
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    config.tls = tls
    _StoppableServer(config, stopping).run([listener])
