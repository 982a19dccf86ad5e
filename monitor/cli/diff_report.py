"""What `ckptmon diff` prints. It is apart from the command so that `--help` does not load NumPy."""

from dataclasses import asdict

import numpy as np

from monitor.cli.output import figure, print_table, say, shape_text
from monitor.diff.results import DiffKind, as_dict
from monitor.diff.table import DiffTable
from monitor.util.text import counted, some_of

_STRUCTURAL = (DiffKind.ADDED, DiffKind.REMOVED, DiffKind.SHAPE_CHANGED)


def as_json_report(table: DiffTable) -> dict[str, object]:
    return {
        "summary": as_dict(table.summary),
        "overall": asdict(table.overall),
        "unread_tensors": int(table.lacks_values.sum()),
        "tensors": [as_dict(diff) for diff in table],
    }


def print_report(table: DiffTable, all_names: set[str], threshold: float, top: int) -> None:
    """`all_names` are those of both sides, and `top` is the most rows in a table."""
    _print_structure(table, top)
    _print_hints(table, all_names, top)
    _print_movers(table, top)
    _print_notes(table, top)
    _print_totals(table, threshold)
    _print_warnings(table)


def _print_rest(count: int, what: str) -> None:
    if count > 0:
        say(f"... and {count:,} more {what} (--top 0 lists all)", "dim")
    say()


def _print_structure(table: DiffTable, top: int) -> None:
    def side(shape: tuple[int, ...] | None, dtype: str | None) -> str:
        return f"{dtype} {shape_text(shape)}" if dtype else "-"

    is_structural = table.is_kind(*_STRUCTURAL)
    changes = np.append(np.flatnonzero(is_structural), np.flatnonzero(table.dtype_changed & ~is_structural))
    if len(changes):
        rows = (
            (
                diff.name,
                diff.kind if diff.kind in _STRUCTURAL else "dtype",
                side(diff.old_shape, diff.old_dtype),
                side(diff.new_shape, diff.new_dtype),
            )
            for diff in table.rows(changes[:top])
        )
        print_table(("Structure", ">Change", "Old", "New"), rows)
        _print_rest(len(changes) - top, "changes of structure")


def _print_hints(table: DiffTable, all_names: set[str], top: int) -> None:
    removed = set(table.names_where(table.is_kind(DiffKind.REMOVED)))
    added = table.names_where(table.is_kind(DiffKind.ADDED))
    if not (removed and added):
        return
    from monitor.diff.hints import find_remap, suggestions

    # --remap renames both sides, so a rule must leave every name but the removed ones alone.
    if remap := find_remap(added, removed, all_names - removed):
        say(f"{remap.fixes:,} of the {len(removed):,} removed names look renamed. To pair them, add:")
        print(f"  {remap.arguments()}\n")  # Rich would fold it, and it would no longer paste.
    elif rows := [(name, similar[0]) for name, similar in suggestions(added[:top], removed).items() if similar]:
        print_table(("Added", "Closest removed name"), rows)
        say()


def _print_movers(table: DiffTable, top: int) -> None:
    ranked = np.lexsort((-np.nan_to_num(table.max_abs_diff), -np.nan_to_num(table.relative_change), -table.nonfinite))
    movers = ranked[(table.is_kind(DiffKind.VALUE_CHANGED) | (table.nonfinite > 0))[ranked]]
    if len(movers):
        headers = ["Largest movers", ">Relative", ">Max diff", ">Changed", ">NaN/inf"]
        width = 5 if table.nonfinite.any() else 4
        counts = [None if table.is_unread[row] else int(table.nonfinite[row]) for row in movers[:top]]
        rows = (
            (diff.name, *map(figure, (diff.relative_change, diff.max_abs_diff, diff.changed_elements, nonfinite)))
            for diff, nonfinite in zip(table.rows(movers[:top]), counts, strict=True)
        )
        print_table(headers[:width], (row[:width] for row in rows))
        _print_rest(len(movers) - top, "changed tensors")


def _print_notes(table: DiffTable, top: int) -> None:
    if len(noted := np.flatnonzero(table.per_form(lambda form: bool(form.note), bool))):
        print_table(("Tensor", "Note"), [(diff.name, diff.note or "") for diff in table.rows(noted[:top])])
        _print_rest(len(noted) - top, "notes")


def _print_totals(table: DiffTable, threshold: float) -> None:
    summary, whole = as_dict(table.summary), table.overall
    kinds = ", ".join(f"{summary[kind]:,} {kind.replace('_', ' ')}" for kind in DiffKind if summary[kind])
    say(f"{counted(len(table), 'tensor')}: {kinds or 'nothing to compare'}", "bold")
    say(f"{counted(summary['total_changed_elements'], 'element')} moved by more than {threshold:g}")
    if whole.l2_distance:
        cosine = "-" if whole.cosine_similarity is None else f"{whole.cosine_similarity:.6f}"
        leaves_some_out = table.is_trainable.any() and (~table.is_trainable & ~table.is_integral).any()
        scope = " (weights only)" if leaves_some_out else ""
        say(
            f"L2 distance {figure(whole.l2_distance)}, relative {figure(whole.relative_change)}, cosine {cosine}{scope}"
        )


def _print_warnings(table: DiffTable) -> None:
    """What the totals would hide: values that are bad on both sides, and values that were not looked at."""
    if names := table.names_where((table.nonfinite > 0) & (table.old_nonfinite_elements > 0)):
        say(f"Both sides hold NaN or infinity in {counted(len(names), 'tensor')}: {some_of(names)}", "bold")
        say("Such a value counts as unchanged where it stayed the same.")
    if names := table.names_where(table.lacks_values):
        say(f"The values of {counted(len(names), 'tensor')} were not read: {some_of(names)}", "bold")
        say("The figures leave out unread tensors, which may hold NaN.")
