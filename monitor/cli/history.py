"""`ckptmon history`."""

import json
import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monitor.cli import export, options, reporting
from monitor.cli.output import say
from monitor.diff.results import DiffKind
from monitor.errors import UserError
from monitor.util.text import some_of

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from monitor.reports.lookup import Subject
    from monitor.reports.timelines import Steps, Tensors
    from monitor.store.database import Record

_STEP: dict[str, Any] = {"metavar": "STEP", "callback": reporting.storable}


def history(
    stream: Annotated[str, typer.Argument(help="Any unambiguous part of a stream's or a federation's name.")],
    tensor: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Show these tensors, or those of this layer. Repeatable.")
    ] = None,
    kind: Annotated[
        list[DiffKind] | None,
        typer.Option("--kind", metavar="KIND", help=f"Only this kind of change: {', '.join(DiffKind)}. Repeatable."),
    ] = None,
    first: Annotated[int | None, typer.Option("--from", help="Start at this step or round.", **_STEP)] = None,
    last: Annotated[int | None, typer.Option("--to", help="End with this step or round.", **_STEP)] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Of a federation, show the global model's layers.")] = False,
    top: Annotated[int, typer.Option(min=0, help="Rows in a map, the most eventful; 0 for all.")] = 50,
    site: reporting.Site = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print only CSV.")] = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Map layers by step, or a federation's clients by round."""
    from monitor.reports import lookup, timelines

    if as_json and as_csv:
        raise UserError("give --json or --csv, not both.")
    if first is not None and last is not None and first > last:
        raise UserError(f"--from {first} is after --to {last}; swap them.")
    steps = timelines.Steps(first, last)
    with reporting.opened(config, db, state_dir) as database, database.reading() as connection:
        streams = lookup.streams_at(connection, site)
        found = lookup.find(streams, stream)
        subjects = _global_models(found) if layers or tensor or kind else _federations(found, streams)
        which = timelines.Tensors(timelines.tensor_ids(connection, tensor) if tensor else None, kind or ())
        if tensor and not which.ids:
            raise UserError(f"no tensor or layer matches {some_of(tensor)}; for part of a name, write '*part*'.")
        if as_json or as_csv:
            _export(connection, subjects, steps, which, as_csv)
            return
        for index, subject in enumerate(subjects):
            if index:
                say()
            print_subject(connection, subject, steps, which, top, with_site=len({row.site for row in streams}) > 1)


def _federations(found: list["Subject"], streams: list["Record"]) -> list["Subject"]:
    """A global model stands for its federation."""
    from monitor.reports.lookup import federations_of

    whole = {row.id: each for each in federations_of(streams) for row in each.global_streams}
    subjects = (whole.get(each.streams[0].id, each) for each in found)
    return list({each.streams[0].id: each for each in subjects}.values())


def _global_models(found: list["Subject"]) -> list["Subject"]:
    from monitor.reports.lookup import Subject

    rows = [row for each in found for row in (each.global_streams if each.federation_id else each.streams)]
    if not rows:
        raise UserError(f"{found[0].name}: no global model is recorded here; name one of its clients.")
    return [Subject(row.name, [row]) for row in rows]


def print_subject(
    connection: "Connection", subject: "Subject", steps: "Steps", which: "Tensors", top: int, with_site: bool = False
) -> None:
    from monitor.cli.grid import print_grid
    from monitor.cli.heatmap import print_heat_map
    from monitor.reports import queries as reports

    findings = reports.findings(connection, subject.stream_ids, closed_too=True)
    title = f"Federation {subject.name}" if subject.federation_id else subject.name
    say(f"{title}, at {reporting.at_sites(subject.sites)}" if with_site else title, "bold")
    if subject.federation_id:
        print_grid(connection, subject, findings, steps, top)
    else:
        print_heat_map(connection, subject.streams[0], findings, steps, which, top)
    reporting.print_open_findings(findings, time.time())


def _export(
    connection: "Connection", subjects: list["Subject"], steps: "Steps", which: "Tensors", as_csv: bool
) -> None:
    from monitor.reports import timelines
    from monitor.reports.queries import fields

    stream_ids = [stream_id for subject in subjects for stream_id in subject.stream_ids]
    federation_ids = [subject.federation_id for subject in subjects if subject.federation_id]
    if 0 < len(federation_ids) < len(subjects):
        raise UserError(f"{subjects[0].name} is a federation at only some of its sites; choose one with --site.")
    if federation_ids:
        keys, columns = ("rounds", "clients"), timelines.CLIENT_COLUMNS
        summaries = timelines.round_rows(connection, federation_ids, steps)
        details = timelines.client_rows(connection, stream_ids, steps)
    else:
        keys, columns = ("diffs", "tensors"), timelines.TENSOR_COLUMNS
        summaries = timelines.diff_rows(connection, stream_ids, steps)
        details = timelines.tensor_rows(connection, stream_ids, steps, which)
    # If the reader leaves early, as `head` does, the cursors must close before their connection.
    with closing(summaries), closing(details):
        if as_csv:
            export.print_csv(columns, map(fields, details))
        else:
            export.print_json_lists({keys[0]: map(fields, summaries), keys[1]: map(_with_lists, map(fields, details))})


def _with_lists(row: dict[str, Any]) -> dict[str, Any]:
    """SQL holds these as text."""
    if "flags" in row:
        return row | {"flags": row["flags"].split(",") if row["flags"] else []}
    return row | {key: row[key] and json.loads(row[key]) for key in ("old_shape", "new_shape")}
