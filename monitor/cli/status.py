"""`ckptmon status`."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monitor.cli import options, reporting
from monitor.cli.output import figure, print_json, print_table, say
from monitor.util.text import counted, duration, printable, some_of

if TYPE_CHECKING:
    from rich.text import Text

    from monitor.reports.lookup import Subject
    from monitor.store.database import Record

_TREND = 12


@dataclass(frozen=True, slots=True)
class _Seen:
    now: float
    recent: dict[int, list["Record"]]
    findings: defaultdict[int, list["Record"]]
    """The open ones. Both are by stream."""
    rounds: dict[int | None, "Record | None"]

    def open_in(self, streams: Sequence["Record"]) -> list["Record"]:
        return [finding for row in streams for finding in self.findings[row.id]]

    def state(self, streams: Sequence["Record"]) -> str:
        severities = {finding.severity for finding in self.open_in(streams)}
        ends = [row.quiet_at for row in streams if row.quiet_at is not None]
        calm = "finished" if ends and max(ends) < self.now else "ok"
        return next((severity for severity in reporting.SEVERITY_STYLES if severity in severities), calm)


def status(
    site: reporting.Site = None,
    as_json: options.Json = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Show each stream at a glance."""
    from monitor.reports import lookup
    from monitor.reports import queries as reports

    with reporting.opened(config, db, state_dir) as database, database.reading() as connection:
        streams = lookup.streams_at(connection, site)
        federations = lookup.federations_of(streams)
        charted = [row for row in streams if as_json or row.client is None]
        seen = _Seen(
            time.time(),
            {row.id: reports.recent_diffs(connection, row.id, _TREND) for row in charted},
            defaultdict(list),
            {each.federation_id: reports.last_round(connection, each.federation_id or 0) for each in federations},
        )
        for finding in reports.findings(connection, [row.id for row in streams]):
            seen.findings[finding.stream_id].append(finding)
    if as_json:
        print_json(
            {
                "streams": [_stream_fields(row, seen) for row in streams],
                "federations": [_federation_fields(each, seen) for each in federations],
            }
        )
    elif streams:
        _print_streams(streams, seen)
        _print_federations(federations, seen, with_site=len({row.site for row in streams}) > 1)
        count = len(seen.open_in(streams))
        say(f"{counted(count, 'open finding')}; `ckptmon findings` says more." if count else "No open findings.")
    else:
        say("No checkpoint has been recorded yet.")


def _stream_fields(row: "Record", seen: _Seen) -> dict[str, Any]:
    from monitor.diff.results import DiffKind
    from monitor.reports.queries import fields, finding_fields, iso

    return {
        "site": row.site,
        "stream": row.name,
        "client": row.client,
        "federation": row.federation,
        "state": seen.state([row]),
        "step": row.latest.get("step"),
        "saved_at": iso(row.latest.get("at")),
        "relative_change": row.latest.get("relative_change"),
        "nonfinite_elements": row.latest.get("nonfinite_elements"),
        "checkpoints": {key: count for key, count in row.tallies.items() if count and key not in tuple(DiffKind)},
        "recent": [fields(diff) for diff in seen.recent[row.id]],
        "findings": [finding_fields(finding) for finding in seen.findings[row.id]],
    }


def _federation_fields(federation: "Subject", seen: _Seen) -> dict[str, Any]:
    from monitor.reports.lookup import natural

    last = seen.rounds[federation.federation_id]
    accused = {finding.client for finding in seen.open_in(federation.streams)} - {None}
    return {
        "federation": federation.name,
        "sites": federation.sites,
        "state": seen.state(federation.streams),
        **{key: getattr(last, key, None) for key in ("round", "clients", "flagged", "residual")},
        "clients_with_findings": sorted(accused, key=natural),
    }


def _state_text(streams: Sequence["Record"], seen: _Seen) -> "Text":
    """The worst open finding's rule, which says more than its severity."""
    from rich.text import Text

    state, findings = seen.state(streams), seen.open_in(streams)
    if not findings:
        return Text(state, "green" if state == "ok" else "dim")
    worst = next(finding for finding in findings if finding.severity == state)
    more = f" +{len(findings) - 1}" if len(findings) > 1 else ""
    return Text(printable(worst.rule) + more, reporting.SEVERITY_STYLES[state])


def _print_streams(streams: Sequence["Record"], seen: _Seen) -> None:
    from monitor.cli.charts import sparkline

    sites = dict.fromkeys(row.site for row in streams)
    for site in sites:
        rows = [
            (
                row.name,
                str(row.latest.get("step", "-")),
                duration(seen.now - row.latest["at"]) if "at" in row.latest else "-",
                sparkline([(diff.relative_change, diff.nonfinite_elements) for diff in seen.recent[row.id]]),
                figure(row.latest.get("relative_change")),
                _state_text([row], seen),
            )
            for row in streams
            if row.site == site and row.client is None
        ]
        if rows:
            title = f"Streams at {printable(site)}" if len(sites) > 1 else "Stream"
            _print_table((title, ">Step", ">Age", ">Trend", ">Change", ">State"), rows)


def _print_federations(federations: Sequence["Subject"], seen: _Seen, with_site: bool) -> None:
    rows = []
    for federation in federations:
        known = _federation_fields(federation, seen)
        rows.append(
            (
                f"{federation.name} at {some_of(federation.sites)}" if with_site else federation.name,
                "-" if known["round"] is None else str(known["round"]),
                figure(known["clients"]),
                some_of(known["clients_with_findings"]) or "-",
                _state_text(federation.streams, seen),
            )
        )
    if rows:
        _print_table(("Federation", ">Round", ">Clients", "With findings", ">State"), rows)


def _print_table(headers: Sequence[str], rows: Sequence[Sequence["str | Text"]]) -> None:
    print_table(headers, rows)
    say()
