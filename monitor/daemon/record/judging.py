"""Gathers the evidence about a checkpoint that has been read, and applies the stream rules to it."""

from collections.abc import Sequence
from dataclasses import dataclass

from monitor.daemon.job import Job
from monitor.daemon.record import updates
from monitor.daemon.record.classify import Classification, Diffed, Kind, Relatives
from monitor.daemon.record.transaction import JobTransaction
from monitor.naming.streams import AliasRank
from monitor.rules.problem import Problem
from monitor.rules.stream import timing
from monitor.rules.stream.judge import Evidence, StreamState, judge
from monitor.store import streams
from monitor.store.rows import CheckpointRow, Position, StreamRow
from monitor.store.states import Status

_MOST_MIRRORED = 20
_MOST_EPOCHS_SKIPPED = 1000


@dataclass(frozen=True, slots=True)
class Judgement:
    stream: StreamRow
    problems: list[Problem]
    rule_state: bytes | None
    """What the rules keep for the next checkpoint. None for a late one, which leaves that as it was."""
    repeats: int
    mirrors: list[StreamRow] | None
    """For `best`, and for a `last` beside a numbered run, the streams whose weights it copies from time to time."""

    @property
    def is_regular(self) -> bool:
        """Whether the stream saves at intervals of its own, so that the rules about time and pace apply."""
        return self.mirrors is None and self.stream.client is None


def judge_checkpoint(
    tx: JobTransaction, diffed: Diffed, found: Classification, relatives: Relatives, recent: Sequence[CheckpointRow]
) -> Judgement:
    # Superseding a row has changed the stream's.
    stream = relatives.stream if relatives.stream and not found.supersedes else tx.stream()
    result, base = diffed.result, diffed.base
    is_new, is_client, mirrors = found.kind is Kind.NEW, stream.client is not None, _mirrored_streams(tx)
    is_regular = mirrors is None and not is_client
    is_repeat = base is not None and result.fully_hashed and base.fingerprint == result.comparison.fingerprint
    evidence = Evidence(
        result.comparison,
        has_base=base is not None,
        step=found.position[1],
        serial=stream.tallies.get(Status.OK, 0) + 1,
        span=training_span(tx.job, result.step, found.position, base, recent) if is_regular and is_new else None,
        repeats=base.repeats + 1 if base and is_repeat and is_regular else 0,
        same_as=_same_as(stream, found.position, relatives) if is_regular and not is_repeat else None,
        is_client=is_client,
        frozen=tx.folder.tensors.frozen,
        trainable=tx.folder.tensors.trainable,
        learning_rate=base.learning_rate if base else None,
        replicas=result.replicas,
    )
    keeps_state = is_new and not is_client
    state = StreamState.from_bytes(streams.rule_state(tx.connection, stream.id) if keeps_state else None)
    problems, state = judge(evidence, state, tx.folder.rules)
    if stream.federation_id:
        problems = updates.attributable(tx, result, base, stream, found.position[1], problems)
    return Judgement(stream, problems, state.to_bytes() if keeps_state else None, evidence.repeats, mirrors)


def training_span(
    job: Job, stated_step: int | None, position: Position, base: CheckpointRow | None, recent: Sequence[CheckpointRow]
) -> float | None:
    """How many steps of training lie between a checkpoint and its base. None where that cannot be estimated."""
    if base is None:
        return None
    (epoch, step), (base_epoch, base_step) = position, base.position
    if step > base_step:
        usual = timing.usual_interval(save_times(recent))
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


def save_times(recent: Sequence[CheckpointRow]) -> list[float]:
    """The modification times of a stream's recent saves, the oldest first."""
    return [row.modified_at or row.seen_at for row in reversed(recent)]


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
