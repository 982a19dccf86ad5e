"""`ckptmon findings`."""

import time
from typing import Annotated

import typer

from monitor.cli import options, reporting
from monitor.cli.output import print_json, say
from monitor.util.text import counted


def findings(
    stream: Annotated[str | None, typer.Argument(help=reporting.STREAM_HELP)] = None,
    rule: reporting.Rule = None,
    everything: Annotated[bool, typer.Option("--all", help="List closed findings too.")] = False,
    fail_on: reporting.FailOn = None,
    site: reporting.Site = None,
    as_json: options.Json = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """List what the rules have found, the newest last."""
    from monitor.reports import lookup, records
    from monitor.reports.findings import finding_list, reaches

    with reporting.opened(config, db, state_dir) as database, database.reading() as connection:
        streams = lookup.streams_at(connection, site)
        chosen = streams if stream is None else [row for each in lookup.find(streams, stream) for row in each.streams]
        found = finding_list(connection, [row.id for row in chosen], rule or (), closed_too=everything)
    rows = found.findings
    if as_json:
        print_json(records.as_json(found))
    else:
        reporting.print_findings(rows, time.time(), with_site=len({row.site for row in streams}) > 1)
        if rows:
            say()
        total = reporting.open_count(rows)
        if found.closed_left_out:
            total += f"; {counted(found.closed_left_out, 'closed one')} left out (--all lists them)"
        say(f"{total}, {sum(not row.is_open for row in rows):,} closed." if everything else f"{total}.", "bold")
    if fail_on and reaches(rows, fail_on):
        raise typer.Exit(1)
