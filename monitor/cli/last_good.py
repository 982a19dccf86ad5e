"""`ckptmon last-good`."""

from typing import Annotated

import typer

from monitor.cli import options, reporting
from monitor.cli.output import print_json


def last_good(
    stream: Annotated[str, typer.Argument(help=reporting.STREAM_HELP, show_default=False)],
    site: reporting.Site = None,
    as_json: Annotated[bool, typer.Option("--json", help="It always prints JSON.")] = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Print the checkpoint to resume from, as JSON. Exits with 1 if none is left."""
    from monitor.config.loading import load
    from monitor.daemon.snapshots.resume import last_good_point
    from monitor.reports.lookup import one_stream

    state_folder = load(config, {"state_dir": state_dir}).state_dir
    with reporting.opened(config, db, state_dir) as database, database.reading() as connection:
        found = one_stream(connection, stream, site)
        point = last_good_point(connection, found.id, state_folder)
    print_json(
        {
            "stream": found.name,
            "step": point.row.step if point else None,
            "path": point.row.path if point else None,
            "exists": bool(point and point.original),
            "kept": bool(point and point.snapshot),
        }
    )
    if not (point and point.is_available):
        raise typer.Exit(1)
