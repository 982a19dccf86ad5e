"""The way of a save into the history: ask for it to be read, judge it, and write its rows. Start at `record`."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sqlalchemy import Connection

from monitor.config.settings import Folder, FolderSettings
from monitor.diff.compare import ExecutionOptions
from monitor.diff.results import DiffKind
from monitor.diff.table import DiffTable
from monitor.evidence import Evidence, OptimizerStatus, SaveFacts
from monitor.history import declarations, reconcile, unjudged, updates
from monitor.history.classify import Classification, Diffed, Kind, Reading, Relatives, classify
from monitor.history.job import Failure, Job
from monitor.history.transaction import JobTransaction, Predecessors, find_relatives, tallied
from monitor.history.upkeep import save_times
from monitor.history.verdict import OPTIMIZER_OFF
from monitor.readers.reading import DiffRequest, Rest, RestResult, Target
from monitor.rules.daemon import KEPT_SAVES, overdue_after, usual_interval
from monitor.rules.rule import Problem
from monitor.rules.stream.judge import StreamState, judge
from monitor.rules.stream.optimizer import judge_optimizer, remembering
from monitor.saves.streams import AliasRank
from monitor.store import checkpoints, diffs, findings, follow_ups, streams
from monitor.store.database import summaries_only
from monitor.store.diffs import Case
from monitor.store.rows import CheckpointRow, FindingRow, Latest, Position, Source, Status, StreamRow
from monitor.util import logs
from monitor.util.text import printable

_MOST_MIRRORED = 20
_MOST_EPOCHS_SKIPPED = 1000

# What to read.


def rest_of(folder: Folder, previous: SaveFacts | None, step: int | None, is_first: bool, wait_seconds: float) -> Rest:
    """All of a save but its weights. A part that is absent or damaged is awaited until it has rested for so long."""
    base = folder.base if is_first else None
    return Rest(previous, folder.check_optimizer, _has_optimizer(previous), wait_seconds, base=base, step=step)


def request_for(
    job: Job,
    folder: Folder,
    before: Predecessors,
    new: Target,
    bases: tuple[Target, ...],
    execution: ExecutionOptions,
    wait_seconds: float | None,
) -> DiffRequest:
    """It asks only for the weights without `wait_seconds`, and in a federation, whose optimizers never last."""
    in_federation = job.position.federation is not None
    rest = None
    if wait_seconds is not None and not in_federation:
        rest = rest_of(folder, before.last.facts, job.position.step, not bases, wait_seconds)
        rest = replace(rest, is_alone=not (job.has_companions or rest.expects_optimizer))
    follows_head = bool(bases) and before.stream is not None and before.bases[0].id == before.stream.head_id
    sketches = before.last.update_sketches if follows_head else None
    return DiffRequest(new, bases, folder.threshold, execution, in_federation, before.deltas, rest, sketches)


def _has_optimizer(facts: SaveFacts | None) -> bool:
    return bool(facts and facts.optimizer and facts.optimizer.status is OptimizerStatus.CHECKED)


# Recording what was read.


@dataclass(frozen=True, slots=True)
class Outcome:
    found: Classification
    stream: StreamRow | None = None
    row: CheckpointRow | None = None
    """The new row of a save that was judged."""


def record(
    tx: JobTransaction,
    reading: Reading,
    before: Predecessors,
    *,
    run_is_starting: bool = False,
    has_copy: Callable[[CheckpointRow], bool] = lambda row: False,
    max_layers: int = 0,
) -> Outcome | None:
    """Write what a file has turned out to be. None if it must be read again, as its predecessors are others now."""
    relatives = find_relatives(tx, reading, before, run_is_starting)
    if not _is_current(before, relatives):
        return None
    found = classify(tx.job, reading, relatives)
    for bad in found.supersedes:
        unjudged.supersede(tx, bad)
    match found.kind, found.row, reading:
        case Kind.NEW | Kind.LATE, _, Diffed() as diffed:
            return _judge_and_commit(tx, diffed, found, relatives, before, max_layers)
        case Kind.UNCHANGED, row, _ if row:
            unjudged.refresh(tx, row, reading if isinstance(reading, Failure) else None, has_copy(row))
        case Kind.COMPLETES, row, _ if row:
            unjudged.supersede(tx, row)
            return None
        case Kind.DUPLICATE, row, Diffed(result) if row:
            unjudged.record_duplicate(tx, result, row, relatives.stream)
        case Kind.BAD, _, Failure() as failure:
            unjudged.record_failure(tx, failure, found.position, before.recent)
    return Outcome(found)


def _is_current(predecessors: Predecessors, relatives: Relatives) -> bool:
    """False if the rows changed during the diff: by a restore, or by a second daemon on the same site and folder."""
    before, now = predecessors.at_path, relatives.at_path
    same_row = (before and (before.id, before.status)) == (now and (now.id, now.status))
    return same_row and (predecessors.stream is None or relatives.stream is not None)


def judge_case(case: Case, state: StreamState, settings: FolderSettings) -> tuple[list[Problem], StreamState]:
    """A save's problems, and the state for the next. The daemon, `doctor` and `replay` all come here."""
    tensors, rules = settings.tensors, settings.rules
    problems, state = judge(
        case.evidence, state, rules, frozen=tensors.frozen, trainable=tensors.trainable, meant=case.meant
    )
    if case.stops_short and rules.bad_checkpoint.enabled and all(each.rule != "bad_checkpoint" for each in problems):
        problems = [*problems, Problem("bad_checkpoint", case.stops_short, lasting=False, damages=True)]
    return problems, state


