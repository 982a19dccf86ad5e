"""A stream's layers by step."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection

from monitor.cli import charts
from monitor.cli.charts import ALARM, BLANK, NAN, NOTICE, STILL, Line, Mark, Scale
from monitor.cli.output import figure, print_table, say
from monitor.diff.results import DiffKind
from monitor.reports import timelines
from monitor.reports.lookup import natural
from monitor.reports.timelines import KINDS, Steps, Tensors
from monitor.store.database import Record
from monitor.util.text import counted

_WHOLE, _FINDINGS, _CORNER = "whole model", "findings", "Step"
_INFINITE = Mark("I", ALARM, "infinity")
_ANY_NON_FINITE = Mark("X", ALARM, "NaN or infinity somewhere")
_UNMEASURED = Mark("*", "bold", "changed, size undefined")
_FINDING = Mark("!", "bold red", "a finding was raised")
_BY_KIND = {
    DiffKind.ADDED: Mark("+", "green", "added"),
    DiffKind.REMOVED: Mark("-", NOTICE, "removed"),
    DiffKind.SHAPE_CHANGED: Mark("S", NOTICE, "shape changed"),
    DiffKind.UNCHANGED: STILL,
}


def print_heat_map(
    connection: Connection, stream: Record, findings: Sequence[Record], steps: Steps, which: Tensors, top: int
) -> None:
    saves = timelines.saves(connection, stream.id, steps, which)
    if not saves:
        say("Nothing fits these options." if steps != Steps() or which.hold() else "No checkpoint could be compared.")
        return
    # The labels decide how many saves fit, and the saves which labels there are.
    cells = timelines.cells(connection, [save.id for save in _window(saves, steps, charts.room())], which)
    shown = _window(saves, steps, charts.room([_WHOLE, *{cell.name for cell in cells}]))
    shown_ids = {save.id for save in shown}
    by_name: defaultdict[str, dict[int, Record]] = defaultdict(dict)
    for cell in cells:
        if cell.diff_id in shown_ids:
            by_name[cell.name][cell.diff_id] = cell
    names = charts.most_notable({name: _rank(list(row.values())) for name, row in by_name.items()}, top)
    moved = [cell for name in names for cell in by_name[name].values() if KINDS[cell.kind] == DiffKind.VALUE_CHANGED]
    scale = Scale.over(row.relative_change for row in (*moved, *(save for save in shown if save.value_changed)))
    lines = [
        Line(name, [_mark(by_name[name].get(save.id), scale) for save in shown]) for name in sorted(names, key=natural)
    ]
    lines.append(Line(_WHOLE, [_overall(save, scale) for save in shown], style="bold"))
    if troubled := {row.step for row in findings} & {save.step for save in shown}:
        lines.append(Line(_FINDINGS, [_FINDING if save.step in troubled else BLANK for save in shown], style="bold"))
    charts.print_map(_CORNER, [save.step for save in shown], lines)
    unit = "layer" if which.ids is None else "tensor"
    what = "relative change" + (", the largest in the layer" if which.ids is None else "")
    charts.print_legend(scale.legend(what), lines)
    if len(shown) < len(saves):
        span = f"Steps {shown[0].step} to {shown[-1].step}"
        say(f"{span}: {len(shown)} of {len(saves):,} saves (--from and --to show others)", "dim")
    if len(names) < len(by_name):
        say(f"{counted(len(by_name) - len(names), f'quieter {unit}')} left out (--top 0 shows all)", "dim")
    if pruned := sum(save.pruned for save in shown):
        say(f"retention_days has dropped the per-tensor rows of {counted(pruned, 'save')}", "dim")
    if which.ids is not None and len(by_name) == 1:
        _print_figures(connection, stream, shown, which)


def _window(saves: list[Record], steps: Steps, most: int) -> list[Record]:
    """The latest are those recorded last: a resumed run's present is below its highest step."""

    def in_order(rows: list[Record]) -> list[Record]:
        return sorted(rows, key=lambda save: (save.epoch, save.step, save.id))

    if steps.from_start:
        return in_order(saves)[:most]
    return in_order(saves[-most:]) if steps.last is None else in_order(saves)[-most:]


def _rank(cells: list[Record]) -> tuple[float, ...]:
    return (
        sum(bool(cell.nan_elements or cell.inf_elements) for cell in cells),
        any(KINDS[cell.kind] in (DiffKind.REMOVED, DiffKind.SHAPE_CHANGED) for cell in cells),
        max(cell.relative_change or 0 for cell in cells),
    )


def _mark(cell: Record | None, scale: Scale) -> Mark:
    if cell is None:
        return BLANK
    if cell.nan_elements or cell.inf_elements:
        return NAN if cell.nan_elements else _INFINITE
    return _BY_KIND.get(KINDS[cell.kind]) or _sized(cell.relative_change, scale)


def _overall(save: Record, scale: Scale) -> Mark:
    if save.nonfinite_elements:
        return _ANY_NON_FINITE
    if save.value_changed:
        return _sized(save.relative_change, scale)
    return next((mark for kind, mark in _BY_KIND.items() if getattr(save, kind, 0)), STILL)


def _sized(change: float | None, scale: Scale) -> Mark:
    return scale.mark(change) if change else _UNMEASURED


def _print_figures(connection: Connection, stream: Record, shown: list[Record], which: Tensors) -> None:
    """Of a single tensor there is room for the numbers."""
    span, diff_ids = Steps(min(s.step for s in shown), max(s.step for s in shown)), {save.id for save in shown}
    rows = [
        (
            str(row.step),
            row.kind,
            *map(figure, (row.relative_change, row.max_abs_diff, row.changed_elements)),
            *map(figure, (row.nan_elements, row.inf_elements)),
        )
        for row in timelines.tensor_rows(connection, [stream.id], span, which)
        if row.diff_id in diff_ids
    ]
    say()
    print_table((">Step", "Kind", ">Relative", ">Max diff", ">Changed", ">NaN", ">Inf"), rows)
