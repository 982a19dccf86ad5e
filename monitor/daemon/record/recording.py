"""A checkpoint that has been read, put into the history in one transaction: row, diff, findings and totals."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from monitor.daemon.reading import DiffResult
from monitor.daemon.record import entries, updates
from monitor.daemon.record.entries import JobTransaction
from monitor.diff.compare import Overall, overall
from monitor.diff.names import layer_of
from monitor.diff.results import DiffKind, DiffSummary, TensorDiff, summarize
from monitor.naming.file_set import same_but_for_mode
from monitor.naming.streams import AliasRank
from monitor.rules.problem import Problem
from monitor.rules.stream import timing
from monitor.rules.stream.judge import JUDGED, Evidence, Memory, judge
from monitor.store import checkpoints, diffs, findings, streams
from monitor.store.checkpoints import MISSED, OK, SOUND, SUPERSEDED, Position, position
from monitor.store.database import Record
from monitor.store.findings import FindingLocation
from monitor.util.text import printable

_OVERWRITTEN = "overwritten before we could take it; give each save its own name, or save less often"
_ROTATED = "gone while the daemon was down, judging by the regular steps before; keep more checkpoints"


@dataclass(frozen=True, slots=True)
class Outcome:
    reading: DiffResult
    base: Record | None
    base_lost: bool
    """The true predecessor could not be read any more."""
    completes: bool
    """It is the finished form of the file that was recorded at its path."""
    tensor_ids: Sequence[int]
    max_layers: int = 0


def record(entry: JobTransaction, outcome: Outcome, earlier: Record | None) -> tuple[str, int | None]:
    """Returns the status, and the new row's id where there is a diff."""
    reading, place, connection = outcome.reading, entry.job.place, entry.connection
    replaces = earlier is not None and (outcome.completes or _mends(entry, earlier))
    if earlier and replaces:
        entries.supersede(entry, earlier)
    identity = {"format": reading.format, "fingerprint": reading.comparison.fingerprint, "content": reading.content}
    alike = (
        checkpoints.with_weights(connection, entry.site, identity["fingerprint"] or "") if reading.fully_read else []
    )
    originals = (row for row in alike if row.standing < place.alias_rank and row.home in place.homes)
    if original := next(originals, None):
        entries.duplicate(entry, original, **identity)
        return checkpoints.DUPLICATE, None
    stream = entry.stream()
    at = _position(entry, stream, reading, earlier if replaces else None)
    saved_before = checkpoints.at_position(connection, stream.id, at) if place.step is not None else []
    if reading.fully_read and saved_before and saved_before[0].fingerprint == identity["fingerprint"]:
        entries.duplicate(entry, saved_before[0], **identity)
        return checkpoints.DUPLICATE, None
    leads = _leads(entry, stream, at, rewritten=bool(saved_before))
    return OK, _compared(entry, outcome, stream, at, leads, alike, identity)


def _mends(entry: JobTransaction, earlier: Record) -> bool:
    if earlier.status == MISSED and entry.job.place.step is None:
        return same_but_for_mode(earlier.signature, entry.job.version.signature)  # else a version really was lost
    return earlier.status not in (*SOUND, SUPERSEDED)


def _position(entry: JobTransaction, stream: Record, reading: DiffResult, replaced: Record | None) -> Position:
    place = entry.job.place
    if place.step is not None:
        return place.epoch, place.step
    versions = checkpoints.versions(entry.connection, stream.id)
    number = versions + entry.job.overwritten + (0 if replaced and replaced.epoch == versions else 1)
    return number, number if reading.step is None else reading.step


def _leads(entry: JobTransaction, stream: Record, at: Position, rewritten: bool) -> bool:
    """Whether this is the run's present, and not an older step that has come late."""
    head = checkpoints.by_id(entry.connection, stream.head_id)
    if head is None or rewritten or at >= position(head):
        return True
    # Two fresh saves running below the head are a resumed run.
    last = checkpoints.by_id(entry.connection, stream.last_id) or head
    return position(last) < at and head.modified_at < last.modified_at <= entry.job.version.modified_at


