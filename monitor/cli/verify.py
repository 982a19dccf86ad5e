"""`ckptmon verify`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from monitor.cli import options
from monitor.cli.output import figure, print_json, print_table, progress_bar, say
from monitor.util.text import counted

if TYPE_CHECKING:
    from monitor.gates.verify import VerifyReport


def verify(
    candidate: Annotated[str, typer.Argument(help="The converted or exported checkpoint.")],
    reference: Annotated[
        str, typer.Option(metavar="REF", help="The checkpoint whose values are right: a path or hf://owner/name.")
    ],
    threshold: Annotated[
        float, typer.Option(callback=options.finite, help="A tensor passes when its largest difference is below this.")
    ] = 1e-5,
    strict_shapes: Annotated[
        bool, typer.Option("--strict-shapes", help="Fail another shape, even with as many elements.")
    ] = False,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Pass although reference tensors are missing.")
    ] = False,
    tensor: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this tensor. Repeatable.")] = None,
    top: Annotated[int, typer.Option(min=0, help="Rows in each table; 0 for all.")] = 10,
    as_json: options.Json = False,
    subtree: options.Subtree = None,
    array_names: options.ArrayNames = None,
    remap: options.Remap = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    threads: options.Threads = None,
) -> None:
    """Are a checkpoint's values the reference's? Exits with 0 if so, 1 if not, 2 on trouble.

    --remap, --subtree and --array-names adapt the candidate; --include and --exclude filter both sides.
    """
    from monitor.api import open_location
    from monitor.diff.compare import ExecutionOptions
    from monitor.gates import verify as gate
    from monitor.gates.settings import VerifySettings, settings_from

    settings = settings_from(
        VerifySettings,
        reference=reference,
        threshold=threshold,
        strict_shapes=strict_shapes,
        allow_partial=allow_partial,
        remap=[options.remap_rule(rule) for rule in remap or ()],
        include=include or (),
        exclude=exclude or (),
    )
    found = open_location(candidate, options.read_options(subtree, array_names=array_names))
    wanted = open_location(settings.reference)
    with progress_bar("Verifying") as progress:
        report = gate.verify(
            found, wanted, settings, only=set(tensor or ()), execution=ExecutionOptions(threads), progress=progress
        )
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report, top or None)
    raise typer.Exit(int(not report.passed))


def _print_report(report: "VerifyReport", top: int | None) -> None:
    ranked = sorted(
        report.tensors, key=lambda row: (row.passed, not row.nonfinite_mismatches, -(row.max_abs_diff or 0))
    )
    rows = [
        (
            row.name,
            "pass" if row.passed else "FAIL",
            *map(figure, (row.max_abs_diff, row.mean_abs_diff, row.l2_distance)),
            "-" if row.cosine_similarity is None else f"{row.cosine_similarity:.5f}",
        )
        for row in ranked
        if top is None or row.max_abs_diff or not row.passed
    ]
    _print_section(("Tensor", ">Result", ">Max diff", ">Mean", ">L2", ">Cosine"), rows, top)
    _print_section(("Tensor", "Note"), [(row.name, row.note) for row in ranked if row.note], top)
    _print_section(("Missing from the candidate",), [(name,) for name in report.missing], top)
    if report.missing:
        _print_section(("Only in the candidate",), [(name,) for name in report.extra], top)
    elif report.extra:
        say(f"{counted(len(report.extra), 'tensor')} only in the candidate, not compared", "dim")
    if report.suggested_remap:
        say("The names look renamed. To pair them, add:")
        print(f"  {report.suggested_remap}\n")  # Rich would fold it, and it would no longer paste.
    say(f"{'PASSED' if report.passed else 'FAILED'}: {report.summary}", "bold")


def _print_section(headers: tuple[str, ...], rows: Sequence[Sequence[str]], top: int | None) -> None:
    if rows:
        print_table(headers, rows[:top])
        if top and len(rows) > top:
            say(f"... and {len(rows) - top:,} more (--top 0 lists all)", "dim")
        say()
