"""`ckptmon diff`."""

from collections.abc import Collection
from typing import Annotated

import typer

from monitor.cli import options
from monitor.cli.output import figure, print_json, print_table, progress_bar, say, shape_text
from monitor.diff.results import DEFAULT_THRESHOLD, DiffKind, TensorDiff, as_dict, summarize
from monitor.util.text import counted

_STRUCTURAL = (DiffKind.ADDED, DiffKind.REMOVED, DiffKind.SHAPE_CHANGED)


def diff(
    old: Annotated[str, typer.Argument(help="The earlier checkpoint: a file, its folder or hf://owner/name.")],
    new: Annotated[str, typer.Argument(help="The later checkpoint.")],
    threshold: Annotated[
        float, typer.Option(callback=options.finite, help="An element has changed when it moved by more than this.")
    ] = DEFAULT_THRESHOLD,
    top: Annotated[int, typer.Option(min=0, help="Rows in each table; 0 for all.")] = 15,
    as_json: options.Json = False,
    subtree: options.Subtree = None,
    optimizer: options.Optimizer = False,
    array_names: options.ArrayNames = None,
    remap: options.Remap = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Compare two checkpoints. Exits with 0 if same, 1 if different, 2 on trouble."""
    from monitor.api import open_location
    from monitor.diff.cluster import on_cluster
    from monitor.diff.compare import ExecutionOptions, compare

    execution = ExecutionOptions(threads, executor=on_cluster(scheduler))
    reading = options.read_options(subtree, optimizer, array_names, remap, include, exclude)
    before, after = open_location(old, reading), open_location(new, reading)
    with progress_bar("Comparing") as progress:
        diffs = list(compare(before.tensors, after.tensors, threshold, execution, progress=progress).diffs)
    summary = summarize(diffs)
    if as_json:
        print_json({"summary": as_dict(summary), "tensors": [as_dict(diff) for diff in diffs]})
    else:
        _print_structure(diffs, top or len(diffs))
        _print_hints(diffs, before.tensors, after.tensors, top or len(diffs))
        _print_movers(diffs, top or len(diffs))
        _print_notes(diffs, top or len(diffs))
        _print_totals(diffs, threshold)
    raise typer.Exit(int(summary.has_changes()))


def _nonfinite(diff: TensorDiff) -> int:
    return (diff.nan_elements or 0) + (diff.inf_elements or 0)


def _print_rest(count: int, what: str) -> None:
    if count > 0:
        say(f"... and {count:,} more {what} (--top 0 lists all)", "dim")
    say()


def _print_structure(diffs: list[TensorDiff], top: int) -> None:
    def side(shape: tuple[int, ...] | None, dtype: str | None) -> str:
        return f"{dtype} {shape_text(shape)}" if dtype else "-"

    changes = [diff for diff in diffs if diff.kind in _STRUCTURAL or diff.old_dtype != diff.new_dtype]
    changes.sort(key=lambda diff: diff.kind not in _STRUCTURAL)
    if changes:
        rows = (
            (
                diff.name,
                diff.kind if diff.kind in _STRUCTURAL else "dtype",
                side(diff.old_shape, diff.old_dtype),
                side(diff.new_shape, diff.new_dtype),
            )
            for diff in changes[:top]
        )
        print_table(("Structure", ">Change", "Old", "New"), rows)
        _print_rest(len(changes) - top, "changes of structure")


def _print_hints(diffs: list[TensorDiff], old: Collection[str], new: Collection[str], top: int) -> None:
    removed = {diff.name for diff in diffs if diff.kind == DiffKind.REMOVED}
    added = [diff.name for diff in diffs if diff.kind == DiffKind.ADDED]
    if not (removed and added):
        return
    from monitor.diff.hints import find_remap, suggestions

    # --remap renames both sides, so a rule must leave every name but the removed ones alone.
    if remap := find_remap(added, removed, {*old, *new} - removed):
        say(f"{remap.fixes:,} of the {len(removed):,} removed names look renamed. To pair them, add:")
        print(f"  {remap.arguments()}\n")  # Rich would fold it, and it would no longer paste.
    elif rows := [(name, similar[0]) for name, similar in suggestions(added[:top], removed).items() if similar]:
        print_table(("Added", "Closest removed name"), rows)
        say()


def _print_movers(diffs: list[TensorDiff], top: int) -> None:
    movers = [diff for diff in diffs if diff.kind == DiffKind.VALUE_CHANGED or _nonfinite(diff)]
    movers.sort(key=lambda diff: (-_nonfinite(diff), -(diff.relative_change or 0), -(diff.max_abs_diff or 0)))
    if movers:
        headers = ["Largest movers", ">Relative", ">Max diff", ">Changed", ">NaN/inf"]
        width = 5 if _nonfinite(movers[0]) else 4
        rows = (
            (
                diff.name,
                *map(figure, (diff.relative_change, diff.max_abs_diff, diff.changed_elements, _nonfinite(diff))),
            )
            for diff in movers[:top]
        )
        print_table(headers[:width], (row[:width] for row in rows))
        _print_rest(len(movers) - top, "changed tensors")


def _print_notes(diffs: list[TensorDiff], top: int) -> None:
    if noted := [(diff.name, diff.note) for diff in diffs if diff.note]:
        print_table(("Tensor", "Note"), noted[:top])
        _print_rest(len(noted) - top, "notes")


def _print_totals(diffs: list[TensorDiff], threshold: float) -> None:
    from monitor.diff.compare import overall

    summary, whole = as_dict(summarize(diffs)), overall(diffs)
    kinds = ", ".join(f"{summary[kind]:,} {kind.replace('_', ' ')}" for kind in DiffKind if summary[kind])
    say(f"{counted(len(diffs), 'tensor')}: {kinds or 'nothing to compare'}", "bold")
    say(f"{counted(summary['total_changed_elements'], 'element')} moved by more than {threshold:g}")
    if whole.l2_distance:
        cosine = "-" if whole.cosine_similarity is None else f"{whole.cosine_similarity:.6f}"
        say(f"L2 distance {figure(whole.l2_distance)}, relative {figure(whole.relative_change)}, cosine {cosine}")
