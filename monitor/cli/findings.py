"""`ckptmon findings`."""

import time
from typing import Annotated

import typer

from monitor.cli import options, reporting
from monitor.cli.output import print_json, say
from monitor.util.text import counted


def findings(
    stream: Annotated[
        str | None, typer.Argument(help="Any unambiguous part of a stream's or a federation's name.")
    ] = None,
    rule: reporting.Rule = None,
    everything: Annotated[bool, typer.Option("--all", help="List closed findings too.")] = False,
    site: reporting.Site = None,
    as_json: options.Json = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """List what the rules have found, the newest last."""
    from monitor.reports import lookup
    from monitor.reports import queries as reports

    with reporting.opened(config, db, state_dir) as database, database.reading() as connection:
        streams = lookup.streams_at(connection, site)
        chosen = streams if stream is None else [row for each in lookup.find(streams, stream) for row in each.streams]
        stream_ids = [row.id for row in chosen]
        rows = reports.findings(connection, stream_ids, rule or (), closed_too=everything)
        left_out = 0 if everything else reports.count_closed(connection, stream_ids, rule or ())
    if as_json:
        print_json({"findings": [reports.finding_fields(row) for row in rows], "closed_left_out": left_out})
        return
    reporting.print_findings(rows, time.time(), with_site=len({row.site for row in streams}) > 1)
    if rows:
        say()
    still_open = sum(row.resolved_at is None for row in rows)
    total = counted(still_open, "open finding") if still_open else "No open findings"
    if left_out:
        total += f"; {counted(left_out, 'closed one')} left out (--all lists them)"
    say(f"{total}, {len(rows) - still_open:,} closed." if everything else f"{total}.", "bold")
