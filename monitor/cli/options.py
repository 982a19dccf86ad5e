"""Options that several commands share."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from monitor.formats.checkpoint import ReadOptions


def finite(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("give a finite number, 0 or more")
    return value


Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads to read with. [default: the usable cores, up to 8]")]
# readable=False: the parser's own test ignores the capability that lets the systemd unit read private files.
Config = Annotated[
    Path | None,
    typer.Option(
        "-c", "--config", envvar="CKPTMON_CONFIG", metavar="FILE", readable=False, help="A TOML configuration."
    ),
]
Db = Annotated[
    str | None, typer.Option(metavar="URL", help="A SQLite file or a postgresql:// URL. [default: in the state folder]")
]
StateDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", readable=False, help="The daemon's own folder. [default: ~/.local/state/ckptmon]"),
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Compare on this Dask scheduler's workers.")]
Subtree = Annotated[str | None, typer.Option(metavar="KEY", help="Take the weights under this dotted key.")]
Optimizer = Annotated[bool, typer.Option("--optimizer", help="Take optimizer state too.")]
ArrayNames = Annotated[str | None, typer.Option(metavar="A,B,...", help="Names for arr_0, arr_1, ...")]
Remap = Annotated[list[str] | None, typer.Option(metavar="REGEX=NEW", help="Rename tensors. Repeatable.")]
Include = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Take only these tensors. Repeatable.")]
Exclude = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave out these tensors. Repeatable.")]


def remap_rule(text: str) -> tuple[str, str]:
    # The last "=" divides, since a look-ahead in the expression has one of its own.
    pattern, divider, replacement = text.rpartition("=")
    try:
        if not divider:
            raise re.error("it has no '='")
        re.sub(pattern, replacement, "")
    except (re.error, IndexError) as error:
        raise typer.BadParameter(f"{text!r} is not REGEX=NEW: {error}", param_hint="--remap") from error
    return pattern, replacement


def read_options(
    subtree: str | None = None,
    optimizer: bool = False,
    array_names: str | None = None,
    remap: list[str] | None = None,
    include: list[str] | None = None,
    exclude: list[str] | None = None,
) -> "ReadOptions":
    from monitor.formats.checkpoint import ReadOptions

    return ReadOptions(
        subtree=subtree,
        optimizer=optimizer,
        array_names=tuple(name.strip() for name in array_names.split(",")) if array_names else (),
        remap=tuple(map(remap_rule, remap or ())),
        include=tuple(include or ()),
        exclude=tuple(exclude or ()),
    )
