"""`ckptmon demo`."""

import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monitor.cli import options
from monitor.cli.history import print_subject
from monitor.cli.output import print_json, progress_bar, say

if TYPE_CHECKING:
    from monitor.demo.run import Stage

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Keep the demo's folder, to try other commands on.")] = False,
    as_json: options.Json = False,
) -> None:
    """See the daemon name the bad client of a small federation."""
    from monitor.demo.run import Stage, perform
    from monitor.demo.simulation import DEMO, DEMO_ROUNDS

    if not as_json:
        say(f"{DEMO.clients} clients train a small network for {DEMO_ROUNDS} rounds, and one of them turns bad.")
        say("The daemon sees only the weights that they save.")
        say()
    with _folder(keep) as folder:
        stage = Stage(folder)
        with progress_bar("Training and watching") as progress:
            accuracies = perform(stage, progress)
        found = _report(stage, accuracies, keep, as_json)
    raise typer.Exit(0 if found else 1)


def _turn_deaf() -> None:
    """An impatient Ctrl-C must not cut the cleaning up short."""
    for ending in _ENDINGS:
        signal.signal(ending, signal.SIG_IGN)


def _leave(number: int, _: object) -> None:
    _turn_deaf()
    sys.exit(128 + number)


@contextmanager
def _folder(keep: bool) -> Iterator[Path]:
    for ending in _ENDINGS:
        signal.signal(ending, _leave)
    folder = Path(tempfile.mkdtemp(prefix="ckptmon-demo-"))
    try:
        yield folder
    except BaseException:
        if keep:
            print(f"The demo's folder is kept: {folder}", file=sys.stderr)
        raise
    finally:
        _turn_deaf()
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


def _report(stage: "Stage", accuracies: list[float], keep: bool, as_json: bool) -> bool:
    """Whether the history names the client that did turn bad."""
    from monitor.demo.simulation import DEMO_FAULT as FAULT
    from monitor.reports import lookup
    from monitor.reports import queries as reports
    from monitor.reports.timelines import Steps, Tensors
    from monitor.store import address
    from monitor.store.database import Database

    with closing(Database(address.parse(str(stage.database)))) as database, database.reading() as connection:
        (federation,) = lookup.federations_of(lookup.streams_at(connection, None))
        findings = reports.findings(connection, federation.stream_ids)
        if not as_json:
            print_subject(connection, federation, Steps(), Tensors(), top=0)
    named = {row.client: row.step for row in reversed(findings) if row.client is not None}
    if as_json:
        print_json(
            {
                "named": sorted(named),
                "fault": {"client": FAULT.client, "kind": FAULT.kind, "round": FAULT.start},
                "findings": [reports.finding_fields(row) for row in findings],
                "accuracies": accuracies,
                "folder": str(stage.folder) if keep else None,
            }
        )
        return FAULT.client in named
    verdict = ", ".join(f"{client} in round {number}" for client, number in sorted(named.items())) or "no client"
    say()
    say(f"ckptmon named {verdict}.", "bold")
    say(f"In truth, {FAULT.client} reversed its updates from round {FAULT.start} on.")
    say(f"The model's accuracy was {accuracies[FAULT.start - 1]:.0%} before that, and {accuracies[-1]:.0%} at the end.")
    if keep:
        say()
        say("Try these, and delete the folder when you are done:")
        for command in ("status", "findings", f"history {FAULT.client}"):
            print(f"  ckptmon {command} --db {shlex.quote(str(stage.database))}")  # unfolded, so that it pastes
    else:
        say("With --keep, the files and the history stay for you to explore.", "dim")
    return FAULT.client in named
