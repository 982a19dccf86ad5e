"""`ckptmon doctor`, `replay` and `discover`, which look and change nothing."""

from collections import defaultdict
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monitor.cli import options, output
from monitor.cli.output import console, print_json, print_table, progress_bar, say
from monitor.util.process import loading_libraries
from monitor.util.text import counted, printable, some_of

if TYPE_CHECKING:
    from monitor.reports.doctor import Diagnosis, RunDiagnosis
    from monitor.reports.records import Finding
    from monitor.reports.replay import Replay

_MOST_FINDINGS = 10
_FailOn = Annotated[
    options.Severity,
    typer.Option(metavar="SEVERITY", case_sensitive=False, help="Exit with 1 from this severity on."),
]


def doctor(
    path: Annotated[
        str, typer.Argument(help="A folder with checkpoints, one checkpoint, or a URL.", show_default=False)
    ],
    base: Annotated[
        str | None, typer.Option(metavar="PATH", help="The model that the run was meant to start from, or hf://NAME.")
    ] = None,
    fail_on: _FailOn = options.Severity.WARNING,
    as_json: options.Json = False,
    config: options.Config = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Judge the runs under a folder once, and say what went wrong. It keeps no state.

    Exits with 0 if there was no warning, with 1 if one was raised (also if it has passed since), and with 2 if no
    checkpoint was found or the command was wrong. Read the "Not checked" lines in any case.

    The JSON has `streams`, each with `state`, `findings`, `last_good` and `not_checked`, and all `findings` in one
    list.
    """
    from monitor.readers.pool import ReaderPool

    with closing(ReaderPool()) as readers:
        readers.start_ahead()  # its process loads its libraries while we load ours
        with loading_libraries():
            from monitor.config.loading import load
            from monitor.reports.doctor import diagnose
            from monitor.reports.findings import SEVERITIES
            from monitor.reports.records import as_json as json_of

        settings = load(config, {"threads": threads, "scheduler": scheduler, "base": base}, [path])
        with progress_bar("Reading checkpoints") as progress:
            diagnosis = diagnose(settings, readers, progress)
    if as_json:
        print_json(json_of(diagnosis))
    else:
        _print_diagnosis(diagnosis)
    if any(SEVERITIES.index(each.severity) <= SEVERITIES.index(fail_on) for each in diagnosis.findings):
        raise typer.Exit(1)


def _print_diagnosis(diagnosis: "Diagnosis") -> None:
    if diagnosis.not_checked:
        say("Not all that looks like a checkpoint here was compared.", "bold yellow")
        for reason in diagnosis.not_checked:
            _print_line("Not checked", reason, "yellow")
        say()
    for run in diagnosis.streams:
        if run.client is None or run.findings or run.not_checked:
            _print_run(run, is_all=not diagnosis.not_checked)
            say()
    total, compared = len(diagnosis.streams), sum(run.was_compared for run in diagnosis.streams)
    if troubled := sum(run.has_trouble for run in diagnosis.streams):
        say(f"Trouble in {troubled:,} of {counted(total, 'stream')}.", "bold")
    elif compared == total and not diagnosis.not_checked:
        say(f"No trouble found in {counted(total, 'stream')}.", "bold")
    else:
        say(
            f"No warning in what was checked; saves were compared in {compared:,} of {counted(total, 'stream')}.",
            "bold",
        )


def _print_run(run: "RunDiagnosis", is_all: bool) -> None:
    last = "" if run.step is None else f", up to step {run.step}"
    say(f"{run.stream}: {counted(run.checkpoints, 'checkpoint')} read{last}", "bold")
    # Notes give way to trouble, and later trouble to where it began.
    shown = sorted(run.findings, key=lambda each: not each.is_trouble)[:_MOST_FINDINGS]
    for finding in shown:
        _print_finding(finding, ending=" It has passed since." if finding.resolution == "passed" else "")
    if len(run.findings) > len(shown):
        say(f"  ... and {len(run.findings) - len(shown):,} more (--json lists all)", "dim")
    if run.reason:
        _print_line(run.state, run.reason, "yellow")
    if not run.has_trouble:
        if not run.was_compared:
            say("  No warning from what one checkpoint can show.")
        else:
            say("  No trouble found." if is_all else "  No warning about these.", "green")
    elif run.client is None and run.last_good:
        say(f"  Resume from step {run.last_good.step}:", "bold")
        console().print(f"    {printable(run.last_good.path)}", soft_wrap=True, markup=False, highlight=False)
    elif run.client is None:
        say("  None of its checkpoints is good to resume from.", "bold")
    for reason in run.not_checked:
        _print_line("Not checked", reason, "dim")


def replay(
    streams: Annotated[list[str] | None, typer.Argument(metavar="[STREAM]...", help=options.STREAM_HELP)] = None,
    site: options.Site = None,
    as_json: options.Json = False,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Judge the stored evidence again, with these settings, and say what would differ. It changes nothing."""
    from monitor.config.loading import load
    from monitor.reports import lookup, records
    from monitor.reports.replay import replayed

    settings = load(config, {"db": db, "state_dir": state_dir})
    with options.opened(config, db, state_dir) as database, database.reading() as connection:
        known = lookup.streams_at(connection, site)
        named = {
            stream_id for name in streams or () for each in lookup.find(known, name) for stream_id in each.stream_ids
        }
        found = replayed(connection, [row for row in known if not streams or row.id in named], settings)
    if as_json:
        print_json(records.as_json(found))
    else:
        _print_replay(found)


def _print_replay(found: "Replay") -> None:
    for reason in found.not_judged:
        _print_line("Not judged", reason, "yellow")
    differences = [("Would be raised", row) for row in found.added] + [
        ("Would not be raised", row) for row in found.removed
    ]
    differences += [pair for each in found.changed for pair in (("Was", each.stored), ("Would be", each.replayed))]
    for run in found.streams:
        own = [(label, row) for label, row in differences if (row.site, row.stream) == (run.site, run.stream)]
        verdicts = (run.stored_state, run.stored_last_good_step), (run.state, run.last_good_step)
        if own or verdicts[0] != verdicts[1]:
            say(run.stream, "bold")
        for label, row in own:
            _print_finding(row, f"{label}: ")
        if verdicts[0] != verdicts[1]:
            was, would = (f"{state}, last good {'none' if step is None else step}" for state, step in verdicts)
            _print_line("Verdict", f"{was}; would be {would}.", "bold")
    judged = f"Judged {counted(sum(run.checkpoints for run in found.streams), 'checkpoint')} again"
    counts = f"{len(found.added):,} new, {len(found.removed):,} gone, {len(found.changed):,} changed"
    say(f"{judged}: {counts}." if differences else f"{judged}: the findings are the same.", "bold")


def _print_finding(row: "Finding", label: str = "", ending: str = "") -> None:
    _print_line(f"{label}{row.severity} {row.rule}", row.message + ending, output.SEVERITY_STYLES[row.severity])


def _print_line(label: str, text: str, style: str) -> None:
    from rich.text import Text

    from monitor.cli.output import wrapped

    out = console()
    for index, line in enumerate(wrapped(Text.assemble((f"{label}: ", style), printable(text)), out.width - 4)):
        out.print(Text.assemble("    " if index else "  ", line), soft_wrap=True)


# `ckptmon discover`.

_SHOWN = 12


def discover(
    path: Annotated[str, typer.Argument(help="The folder that `run` would watch.")],
    config: options.Config = None,
    everything: Annotated[bool, typer.Option("--all", help="List every checkpoint and every skipped file.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show how a folder's files would be grouped and ordered. Changes nothing."""
    from monitor.config.loading import load
    from monitor.reports.discovery import survey_folder

    settings = load(config, paths=[path])
    found = survey_folder(settings.watch[0], settings.state_dir)
    if as_json:
        print_json(found)
        return
    for stream in found["streams"]:
        _print_stream(stream, everything)
    if not found["streams"]:
        say("No checkpoints here that can be read." if found["unread"] else "No checkpoints here.", "bold")
    for run in found["unread"]:
        say(f"Not read: {run['stream']} ({counted(len(run['paths']), 'checkpoint')}, {run['format']})", "bold")
        say(f"  To have it monitored, {run['remedy']}.")
        for path in run["paths"] if everything else ():
            say(f"  {path}")
    by_reason = defaultdict(list)
    for item in found["skipped"]:
        by_reason[item["reason"]].append(item["path"])
    for reason, paths in by_reason.items():
        say(f"Skipped: {reason}", "bold")
        for line in (
            paths if everything or len(paths) <= _SHOWN else [*paths[:_SHOWN], some_of(paths[_SHOWN:], 0).strip()]
        ):
            say(f"  {line}")


def _print_stream(stream: dict[str, Any], everything: bool) -> None:
    role = f", client {stream['client']}" if stream["client"] else ", global model" if stream["federation"] else ""
    say(f"{stream['stream']} ({counted(len(stream['checkpoints']), 'checkpoint')}{role})", "bold")
    rows = [("-" if c["step"] is None else str(c["step"]), c["path"], c["note"] or "") for c in stream["checkpoints"]]
    if not everything and len(rows) > _SHOWN:
        rows[_SHOWN // 2 : -_SHOWN // 2] = [("", f"... {len(rows) - _SHOWN:,} more (--all lists them)", "")]
    width = 3 if any(row[2] for row in rows) else 2
    print_table((">Step", "Checkpoint", "Note")[:width], [row[:width] for row in rows])
    say()
