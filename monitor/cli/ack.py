"""`ckptmon ack`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from monitor.cli import options, reporting
from monitor.cli.output import print_json, say
from monitor.errors import UserError
from monitor.util.text import counted, some_of

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from monitor.store.database import Record


def ack(
    ids: Annotated[
        list[int] | None,
        typer.Argument(metavar="[ID]...", callback=reporting.storable, help="As `findings` lists them."),
    ] = None,
    stream: Annotated[
        str | None, typer.Option(metavar="NAME", help="The open findings of this stream or federation.")
    ] = None,
    rule: reporting.Rule = None,
    everything: Annotated[bool, typer.Option("--all", help="Every open finding.")] = False,
    reset_baseline: Annotated[
        bool, typer.Option("--reset-baseline", help="The change was intended: learn anew what is usual there.")
    ] = False,
    site: reporting.Site = None,
    as_json: options.Json = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Close findings that you have seen, which ends their alerts."""
    from monitor.reports import lookup
    from monitor.reports import queries as reports
    from monitor.store import baselines, findings

    if bool(ids) + everything + (stream is not None or bool(rule)) != 1:
        raise UserError("say which findings, in one way: by their IDs, by --stream and --rule, or with --all.")
    with reporting.opened(config, db, state_dir) as database:
        with database.reading() as connection:
            streams = lookup.streams_at(connection, site)
            chosen, named = (streams, []) if stream is None else _named(streams, stream)
            stream_ids = {row.id for row in chosen}
            rows = _by_id(connection, ids, stream_ids) if ids else reports.findings(connection, stream_ids, rule or ())
        finding_ids = [row.finding_id for row in rows]
        concerned = {row.stream_id for row in rows} | {row.id for row in named}
        with database.writing() as connection:
            reset = baselines.reset(connection, concerned) if reset_baseline else []
            for finding_id in finding_ids:
                findings.acknowledge(connection, [finding_id], time.time())
            rows = reports.findings_by_id(connection, finding_ids)
    if as_json:
        places = [{"site": row.site, "stream": row.name, "client": row.client} for row in reset]
        print_json({"acknowledged": [reports.finding_fields(row) for row in rows], "baselines_reset": places})
        return
    reporting.print_findings(rows, time.time(), with_site=len({row.site for row in streams}) > 1)
    if rows:
        say()
    say(f"Acknowledged {counted(len(rows), 'finding')}." if rows else "No open finding to acknowledge.", "bold")
    for row in reset:
        say(f"Reset the baseline of {row.name}.")


def _named(streams: list["Record"], text: str) -> tuple[list["Record"], list["Record"]]:
    """The streams whose findings are meant, and those whose baseline is meant even if they have none."""
    from monitor.reports import lookup

    subject, *others = lookup.find(streams, text)
    if others:
        sites = dict.fromkeys(site for each in (subject, *others) for site in each.sites)
        raise lookup.Unclear(f"several sites have a '{subject.name}'; choose one with --site:", sites)
    return list(subject.streams), subject.global_streams if subject.federation_id else list(subject.streams)


def _by_id(connection: "Connection", ids: list[int], stream_ids: set[int]) -> list["Record"]:
    from monitor.reports import queries as reports

    rows = [row for row in reports.findings_by_id(connection, ids) if row.stream_id in stream_ids]
    if unknown := sorted(set(ids) - {row.finding_id for row in rows}):
        listed = some_of([str(number) for number in unknown])
        raise UserError(f"there is no finding {listed} here, so nothing was changed; `ckptmon findings` lists the IDs.")
    return rows