def keeps_state(case: Case) -> bool:
    """Whether the save is judged from what the rules keep, and adds to that. Other saves are judged on their own."""
    return case.is_current and not case.evidence.is_client


def _judge_and_commit(
    tx: JobTransaction,
    diffed: Diffed,
    found: Classification,
    relatives: Relatives,
    before: Predecessors,
    max_layers: int,
) -> Outcome:
    connection, result, recent, folder = tx.connection, diffed.result, before.recent, tx.folder
    # Superseding a row has changed the stream's.
    stream = relatives.stream if relatives.stream and not found.supersedes else tx.stream()
    mirrors, table, is_whole = _mirrored_streams(tx), result.comparison.diffs, not result.is_pending
    is_regular = mirrors is None and stream.client is None  # so the rules about time and pace apply
    case = _case(tx, stream, diffed, found, relatives, before, mirrors)
    state = _state_before(connection, stream, before.last) if keeps_state(case) else StreamState()
    problems, state = judge_case(case, state, folder)
    if stream.federation_id:
        problems = updates.attributable(connection, folder, table, stream, found.position[1], problems)

    if case.is_current and is_regular:
        stream = unjudged.record_gap(tx, stream, found.position, recent, result.trainer_deletes)
    row = replace(
        tx.new_row(stream, Status.OK, *found.position),
        reason=_caveat(tx, diffed),
        format=result.format,
        snapshot=tx.job.snapshot,
        fingerprint=result.comparison.fingerprint,
        content=result.content,
        repeats=case.evidence.repeats,
        maybe_unfinished=bool(tx.job.hole_bytes) or any(each.rule == "zeroed" and each.worsened for each in problems),
        attempt=attempt_of(case.is_current, found.position, relatives.head, problems),
        unread_tensors=result.unread_tensors,
    )
    row = reconcile.with_standing(_with_facts(row, result.facts), problems, folder.rules, is_whole)
    row = replace(row, id=checkpoints.insert(connection, row))
    old_id = diffed.base.id if diffed.base else None
    diffs.insert(
        connection, stream_id=stream.id, old_id=old_id, new_id=row.id, created_at=tx.now, table=table, case=case
    )

    copies = unjudged.earlier_copies(stream, relatives.same_weights)
    announced = [finding for copy in copies for finding in unjudged.adopt_copy(tx, copy.row, row)]
    stream, raised = reconcile.settle(
        connection, stream, row, case, problems, folder.rules, tx.now, is_whole=is_whole, announced=announced
    )
    tx.raised.extend(raised)
    if stream.federation_id:
        updates.store(tx, result, diffed.base, stream, row.id, found.position[1], problems)

    times = save_times([row, *(recent if stream.client is None else ())])
    patience = overdue_after(times[-KEPT_SAVES:], folder.rules.overdue)
    stream = tallied(stream, {Status.OK: 1, Status.DUPLICATE: len(copies), **kind_counts(table)})
    stream = replace(tx.active(stream, patience or 0), last_id=row.id)
    if not case.is_current:
        streams.save(connection, stream)
        return Outcome(found, stream, row)
    due_at = (stream.active_at or 0) + patience if patience and is_regular else None
    latest = latest_figures(table, row, tx.job.occurred_at, stream.latest, max_layers)
    latest |= Latest(summary_only=True) if summaries_only(connection) else Latest()
    stream, facts = replace(stream, head_id=row.id, latest=latest, due_at=due_at, completed=None), None
    if not stream.federation_id:
        stream = _with_progress(stream, folder, result.facts, is_whole)
        facts = _kept_for_next(result.facts, before.last.facts) if is_whole else None
    _keep_originals_alive(tx, mirrors or ())
    kept, sketches = (state.to_bytes(), result.update_sketches) if keeps_state(case) else (None, None)
    streams.advance(connection, stream, kept, sketches, facts)
    return Outcome(found, stream, row)