def _compared(
    entry: JobTransaction,
    outcome: Outcome,
    stream: Record,
    at: Position,
    leads: bool,
    alike: list[Record],
    identity: dict[str, Any],
) -> int:
    connection, job, reading, base = entry.connection, entry.job, outcome.reading, outcome.base
    tensors, step = reading.comparison.diffs, at[1]
    memory = Memory.from_bytes(stream.memory) if leads else Memory()
    shadowed = _originals(entry)
    same = bool(base and reading.fully_read and base.fingerprint == identity["fingerprint"])
    earlier_alike = (row for row in alike if row.stream_id == stream.id and row.epoch <= at[0] and position(row) < at)
    same_as = next((f"step {row.step}" for row in earlier_alike if row.step != step), None)
    evidence = Evidence(tensors, base is not None, is_client=stream.client is not None)
    if shadowed is None and not evidence.is_client:
        span = _span(entry, reading, base, at, memory) if leads else None
        repeats = base.repeats + 1 if base and same else 0
        evidence = replace(evidence, span=span, repeats=repeats, same_as=None if same else same_as)
    problems, remembered = judge(evidence, memory, entry.folder.rules)
    problems = [problem for problem in problems if entry.folder.rules.named(problem.rule).enabled]

    missed = _count_losses(entry, reading, stream, at, memory) if leads else 0
    row_id = checkpoints.insert(
        connection,
        stream_id=stream.id,
        status=OK,
        reason=_caveat(entry, outcome),
        epoch=at[0],
        step=step,
        snapshot=job.snapshot,
        repeats=evidence.repeats,
        good=not (problems or evidence.repeats),
        hollow=reading.has_holes or any(problem.rule == "zeroed" and problem.worsened for problem in problems),
        **identity,
        **entry.file_columns(),
    )
    summary, whole = write_diff(entry, outcome, stream, row_id)
    _report(
        entry,
        FindingLocation(stream.id, row_id, step, job.occurred_at),
        stream,
        at,
        problems,
        leads,
        alike,
        shadowed or [],
    )
    if stream.federation_id:
        updates.store(entry, outcome.reading, base, stream, row_id, step, problems)

    kinds = {kind.value: getattr(summary, kind) for kind in DiffKind}
    columns: dict[str, Any] = {"last_id": row_id, "tallies": streams.tallied(stream, {OK: 1, MISSED: missed, **kinds})}
    remembered = remembered.after_save(job.version.modified_at, step)
    patience = timing.patience(remembered.times, entry.folder.rules.overdue)
    columns |= entry.activity(stream, patience or 0)
    if leads:
        latest = {
            "step": step,
            "at": job.occurred_at,
            "kinds": kinds,
            "changed_elements": summary.total_changed_elements,
        }
        latest |= {
            "layers": _layers(tensors, outcome.max_layers),
            "gates": stream.latest.get("gates", {}),
            **asdict(whole),
        }
        expected = patience is not None and shadowed is None and not evidence.is_client
        due_at = columns["active_at"] + patience if expected else None
        columns |= {"head_id": row_id, "memory": remembered.to_bytes(), "latest": latest, "due_at": due_at}
    streams.change(connection, stream.id, **columns)
    return row_id


def write_diff(entry: JobTransaction, outcome: Outcome, stream: Record, row_id: int) -> tuple[DiffSummary, Overall]:
    tensors, base = outcome.reading.comparison.diffs, outcome.base
    summary, whole = summarize(tensors), overall(tensors)
    links = {"stream_id": stream.id, "old_id": base.id if base else None, "new_id": row_id, "created_at": time.time()}
    diffs.insert(entry.connection, links, summary, whole, tensors, outcome.tensor_ids)
    return summary, whole


def compared_late(entry: JobTransaction, outcome: Outcome, row: Record) -> None:
    """A client's global model has come at last: its diff against nothing gives way to its update."""
    stream = streams.locked(entry.connection, row.stream_id)
    diffs.delete(entry.connection, row.id)
    write_diff(entry, outcome, stream, row.id)
    checkpoints.change(entry.connection, row.id, reason=None)
    evidence = Evidence(outcome.reading.comparison.diffs, has_base=True, is_client=True)
    problems, _ = judge(evidence, Memory(), entry.folder.rules)
    at = FindingLocation(stream.id, row.id, row.step, entry.job.occurred_at)
    _report(entry, at, stream, position(row), [p for p in problems if p.rule != "non_finite"], False, [], [])
    updates.store(entry, outcome.reading, outcome.base, stream, row.id, row.step, problems)


