"""The rows that a job leaves when it yields no diff: touches, duplicates, bad files and losses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.job import Failure, Job
from monitor.daemon.record.predecessors import federation_key
from monitor.naming.file_set import same_but_for_mode
from monitor.rules.problem import Problem
from monitor.store import checkpoints, diffs, federations, findings, streams
from monitor.store.checkpoints import DUPLICATE, MISSED, SOUND, SUPERSEDED
from monitor.store.database import Record
from monitor.store.findings import FindingLocation
from monitor.util.text import counted, printable


@dataclass(frozen=True, slots=True)
class JobTransaction:
    """One job inside its transaction."""

    connection: Connection
    site: str
    folder: Folder
    job: Job
    raised: list[Problem] = field(default_factory=list)

    @property
    def path(self) -> str:
        return printable(self.job.version.path)

    def stream(self) -> Record:
        """The job's own stream, made on first use."""
        place = self.job.place
        if row := streams.named(self.connection, self.site, place.stream):
            return streams.locked(self.connection, row.id)
        federation_id = None
        if place.federation:
            federation_id = federations.create(self.connection, *federation_key(self.site, self.folder, place.home)).id
        columns = {
            "folder": self.job.folder,
            "home": place.home,
            "standing": int(place.alias_rank),
            "client": place.client,
        }
        return streams.create(self.connection, self.site, place.stream, federation_id=federation_id, **columns)

    def file_columns(self) -> dict[str, Any]:
        version = self.job.version
        if not version.stats:
            return {"path": self.path, "seen_at": self.job.seen_at}
        return {
            "path": self.path,
            "seen_at": self.job.seen_at,
            "signature": version.signature,
            "version": version.to_json(),
            "size_bytes": version.size,
            "modified_at": version.modified_at,
        }

    def activity(self, stream: Record, patience: float = 0) -> dict[str, Any]:
        """The columns that say until when a stream counts as running, and until when it is in the metrics."""
        active_at = max(self.job.occurred_at, stream.active_at or 0)
        silence = max(self.folder.finished_after_hours * 3600, 2 * patience)
        return {"active_at": active_at, "quiet_at": active_at + silence, "shown_until": self.job.seen_at + silence}

    def report(self, at: FindingLocation, problems: Sequence[Problem], known: Sequence[Record] = ()) -> None:
        self.raised.extend(findings.raise_new(self.connection, at, problems, known, self.folder.rules))

    def worded(self, text: str, stream: Record, step: int | None, before: checkpoints.Position) -> str:
        """A finding's message, with where it happened and the last checkpoint that was still good."""
        unit = "round" if stream.federation_id else "step"
        where = f"{unit} {step}" if step is not None else ""
        where = f"client {stream.client}, {where}" if stream.client is not None else where
        good = checkpoints.last_good(self.connection, stream.id, before)
        last = f"Last good: {unit} {good.step} ({PurePath(good.path).name})." if good else "No earlier one was good."
        message = f"{where}: {text}. {last}" if where else f"{text}. {last}"
        return message[0].upper() + message[1:] if where else message


def touch(entry: JobTransaction, row: Record, has_snapshot: bool) -> None:
    """The same content under new times. A copy that was made of it is kept only if the row has none."""
    columns = {key: value for key, value in entry.file_columns().items() if key in ("signature", "version")}
    if entry.job.snapshot and not has_snapshot:
        columns["snapshot"] = entry.job.snapshot
        findings.settle(entry.connection, findings.holding(entry.connection, row.stream_id), ["snapshot_space"], [])
    checkpoints.change(entry.connection, row.id, **columns)


def supersede(entry: JobTransaction, row: Record) -> None:
    was = row.reason or "it had zeros where data was still to come"
    checkpoints.change(entry.connection, row.id, status=SUPERSEDED, good=False, reason=f"was {row.status}: {was}")
    findings.close_about(entry.connection, row, SUPERSEDED)
    diffs.delete(entry.connection, row.id)


def duplicate(entry: JobTransaction, original: Record, **columns: Any) -> None:
    connection = entry.connection
    home = streams.locked(connection, original.stream_id)
    place = {"stream_id": home.id, "epoch": original.epoch, "step": original.step}
    reason = f"the same weights as {original.path}"
    checkpoints.insert(connection, status=DUPLICATE, reason=reason, **place, **entry.file_columns(), **columns)
    streams.change(connection, home.id, tallies=streams.tallied(home, {DUPLICATE: 1}))
    if original.path == entry.path:
        touch(entry, original, has_snapshot=True)  # so that the file can still stand in for its snapshot
    own = streams.named(connection, entry.site, entry.job.place.stream)
    if own and own.id != home.id:
        # From here on the original's stream speaks for this file.
        streams.change(connection, own.id, due_at=None)
        known = findings.holding(connection, own.id)
        findings.settle(connection, known, {row.rule for row in known}, [])
        findings.move_on(connection, known)


def failed(entry: JobTransaction, failure: Failure, earlier: Record | None) -> bool:
    """Record a bad or lost file. False where that is no news."""
    job, connection = entry.job, entry.connection
    numbered = job.place.step is not None
    if earlier and earlier.status != SUPERSEDED:
        same_bytes = same_but_for_mode(earlier.signature, job.version.signature)
        if failure.status == MISSED and (same_bytes or numbered):
            return False
        if earlier.status in SOUND and same_bytes:
            touch(entry, earlier, has_snapshot=True)
            return False
        if earlier.status == failure.status and (same_bytes or numbered):
            checkpoints.change(connection, earlier.id, reason=printable(failure.reason), **entry.file_columns())
            return False
    stream = entry.stream()
    epoch = job.place.epoch if numbered else checkpoints.versions(connection, stream.id) + 1
    reason, step = printable(failure.reason), job.place.step
    columns = {"signature": job.version.signature, **entry.file_columns()}
    row_id = checkpoints.insert(
        connection, stream_id=stream.id, status=failure.status, reason=reason, epoch=epoch, step=step, **columns
    )
    streams.change(
        connection, stream.id, tallies=streams.tallied(stream, {failure.status: 1}), **entry.activity(stream)
    )
    verb = "was" if failure.status == MISSED else "is"
    text = f"{PurePath(entry.path).name} {verb} {failure.status}: {reason}"
    problem = Problem("bad_checkpoint", entry.worded(text, stream, step, (epoch, step or 0)), False, entry.path)
    entry.report(FindingLocation(stream.id, row_id, step, job.occurred_at), [problem])
    return True


def lost(entry: JobTransaction, stream: Record, positions: Sequence[tuple[int, int | None]], why: str) -> None:
    """Checkpoints that we never saw and know of all the same. The caller adds them to the stream's totals."""
    job = entry.job
    path = entry.path if job.place.step is None else printable(str(PurePath(job.version.path).parent))
    row_ids = [
        checkpoints.insert(
            entry.connection,
            stream_id=stream.id,
            path=path,
            status=MISSED,
            reason=why,
            epoch=epoch,
            step=step,
            seen_at=job.seen_at,
        )
        for epoch, step in positions
    ]
    epoch, step = positions[0]
    text = entry.worded(f"{counted(len(positions), 'checkpoint')} missed: {why}", stream, step, (epoch, step or 0))
    entry.report(
        FindingLocation(stream.id, row_ids[0], step, job.occurred_at), [Problem("bad_checkpoint", text, lasting=False)]
    )
