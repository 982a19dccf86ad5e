"""What a federation's checkpoint adds to its round: the norm and the sketch of its update."""

from collections.abc import Sequence

from monitor.daemon.reading import DiffResult
from monitor.daemon.record.transaction import JobTransaction
from monitor.diff.results import DiffKind
from monitor.rules.problem import Problem
from monitor.store import federations
from monitor.store.federations import AWAITING, GLOBAL, READY
from monitor.store.rows import CheckpointRow, StreamRow


def attributable(
    tx: JobTransaction,
    result: DiffResult,
    base: CheckpointRow | None,
    stream: StreamRow,
    number: int,
    problems: list[Problem],
) -> list[Problem]:
    """The problems that this checkpoint of a federation is itself to blame for."""
    return problems


def store(
    entry: JobTransaction,
    reading: DiffResult,
    base: CheckpointRow | None,
    stream: StreamRow,
    row_id: int,
    number: int,
    problems: Sequence[Problem],
) -> None:
    assert stream.federation_id is not None
    connection, update = entry.connection, reading.comparison.update
    if reading.comparison.diffs.is_kind(DiffKind.SHAPE_CHANGED).any():
        update = None
    if stream.client is None:
        update = update if base and base.step == number - 1 else None
        if known := federations.updates(connection, stream.federation_id, number, GLOBAL).get(GLOBAL):
            if known.stream_id != stream.id and (update is None or known.norm is not None):
                return  # another site's copy of this global model has served
            if known.stream_id == stream.id:
                federations.rewind(connection, federations.locked(connection, stream.federation_id).id, number)
    if reading.delta_vote:
        federations.add_vote(connection, stream.federation_id, reading.delta_vote)
    awaits = stream.client is not None and base is None and update is None
    values = {
        "federation_id": stream.federation_id,
        "round": number,
        "client": GLOBAL if stream.client is None else stream.client,
        "stream_id": stream.id,
        "checkpoint_id": row_id,
        "state": AWAITING if awaits else READY,
        "recorded_at": entry.now,
        "occurred_at": entry.job.occurred_at,
        "flags": ",".join(problem.rule for problem in problems if stream.client is not None) or None,
        "norm": update.norm if update else None,
        "sketch": update.to_bytes() if update else None,
    }
    federations.put_update(connection, values)