def _originals(entry: JobTransaction) -> list[int] | None:
    """The streams that `best`, or a `last` beside a numbered run, mirrors. Those two have no rhythm to judge."""
    place = entry.job.place
    if place.alias_rank < AliasRank.LAST:
        return None
    beside = streams.originals_beside(entry.connection, entry.site, place.homes, int(place.alias_rank))
    return beside if beside or place.alias_rank == AliasRank.BEST else None


def _span(
    entry: JobTransaction, reading: DiffResult, base: Record | None, at: Position, memory: Memory
) -> float | None:
    if base is None or at[1] <= base.step:
        return None
    span = float(at[1] - base.step)
    if entry.job.place.step is None and reading.step is None and (usual := timing.usual_interval(memory.times)):
        # A count of versions says nothing of the training between them; the clock may.
        return max(span, (entry.job.version.modified_at - base.modified_at) / usual)
    return span


def _caveat(entry: JobTransaction, outcome: Outcome) -> str | None:
    if outcome.base_lost:
        instead = "an earlier one" if outcome.base else "nothing"
        return f"its predecessor could not be read any more; compared with {instead}"
    if entry.job.place.client is not None and outcome.base is None:
        return "the global model that it started from has not been seen"
    return None


def _count_losses(entry: JobTransaction, reading: DiffResult, stream: Record, at: Position, memory: Memory) -> int:
    job, (epoch, step) = entry.job, at
    lost: list[tuple[int, int | None]] = [(epoch - back, None) for back in range(job.overwritten, 0, -1)]
    # Trainers delete the oldest first: while the last one that we saw is there, no later one has rotated away.
    if job.after_downtime and reading.base_gone and job.place.alias_rank < AliasRank.LAST and stream.client is None:
        skipped = timing.skipped_steps(memory.steps, step)
        taken = checkpoints.steps_taken(entry.connection, stream.id, skipped[0], step) if skipped else ()
        lost += [(epoch, number) for number in skipped if number not in taken]
    if lost:
        entries.lost(entry, stream, lost, _OVERWRITTEN if job.overwritten else _ROTATED)
    return len(lost)


def _report(
    entry: JobTransaction,
    at: FindingLocation,
    stream: Record,
    place: Position,
    problems: list[Problem],
    leads: bool,
    alike: list[Record],
    mirrored: list[int],
) -> None:
    connection, job = entry.connection, entry.job
    known = findings.holding(connection, stream.id)
    if leads:
        findings.settle(connection, known, JUDGED, problems)
        findings.move_on(connection, known)
    if job.snapshot:
        findings.settle(connection, known, ["snapshot_space"], [])
    if problems:
        # A copy that came before its original has already raised the alarm.
        copies = [
            row
            for row in alike
            if row.standing > stream.standing and stream.home in (row.home, row.home.rpartition("/")[0])
        ]
        told = findings.already_told(
            connection, [*mirrored, *(row.stream_id for row in copies)], [row.id for row in copies]
        )
        problems = [
            replace(p, message=entry.worded(p.message, stream, at.step, place)) for p in problems if p.rule not in told
        ]
    if job.no_room:
        message = (
            f"No room for a snapshot of step {at.step}: {job.no_room}. Until there is, a checkpoint that is deleted or "
            "overwritten cannot be compared with. Free some of the state folder's disk, or raise snapshots.budget."
        )
        problems = [*problems, Problem("snapshot_space", message)]
    entry.report(at, problems, known)


def _layers(tensors: Sequence[TensorDiff], most: int) -> dict[str, float]:
    """The relative change of the layers that moved most."""
    layers: defaultdict[str, list[TensorDiff]] = defaultdict(list)
    for diff in tensors if most else ():
        layers[printable(layer_of(diff.name))].append(diff)
    changes = {name: overall(members).relative_change for name, members in layers.items()}
    known = {name: change for name, change in changes.items() if change is not None and math.isfinite(change)}
    return dict(sorted(known.items(), key=lambda item: -item[1])[:most])