def _state_before(connection: Connection, stream: StreamRow, last: streams.LastSave) -> StreamState:
    state = StreamState.from_bytes(streams.rule_state(connection, stream.id))
    if last.is_from_release and last.facts and last.facts.optimizer:
        return remembering(state, last.facts.optimizer, last.facts.trainer_step)
    return state


def _case(
    tx: JobTransaction,
    stream: StreamRow,
    diffed: Diffed,
    found: Classification,
    relatives: Relatives,
    before: Predecessors,
    mirrors: list[StreamRow] | None,
) -> Case:
    result, base, is_new = diffed.result, diffed.base, found.kind is Kind.NEW
    is_regular = mirrors is None and stream.client is None
    is_repeat = base is not None and result.fully_hashed and base.fingerprint == result.comparison.fingerprint
    evidence = Evidence(
        result.comparison.diffs,
        has_base=base is not None,
        step=found.position[1],
        serial=stream.tallies.get(Status.OK, 0) + 1,
        span=training_span(tx.job, result.step, found.position, base, before.recent) if is_regular and is_new else None,
        repeats=base.repeats + 1 if base and is_repeat and is_regular else 0,
        same_as=_same_as(stream, found.position, relatives) if is_regular and not is_repeat else None,
        is_client=stream.client is not None,
        replicas=result.replicas,
        weight_sketch=result.comparison.weight_sketch,
        facts=result.facts,
    )
    return Case(
        evidence,
        tx.job.occurred_at,
        is_current=is_new,
        meant=is_new and declarations.is_expected(tx.connection, stream, evidence.step),
        mirrors=None if mirrors is None else [each.id for each in mirrors],
        stops_short=tx.job.stops_short or (None if result.is_pending else _shortfall(result.facts, before.last.facts)),
    )


def _shortfall(facts: SaveFacts, previous: SaveFacts | None) -> str | None:
    """Why a save is not whole. State that we never could read is only not checked, or no save would ever be good."""
    report = facts.optimizer
    if report and report.status is OptimizerStatus.UNREADABLE and _has_optimizer(previous):
        return printable(f"its optimizer state cannot be read ({report.reason}), though the earlier saves' could")
    return facts.lacks


