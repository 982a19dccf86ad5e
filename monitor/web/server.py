"""The HTTP server of `ckptmon run` and `ckptmon serve`."""

import socket
import threading
from ipaddress import ip_address

from monitor.config.settings import Settings, host_and_port
from monitor.errors import UserError
from monitor.store.database import Database
from monitor.web.backend import Backend
from monitor.web.health import DaemonMonitor


class Server:
    """Listens from its construction on, and answers while `run` runs.

    `site` is the one whose streams /metrics exports; None means all. `monitor` is None where no daemon runs.
    """

    def __init__(self, settings: Settings, database: Database, site: str | None, monitor: DaemonMonitor | None) -> None:
        self._site, self._stopping = site, threading.Event()
        self._socket = _listen(*host_and_port(settings.listen))
        host, port = self._socket.getsockname()[:2]
        self._backend = Backend(settings, database, monitor, host)
        self.address = _joined(host, port)
        reachable = socket.gethostname() if ip_address(host).is_unspecified else host
        self.url = settings.public_url or f"http://{_joined(reachable, port)}/"
        """Where people open the pages."""

    def run(self) -> None:
        """Serve until `stop`. After an exception it can be called again."""
        # Imported here, so that the daemon's start does not wait for them.
        from monitor.web.app import create_app
        from monitor.web.connections import serve

        if not self._stopping.is_set():
            with self._socket.dup() as listener:  # uvicorn closes the socket that it is given
                serve(create_app(self._backend, self._site), listener, self._stopping)

    def stop(self) -> None:
        """Make `run` return soon, which frees the port. Safe from any thread, before `run`, and more than once."""
        self._stopping.set()
        self._socket.close()


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    is_ipv6 = ":" in host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_ipv6)
    except (OSError, ValueError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise UserError(f"cannot listen on {host}:{port} ({cause}); give another --listen.") from None
