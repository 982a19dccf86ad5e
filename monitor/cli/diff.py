"""`ckptmon diff`."""

from typing import Annotated

import typer

from monitor.cli import options
from monitor.cli.output import print_json, progress_bar
from monitor.diff.results import DEFAULT_THRESHOLD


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
    from monitor.cli.diff_report import as_json_report, print_report
    from monitor.diff.compare import ExecutionOptions, compare

    executor = None
    if scheduler is not None:
        from monitor.diff.cluster import on_cluster

        executor = on_cluster(scheduler)
    execution = ExecutionOptions(threads, executor=executor)
    reading = options.read_options(subtree, optimizer, array_names, remap, include, exclude)
    before, after = open_location(old, reading), open_location(new, reading)
    with progress_bar("Comparing") as progress:
        table = compare(before.tensors, after.tensors, threshold, execution, progress=progress).diffs
    if as_json:
        print_json(as_json_report(table))
    else:
        print_report(table, {*before.tensors, *after.tensors}, threshold, top or len(table))
    raise typer.Exit(int(table.summary.has_changes()))