def _with_facts(row: CheckpointRow, facts: SaveFacts) -> CheckpointRow:
    """SQLite would store NaN as null and Postgres as the greatest number, so neither gets it."""
    if facts.optimizer and facts.optimizer.status is OptimizerStatus.UNREADABLE:
        logs.event(
            "optimizer_unread", logging.WARNING, path=facts.optimizer.path or row.path, reason=facts.optimizer.reason
        )
    norms = (entry.gradient_norm for entry in reversed(facts.log) if entry.gradient_norm is not None)
    figures = facts.loss, facts.learning_rate, next(norms, None), facts.loss_scale
    counts = facts.trainer_step, facts.optimizer.step_count if facts.optimizer else None, facts.scheduler_step
    loss, rate, norm, scale = (each if each is not None and math.isfinite(each) else None for each in figures)
    trainer, optimizer, scheduler = (each if each is not None and abs(each) < 2**63 else None for each in counts)
    row = replace(row, loss=loss, learning_rate=rate, gradient_norm=norm, loss_scale=scale)
    return replace(row, trainer_step=trainer, optimizer_step=optimizer, scheduler_step=scheduler)


def _with_progress(stream: StreamRow, folder: Folder, facts: SaveFacts, is_whole: bool) -> StreamRow:
    """The stream with what its current save says: how the check of its optimizer went, and whether the run is over."""
    status = facts.optimizer.status if facts.optimizer else OptimizerStatus.ABSENT
    said = OptimizerStatus.PENDING if not is_whole else status if folder.check_optimizer else OPTIMIZER_OFF
    stream = replace(stream, latest=stream.latest | Latest(optimizer=str(said)))
    return replace(stream, completed=True, due_at=None) if facts.finished else stream


def _kept_for_next(facts: SaveFacts, previous: SaveFacts | None) -> SaveFacts:
    """Optimizer state that could not be checked leaves the last that was to compare with."""
    is_known = facts.optimizer and facts.optimizer.status in (OptimizerStatus.CHECKED, OptimizerStatus.ABSENT)
    return facts if is_known or not previous else replace(facts, optimizer=previous.optimizer)


# The rest of a save whose weights have been recorded.


@dataclass(frozen=True, slots=True)
class Awaited:
    row: CheckpointRow
    case: Case | None
    """None where its evidence was not stored."""
    previous: SaveFacts | None
    has_base: bool

    @property
    def table(self) -> DiffTable:
        return self.case.evidence.table if self.case else DiffTable.of(())


def awaited(connection: Connection, row: CheckpointRow) -> Awaited:
    base_id = diffs.base_of(connection, row.id)
    last, stream = streams.last_save(connection, row.stream_id), streams.by_id(connection, row.stream_id)
    if last.is_from_release or (stream.head_id == row.id and stream.latest.get("optimizer") == OptimizerStatus.PENDING):
        previous = last.facts
    else:  # the stream has kept this save's facts, or a later one's
        previous = base.evidence.facts if (base := diffs.case_of(connection, base_id)) else None
    return Awaited(row, diffs.case_of(connection, row.id), previous, base_id is not None)


