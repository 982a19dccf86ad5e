"""The commands of the service and its upkeep: `run`, `serve`, `forget` and `backup`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli import options
from monitor.cli.output import progress_bar, say
from monitor.errors import UserError
from monitor.util.process import exit_past_hung_threads, loading_libraries
from monitor.util.round_marks import user_name
from monitor.util.text import counted, size_text, some_of


def run(
    # Not Path: the parser would stat each, and a mount that hangs would stop the start.
    paths: Annotated[
        list[str] | None,
        typer.Argument(help="Folders to watch: paths or bucket URLs.", show_default=False),
    ] = None,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to serve the pages and /metrics. [default: 127.0.0.1:9753]"),
    ] = None,
    site: Annotated[str | None, typer.Option(help="This daemon's name. [default: the host's name]")] = None,
    threshold: Annotated[
        float | None, typer.Option(help="An element has changed when it moved by more than this. [default: 1e-06]")
    ] = None,
    backfill: Annotated[
        str | None, typer.Option(metavar="all|latest|none", help="What to take of the checkpoints already there.")
    ] = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    log_format: Annotated[str | None, typer.Option(metavar="text|json", help="How events are logged.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Take in what is there, then exit.")] = False,
) -> None:
    """Watch folders and record every checkpoint.

    It runs until SIGTERM or Ctrl-C. Folders named here are watched in place of the configuration's. --once exits with 0
    also when it recorded bad files, leaves out files that are still open for writing, and waits up to 2 minutes for the
    receivers of notifications.

    The log has one line for each event, on standard error. The names of errors end in _failed, and the others are
    about:

    \b
    the daemon   started, stopped, waiting, resumed, part_stopped,
                 part_resumed, library_message
    folders      watching, folder_unreadable, folder_renamed, folder_moved,
                 stream_renamed, format_not_read
    checkpoints  recorded, finding, still_being_written, optimizer_unread,
                 and skipped at the level debug
    snapshots    snapshot_lost, snapshot_incomplete, snapshots_evicted,
                 no_reflinks
    the history  pruned, history_rewound, summaries_only, full_history
    uploads      upload_failed, upload_resumed, upload_notice
    """
    with loading_libraries():
        from monitor.config.loading import load
        from monitor.daemon import app as daemon
        from monitor.util import logs

    logs.open_standard_streams()
    flags = {
        "db": db,
        "state_dir": state_dir,
        "listen": listen,
        "site": site,
        "threshold": threshold,
        "backfill": backfill,
        "threads": threads,
        "scheduler": scheduler,
        "log_format": log_format,
    }
    settings = load(config, flags, paths or ())
    with progress_bar("Taking in checkpoints") as progress:
        daemon.run(settings, once, progress)
    exit_past_hung_threads()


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
    from monitor.daemon import server
    from monitor.util import logs
    from monitor.util.process import exit_past_hung_threads

    logs.open_standard_streams()
    flags = {"db": db, "state_dir": state_dir, "listen": listen, "log_format": log_format}
    settings = load(config, flags | {"tls_certificate": tls_certificate, "tls_key": tls_key})
    with options.migrated(settings) as database:
        server.serve(settings, database)
    exit_past_hung_threads()


def forget(
    stream: Annotated[str | None, typer.Argument(help=options.STREAM_HELP, show_default=False)] = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="The stream's site. Alone, all of that site.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Remove a stream, a federation or a site: its rows, findings and copies. Watched files stay.

    It lists what it would remove and asks first. The daemon may be running. Files that were recorded stay forgotten
    while they are unchanged, and a new save starts a new stream. A server keeps what it was sent until it is forgotten
    there too. Revoke a forgotten site's token, or the site sends its history again.
    """
    from monitor.config.loading import load
    from monitor.copies import store as copies
    from monitor.reports import lookup
    from monitor.store import actions, sites, upkeep

    if not (site if stream is None else stream.strip()):
        raise UserError("name a stream or a federation, or give --site.")
    with options.opened(config, db, state_dir) as database:
        with database.reading() as connection:
            is_unheard = not stream and any(row.name == site for row in sites.all_sites(connection))
            rows = lookup.streams_at(connection, None if is_unheard else site)
        if stream:
            subject = lookup.find_one(rows, stream)
            name, rows = subject.name, list(subject.streams)
        else:
            name, rows = f"the site {site}", [row for row in rows if row.site == site]
        saves = sum(row.tallies.get("ok", 0) for row in rows)
        what = f"{name} ({counted(len(rows), 'stream')}, {counted(saves, 'checkpoint')})"
        if not yes:
            _ask(f"This removes {what}, with all findings and copies: {some_of([row.name for row in rows], 10)}.")
        stream_ids = [row.id for row in rows]
        upkeep.thin_out(database, stream_ids)
        with database.writing() as connection:
            tokens = upkeep.remove_streams(connection, stream_ids)
            if site and not stream:
                sites.forget(connection, site)
            at = site or rows[0].site
            actions.record(
                connection, actions.Action.FORGOTTEN, time.time(), by=user_name(), site=at, stream=stream and name
            )
    copies.remove(load(config, {"db": db, "state_dir": state_dir}).state_dir, tokens)
    say(f"Forgot {what}.")


def _ask(consequence: str) -> None:
    say(consequence)
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
        raise UserError("nothing was removed; answer y, or give --yes.")


def backup(
    file: Annotated[
        Path, typer.Argument(help="The file to write. Only an earlier backup is replaced.", readable=False)
    ],
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Copy a SQLite history and the state that it needs into one file, while the daemon runs.

    It also works while a server runs, and before an upgrade. --db can read the file. It holds the names of the site and
    the folders too, which a daemon without a state.json takes over, but no copies of checkpoints.
    """
    from monitor.config.loading import load
    from monitor.store import address
    from monitor.store.upkeep import write_backup

    settings = load(config, {"db": db, "state_dir": state_dir})
    url = address.parse(settings.database_text)
    if url.drivername != "sqlite":
        raise UserError(
            f"{address.shown(url)}: this is Postgres; back it up with pg_dump, and keep state.json beside it."
        )
    write_backup(Path(str(url.database)), settings.state_dir / "state.json", file)
    say(f"Wrote {file} ({size_text(file.stat().st_size)}). To restore it, make it history.db in an empty state folder.")
