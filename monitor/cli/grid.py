"""A federation's clients by round."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection

from monitor.cli import charts
from monitor.cli.charts import ALARM, BLANK, NOTICE, Line, Mark, Scale
from monitor.cli.output import say
from monitor.reports import lookup, timelines
from monitor.reports.lookup import Subject, natural
from monitor.reports.timelines import Steps
from monitor.rules.federation.verdict import DIRECTION, DUPLICATE, IDLE, MISMATCH, MISSING, NORM
from monitor.store.database import Record
from monitor.store.federations import JUDGED
from monitor.util.text import counted

_CORNER, _GLOBAL, _FIGURES = "Round", "aggregation", f"{'Ratio':>7}{'Cosine':>8}{'Weight':>8}"
_RATIOS = Scale(0.2, 5.0)
_GLYPHS = {"non_finite": "N", "structure_changed": "S", IDLE: "0", DUPLICATE: "C", NORM: "X", DIRECTION: "D"}
"""Of several flags, the first here is shown."""
_MISSING, _MISMATCH = Mark("M", NOTICE, MISSING), Mark("A", ALARM, MISMATCH)
_ABSENT, _WAITING = Mark("·", "dim", "took no part"), Mark("?", "dim", "not judged yet")
_UNMEASURED = Mark("*", "bold", "update not measurable")


def print_grid(connection: Connection, federation: Subject, findings: Sequence[Record], steps: Steps, top: int) -> None:
    judged = {row.round: row for row in timelines.round_rows(connection, [federation.federation_id or 0], steps)}
    numbers = sorted({*judged, *timelines.reported_rounds(connection, federation.stream_ids, steps)})
    if not numbers:
        say(f"No client has reported {'yet' if steps == Steps() else 'in these rounds'}; --layers shows the model.")
        return
    everyone = {row.client for row in federation.streams if row.client is not None}
    most = charts.room([_CORNER, _GLOBAL, *everyone], len(_FIGURES))
    shown = numbers[:most] if steps.from_start else numbers[-most:]
    updates: defaultdict[str, dict[int, Record]] = defaultdict(dict)
    for row in timelines.client_rows(connection, federation.stream_ids, Steps(shown[0], shown[-1])):
        updates[row.client][row.round] = row
    missed = _missed(connection, federation, findings, [judged[number] for number in shown if number in judged])
    accused = {row.client for row in findings if row.resolved_at is None}
    ranks = {name: _rank(name in accused, updates[name], missed[name]) for name in sorted({*updates, *missed})}
    lines = [
        Line(
            name,
            [_MISSING if number in missed[name] else _mark(updates[name].get(number)) for number in shown],
            _figures(updates[name]),
            "bold red" if name in accused else "",
        )
        for name in sorted(charts.most_notable(ranks, top), key=natural)
    ]
    left_out = len(ranks) - len(lines)
    if mismatches := {row.step for row in findings if row.rule == MISMATCH} & set(shown):
        lines.append(Line(_GLOBAL, [_MISMATCH if number in mismatches else BLANK for number in shown], style="bold"))
    charts.print_map(_CORNER, shown, lines, _FIGURES)
    charts.print_legend(_RATIOS.legend("ratio of the update's norm to the round's median"), lines)
    say("Figures are of each client's last update; the cosine is to its own past.", "dim")
    if len(shown) < len(numbers):
        span = f"Rounds {shown[0]} to {shown[-1]}"
        say(f"{span}: {len(shown)} of {len(numbers):,} (--from and --to show others)", "dim")
    if left_out:
        say(f"{counted(left_out, 'quieter client')} left out (--top 0 shows all)", "dim")
    if last := next((judged[number] for number in reversed(shown) if number in judged), None):
        residual = "" if last.residual is None else f", residual {last.residual:.3f}"
        note = f" ({last.note})" if last.note else ""
        say(f"Round {last.round}: {counted(last.clients, 'client')}, {last.flagged:,} flagged{residual}{note}")


def _missed(
    connection: Connection, federation: Subject, findings: Sequence[Record], rounds: Sequence[Record]
) -> defaultdict[str, set[int]]:
    """A finding names only the first round of an absence, which lasts until the client is back or it is closed."""
    missed = defaultdict(set)
    if absences := [row for row in findings if row.rule == MISSING]:
        # The finding may be at another site than the client.
        streams = [row for row in lookup.streams_at(connection, None) if row.federation_id == federation.federation_id]
        for absence in absences:
            own = [row.id for row in streams if row.client == absence.client]
            back = timelines.next_report(connection, own, absence.step) or math.inf
            closed = math.inf if absence.resolved_at is None else absence.resolved_at
            for row in rounds:
                if absence.step <= row.round < back and (row.round == absence.step or row.judged_at <= closed):
                    missed[absence.client].add(row.round)
    return missed


def _rank(accused: bool, updates: Mapping[int, Record], missed: Collection[int]) -> tuple[float, ...]:
    oddest = max((abs(math.log(row.norm_ratio or 1)) for row in updates.values()), default=0)
    return accused, sum(bool(row.flags) for row in updates.values()) + len(missed), oddest


def _mark(update: Record | None) -> Mark:
    if update is None:
        return _ABSENT
    if update.flags:
        flags = update.flags.split(",")
        rule = next((rule for rule in _GLYPHS if rule in flags), flags[0])
        return Mark(_GLYPHS.get(rule, "!"), ALARM, rule)
    if update.state != JUDGED:
        return _WAITING
    return _UNMEASURED if update.norm_ratio is None else _RATIOS.mark(update.norm_ratio)


def _figures(updates: Mapping[int, Record]) -> str:
    last = next((row for row in reversed(list(updates.values())) if row.state == JUDGED), None)
    values = (last.norm_ratio, last.own_cosine, last.weight) if last else (None, None, None)
    ratio, cosine, weight = ("-" if v is None else f"{v:z.2f}" if abs(v) < 100 else f"{v:.0e}" for v in values)
    return f"{ratio:>7}{cosine:>8}{weight:>8}"
