"""Draws a federation's clients by round in the terminal."""

from collections.abc import Sequence

from sqlalchemy import Connection

from monitor.cli import charts
from monitor.cli.charts import ALARM, BLANK, NOTICE, Line, Mark, Scale
from monitor.cli.output import say
from monitor.reports.federation import JUDGED, MISMATCH, MISSING, RATIO_RANGE, ClientRow, client_grid, flag_letter
from monitor.reports.lookup import Subject
from monitor.reports.records import Finding
from monitor.reports.sql import ALL_STEPS, Steps
from monitor.util.text import counted

_CORNER, _GLOBAL, _FIGURES = "Round", "aggregation", f"{'Ratio':>7}{'Cosine':>8}{'Weight':>8}"
_RATIOS = Scale(*RATIO_RANGE)
_MISSING, _MISMATCH = Mark("M", NOTICE, MISSING), Mark("A", ALARM, MISMATCH)
_ABSENT, _WAITING = Mark("·", "dim", "took no part"), Mark("?", "dim", "not judged yet")
_UNMEASURED = Mark("*", "bold", "update not measurable")


def print_grid(
    connection: Connection, federation: Subject, findings: Sequence[Finding], steps: Steps, top: int
) -> None:
    everyone = {row.client for row in federation.streams if row.client is not None}
    room = charts.room([_CORNER, _GLOBAL, *everyone], len(_FIGURES))
    grid = client_grid(connection, federation, findings, steps, room, top)
    shown = grid.numbers
    if not shown:
        say(f"No client has reported {'yet' if steps == ALL_STEPS else 'in these rounds'}; --layers shows the model.")
        return
    lines = [
        Line(row.name, [_mark(row, n) for n in shown], _figures(row), "bold red" if row.has_open_finding else "")
        for row in grid.clients
    ]
    if grid.mismatches:
        lines.append(Line(_GLOBAL, [_MISMATCH if n in grid.mismatches else BLANK for n in shown], style="bold"))
    charts.print_map(_CORNER, shown, lines, _FIGURES)
    charts.print_legend(_RATIOS.legend("ratio of the update's norm to the round's median"), lines)
    say("Figures are of each client's last update; the cosine is to its own past.", "dim")
    if len(shown) < grid.round_count:
        span = f"Rounds {shown[0]} to {shown[-1]}"
        say(f"{span}: {len(shown)} of {grid.round_count:,} (--from and --to show others)", "dim")
    if grid.left_out:
        say(f"{counted(grid.left_out, 'quieter client')} left out (--top 0 shows all)", "dim")
    if grid.judged:
        last = grid.judged[max(grid.judged)]
        residual = "" if last.residual is None else f", residual {last.residual:.3f}"
        note = f" ({last.note})" if last.note else ""
        say(f"Round {last.round}: {counted(last.clients, 'client')}, {last.flagged:,} flagged{residual}{note}")


def _mark(client: ClientRow, number: int) -> Mark:
    if number in client.missed:
        return _MISSING
    if (update := client.updates.get(number)) is None:
        return _ABSENT
    if update.marks:
        letter, rule = flag_letter(update.marks)
        return Mark(letter, ALARM, rule)
    if update.state != JUDGED:
        return _WAITING
    return _UNMEASURED if update.norm_ratio is None else _RATIOS.mark(update.norm_ratio)


def _figures(client: ClientRow) -> str:
    last = client.last_judged
    values = (last.norm_ratio, last.own_cosine, last.weight) if last else (None, None, None)
    ratio, cosine, weight = ("-" if v is None else f"{v:z.2f}" if abs(v) < 100 else f"{v:.0e}" for v in values)
    return f"{ratio:>7}{cosine:>8}{weight:>8}"
