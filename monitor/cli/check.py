"""`ckptmon check`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from monitor.cli import options
from monitor.cli.output import print_json, progress_bar, say

if TYPE_CHECKING:
    from monitor.gates.check import CheckReport

_SHOWN = 10


def check(
    checkpoint: Annotated[str, typer.Argument(help="The checkpoint to load.")],
    model: Annotated[
        str, typer.Option("--model", metavar="MODEL", help="A checkpoint of the model, or a .json from inspect --json.")
    ],
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Pass although the model's tensors are not all there.")
    ] = False,
    skip_enum_variants: Annotated[
        bool, typer.Option("--skip-enum-variants", help="Let field.weight serve for field.Variant.weight.")
    ] = False,
    cast: Annotated[
        str | None,
        typer.Option(metavar="DTYPE", help="Convert floats to this dtype, or with `model` each tensor to the model's."),
    ] = None,
    as_json: options.Json = False,
    subtree: options.Subtree = None,
    array_names: options.ArrayNames = None,
    remap: options.Remap = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
) -> None:
    """Will a checkpoint load into a model? Exits with 0 if so, 1 if not, 2 on trouble."""
    from monitor.api import open_location
    from monitor.gates import check as gate
    from monitor.gates.settings import CheckSettings, settings_from

    settings = settings_from(
        CheckSettings,
        model=model,
        allow_partial=allow_partial,
        skip_enum_variants=skip_enum_variants,
        cast=cast,
        remap=[options.remap_rule(rule) for rule in remap or ()],
        include=include or (),
        exclude=exclude or (),
    )
    opened = open_location(checkpoint, options.read_options(subtree, array_names=array_names))
    with progress_bar("Reading") as progress:
        report = gate.check(opened, settings, progress)
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)
    raise typer.Exit(int(not report.passed))


def _print_report(report: "CheckReport") -> None:
    from monitor.diff.hints import without_variant

    say(f"{'PASSED' if report.passed else 'FAILED'}: {report.summary}", "bold")
    for kind in sorted({error.error for error in report.errors}):
        _print_list(kind, [(error.name, error.message) for error in report.errors if error.error == kind])
    _print_list(
        "missing",
        [(lack.name, *(f"did you mean {name}?" for name in lack.suggestions[:1])) for lack in report.missing],
    )
    _print_list("unused", [(name,) for name in report.unused])
    if any(lack.suggestions == [without_variant(lack.name)] for lack in report.missing):
        say()
        say("The model's names hold enum variants. To pair them, add --skip-enum-variants")
    if report.suggested_remap:
        say()
        say("The names look renamed. To pair them, add:")
        print(f"  {report.suggested_remap}")  # Rich would fold it, and it would no longer paste.
    if any(error.error == "dtype_mismatch" for error in report.errors):
        say()
        say("If the loader converts dtypes, as PyTorch's does, add --cast model")
    if report.passed and not report.applied:
        say("No tensor would be loaded at all.")


def _print_list(title: str, entries: list[tuple[str, ...]]) -> None:
    if not entries:
        return
    say()
    say(f"{title} ({len(entries):,})", "bold")
    for name, *details in entries[:_SHOWN]:
        say(f"  {name}")
        for detail in details:
            say(f"    {detail}")
    if len(entries) > _SHOWN:
        say(f"  ... and {len(entries) - _SHOWN:,} more (--json lists all)", "dim")