def complete(
    connection: Connection, folder: Folder, save: Awaited, rest: RestResult, stops_short: str | None, now: float
) -> list[FindingRow]:
    """Judge a save again now that it is whole, in place of its first judgement. Returns the new findings."""
    stream, facts, rules = streams.locked(connection, save.row.stream_id), rest.facts, folder.rules
    row = checkpoints.by_id(connection, save.row.id)
    if row is None or not row.is_ok:
        return []
    stops_short, case = stops_short or _shortfall(facts, save.previous), save.case
    was_pending = stream.latest.get("optimizer") == OptimizerStatus.PENDING or row.doubted is None
    if case and not was_pending and facts in (case.evidence.facts, SaveFacts()) and stops_short == case.stops_short:
        return []  # nothing has come, or the save is gone
    row, is_head = _with_facts(row, facts), stream.head_id == row.id
    if case:
        case = replace(case, evidence=replace(case.evidence, table=rest.table, facts=facts), stops_short=stops_short)
        diffs.rewrite(connection, row.id, case)
    if is_head:
        stream = _with_progress(stream, folder, facts, is_whole=True)
        streams.save_facts(connection, stream.id, _kept_for_next(facts, save.previous))
    if is_head and facts.finished:
        reconcile.close_rule(connection, stream.id, "overdue", now)
    if not (case and is_head):
        return _complete_alone(connection, folder, stream, row, facts, save, stops_short, now)
    before = streams.rule_state_before(connection, stream.id)
    problems, state = judge_case(case, StreamState.from_bytes(before), folder)
    streams.save_rule_states(connection, stream.id, state.to_bytes(), before)
    judged = row if follow_ups.has_failed_a_gate(connection, row.id) else reconcile.with_standing(row, problems, rules)
    if row.good and not judged.good:
        stream = reconcile.mark_damaged(connection, stream, [row])
    checkpoints.save(connection, judged)
    early = [each for each in findings.about(connection, row) if each.source is Source.SAVE]
    stream, raised = reconcile.settle(connection, stream, judged, case, problems, rules, now, early=early)
    streams.save(connection, stream)
    return raised


def _complete_alone(
    connection: Connection,
    folder: Folder,
    stream: StreamRow,
    row: CheckpointRow,
    facts: SaveFacts,
    save: Awaited,
    stops_short: str | None,
    now: float,
) -> list[FindingRow]:
    """For a save that a later one has overtaken, or whose evidence is not stored, the rest is judged on its own."""
    before = save.previous or SaveFacts()
    steps = (row.step, before.trainer_step) if stream.alias_rank == AliasRank.NUMBERED else (None, None)
    problems = judge_optimizer(facts.optimizer, before.optimizer, *steps) if facts.optimizer else []
    problems += [Problem("bad_checkpoint", stops_short, lasting=False, damages=True)] if stops_short else []
    if not row.good and row.doubted is None:
        row = replace(row, good=True, doubted=False)
        last_good = checkpoints.by_id(connection, stream.last_good_id)
        if last_good is None or (
            last_good.id < row.id and (stream.head_id == row.id or last_good.position < row.position)
        ):
            stream = reconcile.with_last_good(connection, stream, row)
    checkpoints.save(connection, row)
    told = {(each.rule, each.subject) for each in findings.about(connection, row)}
    problems = [replace(each, continued=True) if (each.rule, each.subject) in told else each for each in problems]
    at = save.case.occurred_at if save.case else row.seen_at
    return reconcile.record_later_problems(connection, folder.rules, stream, row, at, problems, [], now, Source.SAVE)


# How a save stands among its stream's others.


def training_span(
    job: Job, stated_step: int | None, position: Position, base: CheckpointRow | None, recent: Sequence[CheckpointRow]
) -> float | None:
    """How many steps of training lie between a checkpoint and its base. None where that cannot be estimated."""
    if base is None:
        return None
    (epoch, step), (base_epoch, base_step) = position, base.position
    if step > base_step:
        usual = usual_interval(save_times(recent))
        if job.position.step is None and stated_step is None and usual:
            # A count of versions says nothing of the training between them; the clock may.
            return max(step - base_step, (job.files.modified_at - (base.modified_at or 0)) / usual)
        return step - base_step
    if epoch <= base_epoch:
        return None
    # The steps have started again, as some trainers' do in each epoch.
    stride = next((base_step - row.position[1] for row in recent if row.position[1] < base_step), 0)
    if job.position.step is None:
        return max(stride, 1)
    skipped_epochs = epoch - base_epoch - 1
    return max(step, stride, 1) + (skipped_epochs * base_step if skipped_epochs < _MOST_EPOCHS_SKIPPED else 0)


def _mirrored_streams(tx: JobTransaction) -> list[StreamRow] | None:
    position = tx.job.position
    if position.alias_rank < AliasRank.LAST:
        return None
    beside = streams.originals_beside(tx.connection, tx.site, position.homes, position.alias_rank, _MOST_MIRRORED)
    return beside if beside or position.alias_rank is AliasRank.BEST else None


