"""What `run` and `serve` both set up for their process: signals and the log."""

import signal
import threading

from monitor.config.settings import Settings
from monitor.store import address
from monitor.util import logs


def handle_signals() -> threading.Event:
    """Returns the event that SIGTERM and SIGINT set."""
    stop_asked = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # In a thread of its own: the handler may interrupt the main thread while that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop_asked.set).start())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a terminal that closes is no reason to stop
    return stop_asked


def configure_logs(settings: Settings) -> None:
    secrets = [*address.secrets(address.parse(settings.database_text)), *settings.notify]
    secrets += filter(None, [settings.webhook, settings.upstream_token])
    logs.configure(settings.log_level, settings.log_format == "json", secrets)
