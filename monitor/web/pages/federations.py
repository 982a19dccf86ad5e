"""The views of a federation, of one of its rounds, and of one of its clients."""

import time
from collections.abc import Sequence

from monitor.reports import federation, findings, rounds, shares, status
from monitor.reports.lookup import NoSingleMatch, Subject
from monitor.reports.records import Finding
from monitor.reports.sql import Steps
from monitor.web.pages import federation_figures
from monitor.web.pages.address import Address, View, is_about_a_round, of_run, of_stream, of_subject
from monitor.web.pages.context import Context, Page
from monitor.web.pages.runs import heading, restore_command

_MOST_ROUNDS = _MOST_CLIENTS = 100
_MOST_LAYERS, _MOST_CLIENT_ROUNDS, _ROUND_TABLE_ROWS = 200, 1000, 10


def _client_addresses(subject: Subject) -> dict[str, Address]:
    return {row.client: of_stream(row) for row in subject.streams if row.client is not None}


def federation_view(context: Context, address: Address) -> Page:
    subject = context.federation(address.federation, address.site)
    rows = context.findings(subject.stream_ids, address)
    grid = federation.client_grid(context.connection, subject, rows, address.steps, _MOST_ROUNDS, _MOST_CLIENTS)
    clients = _client_addresses(subject)
    values = {
        "subject": subject,
        "state": status.state_of(subject.streams, [row for row in rows if row.is_open], time.time()),
        "findings": rows,
        "incidents": findings.open_incidents(rows),
        "grid": grid,
        "last_good": _last_good(context, subject, rows),
        "client_addresses": clients,
        "global_models": [(row, of_run(row)) for row in subject.global_streams],
        "figure": federation_figures.federation_figure(grid, [clients.get(row.name) for row in grid.clients]),
        "legend": federation_figures.legend(grid),
        "rounds": list(grid.judged.values())[-_ROUND_TABLE_ROWS:][::-1],
        "round_address": of_subject(subject).but(view=View.ROUND),
    }
    return Page("federation.html", subject.name, values)


def _last_good(context: Context, subject: Subject, rows: Sequence[Finding]) -> tuple[int, str] | None:
    """The round of the global model from before the earliest open fault, and the command that restores it."""
    faults = (row for row in rows if row.is_open and (row.client is None or is_about_a_round(row)))
    number = min((row.last_good_step for row in faults if row.last_good_step is not None), default=None)
    if number is None or not subject.global_streams:
        return None
    return number, restore_command(context, subject.global_streams[0], number, name_the_step=True)


def round_view(context: Context, address: Address) -> Page:
    subject = context.federation(address.federation, address.site)
    ranking = shares.of_round(context.connection, subject, address.round)
    steps = Steps(ranking.round, ranking.round)
    clients = _client_addresses(subject)
    shown = ranking.clients[:_MOST_CLIENTS]
    values = {
        "subject": subject,
        "federation_address": of_subject(subject),
        "ranking": ranking,
        "clients": shown,
        "figure": federation_figures.share_figure(shown, ranking.layer_names[:_MOST_LAYERS]),
        "judged": next(iter(list(rounds.round_rows(context.connection, [subject.federation_id or 0], steps))), None),
        "client_addresses": clients,
    }
    return Page("round.html", f"Round {ranking.round} of {subject.name}", values)


def client_view(context: Context, address: Address) -> Page:
    stream = context.stream(address.stream, address.site)
    if stream.client is None or stream.federation_id is None:
        raise NoSingleMatch(f"{stream.name} is not a client of a federation.")
    evidence = federation.client_evidence(
        context.connection, stream.federation_id, stream.client, address.steps, _MOST_CLIENT_ROUNDS
    )
    values = {
        "evidence": evidence,
        "titles": federation_figures.EVIDENCE_TITLES,
        "figure": federation_figures.client_figure(evidence),
    }
    return Page("client.html", f"{stream.client} of {stream.federation}", heading(context, stream, address) | values)