def _same_as(stream: StreamRow, position: Position, relatives: Relatives) -> str | None:
    """An earlier step of the stream that has exactly these weights."""
    rows = (each.row for each in relatives.same_weights if each.stream.id == stream.id)
    # In an overwritten file, a new version with the same step is the same save.
    is_numbered = stream.alias_rank == AliasRank.NUMBERED
    earlier = (row for row in rows if row.position < position and (is_numbered or row.step != position[1]))
    return next((f"step {row.step}" for row in earlier), None)


# The figures of a stream's current checkpoint, which its row holds for the metrics and for `status`.


def kind_counts(table: DiffTable) -> dict[str, int]:
    return {kind.value: getattr(table.summary, kind.value) for kind in DiffKind}


def latest_figures(table: DiffTable, row: CheckpointRow, occurred_at: float, before: Latest, max_layers: int) -> Latest:
    whole = table.overall
    return Latest(
        version=2,
        step=row.position[1],
        at=occurred_at,
        kinds=kind_counts(table),
        changed_elements=table.summary.total_changed_elements,
        max_abs_diff=whole.max_abs_diff,
        l2_distance=whole.l2_distance,
        relative_change=whole.relative_change,
        cosine_similarity=whole.cosine_similarity,
        nonfinite_elements=whole.nonfinite_elements,
        new_norm=whole.new_norm,
        max_abs=whole.max_abs,
        unread_tensors=row.unread_tensors or 0,
        layers=_layers_that_moved_most(table, max_layers) if max_layers else {},
        gates=before.get("gates", {}),
    )


def _layers_that_moved_most(table: DiffTable, most: int) -> dict[str, float]:
    """Each such layer's relative change."""
    compared = table.take(table.is_trainable & ~np.isnan(table.l2_distance))
    layers, index = np.unique(np.array(compared.layers, object), return_inverse=True)
    with np.errstate(all="ignore"):
        change = np.sqrt(np.bincount(index, compared.l2_distance**2) / np.bincount(index, compared.old_norm**2))
    ranked = [at for at in np.argsort(-change, kind="stable") if np.isfinite(change[at])]
    return {printable(layers[at]): float(change[at]) for at in ranked[:most]}


def attempt_of(is_current: bool, at: Position, head: CheckpointRow | None, problems: Sequence[Problem]) -> int:
    """The number of the attempt. A new one begins when the run goes back to an earlier step or to other weights."""
    if head is None:
        return 1
    has_restarted = at < head.position or any(problem.new_attempt for problem in problems)
    return (head.attempt or 1) + (is_current and has_restarted)


def _caveat(tx: JobTransaction, diffed: Diffed) -> str | None:
    if diffed.base_lost:
        instead = "an earlier one" if diffed.base else "nothing"
        return f"its predecessor could not be read any more; compared with {instead}"
    if tx.job.position.client is not None and diffed.base is None:
        return "the global model that it started from has not been seen"
    return None


def _keep_originals_alive(tx: JobTransaction, originals: Sequence[StreamRow]) -> None:
    """A run whose `last` file still changes is not overdue, though it saves numbered files only when it improves."""
    for seen in sorted(originals, key=lambda each: each.id):
        stream = streams.locked(tx.connection, seen.id)
        recent = checkpoints.before(tx.connection, stream.id, checkpoints.END, KEPT_SAVES)
        patience = overdue_after(save_times(recent), tx.folder.rules.overdue)
        overdue = reconcile.close_rule(tx.connection, stream.id, "overdue", tx.now)
        stream = tx.active(stream, patience or 0)
        is_expected = patience is not None and (stream.due_at is not None or bool(overdue))
        streams.save(
            tx.connection, replace(stream, due_at=(stream.active_at or 0) + (patience or 0) if is_expected else None)
        )
