"""`ckptmon serve`."""

from pathlib import Path
from typing import Annotated

import typer

from monitor.cli import options, reporting


def serve(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to serve. [default: 127.0.0.1:9753]")
    ] = None,
    tls_certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this certificate chain, in PEM.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's private key.")] = None,
    log_format: Annotated[str | None, typer.Option(metavar="text|json", help="How events are logged.")] = None,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Serve the pages and the API over a database, and take in the uploads of sites. It watches no folder."""
    from monitor.config.loading import load
    from monitor.daemon.central import app
    from monitor.daemon.supervisor import exit_past_hung_threads
    from monitor.util import logs

    logs.open_standard_streams()
    flags = {"db": db, "state_dir": state_dir, "listen": listen, "log_format": log_format}
    settings = load(config, flags | {"tls_certificate": tls_certificate, "tls_key": tls_key})
    with reporting.migrated(settings) as database:
        app.serve(settings, database)
    exit_past_hung_threads()
