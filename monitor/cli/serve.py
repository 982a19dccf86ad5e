"""`ckptmon serve`."""

import signal
from typing import Annotated

import typer

from monitor.cli import options, reporting


def serve(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to serve. [default: 127.0.0.1:9753]")
    ] = None,
    log_format: Annotated[str | None, typer.Option(metavar="text|json", help="How events are logged.")] = None,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Serve the pages and the API over a database, and watch nothing."""
    from monitor.config.loading import load
    from monitor.store import address
    from monitor.util import logs
    from monitor.web.server import Server

    settings = load(config, {"db": db, "state_dir": state_dir, "listen": listen, "log_format": log_format})
    logs.configure(
        settings.log_level, settings.log_format == "json", address.secrets(address.parse(settings.database_text))
    )
    with reporting.migrated(settings) as database:
        server = Server(settings, database, site=None, monitor=None)
        # While uvicorn runs it handles these signals itself, and when it has shut down it raises them again.
        for ending in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ending, lambda *_: server.stop())
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        logs.event("started", database=address.shown(database.url), listen=server.address, pages=server.url)
        server.run()
    logs.event("stopped")
