"""What the commands that read the history have in common."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monitor.cli.output import console, say
from monitor.util.text import duration, printable

if TYPE_CHECKING:
    from monitor.store.database import Database, Record

SEVERITY_STYLES = {"critical": "bold red", "warning": "yellow", "info": "cyan"}
"""The worst first."""


def storable(given: int | list[int] | None) -> int | list[int] | None:
    """A step or an ID, or several, that a database can hold."""
    if not all(0 <= number < 2**63 for number in (given if isinstance(given, list) else [given or 0])):
        raise typer.BadParameter("out of range; give a number from 0 to 2^63 - 1")
    return given


def _known_rules(names: list[str] | None) -> list[str] | None:
    if names:
        from monitor.rules.settings import Rules

        if unknown := [name for name in names if name not in Rules.model_fields]:
            raise typer.BadParameter(f"{unknown[0]!r} is no rule; the rules are {', '.join(Rules.model_fields)}")
    return names


Site = Annotated[str | None, typer.Option(metavar="NAME", help="Only this site. [default: all in the database]")]
Rule = Annotated[
    list[str] | None, typer.Option(metavar="NAME", callback=_known_rules, help="Only this rule. Repeatable.")
]


@contextmanager
def opened(config: Path | None, db: str | None, state_dir: Path | None) -> Iterator["Database"]:
    """The daemon's database. Its state folder, and the lock on that, are left alone."""
    from monitor.config.loading import load
    from monitor.store.address import parse
    from monitor.store.database import Database

    settings = load(config, {"db": db, "state_dir": state_dir})
    with closing(Database(parse(settings.database_text))) as database:
        database.require_current()
        yield database


def at_sites(sites: Sequence[str]) -> str:
    return f"{'site' if len(sites) == 1 else 'sites'} {', '.join(sites)}"


def print_findings(rows: Sequence["Record"], now: float, with_site: bool = False) -> None:
    """A line for each, and its message below: a table would leave the message a third of the width."""
    from rich.text import Text

    out = console()
    digits = max((len(str(row.finding_id)) for row in rows), default=0)
    for row in rows:
        style = SEVERITY_STYLES.get(row.severity, "") if row.resolved_at is None else "dim"
        where = f"{row.stream} at {row.site}" if with_site else row.stream
        state = f"{duration(now - row.created_at)} ago" + ("" if row.resolved_at is None else f", {row.resolution}")
        head = Text.assemble((f"{row.severity} {row.rule}", style), "  ", printable(where), "  ", (state, "dim"))
        lines = [
            line for text in (head, Text(printable(row.message))) for line in text.wrap(out, out.width - digits - 2)
        ]
        for index, line in enumerate(lines):
            line.rstrip()
            out.print(Text.assemble((f"{'' if index else row.finding_id:>{digits}}", "bold"), "  ", line))


def print_open_findings(rows: Sequence["Record"], now: float, most: int = 5) -> None:
    """Below a chart."""
    if still_open := [row for row in rows if row.resolved_at is None]:
        say()
        print_findings(still_open[-most:], now)
    if len(still_open) > most:
        say(f"... and {len(still_open) - most:,} more open findings (`ckptmon findings` lists all)", "dim")
