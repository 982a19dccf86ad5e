"""When a round is judged, and what the verdict leaves in the database.

Only stored rows are used, never a file, so any site can judge, and backfill comes to the same as live watching.
"""

from dataclasses import replace

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.record.federation.round_findings import RoundFindings
from monitor.daemon.record.federation.stored_round import StoredRound, load_memory, load_round, save_memory
from monitor.rules.federation.fit import fit_step
from monitor.rules.federation.judge import judge_round, judge_straggler, round_statistics
from monitor.rules.federation.verdict import Verdict
from monitor.rules.registry import RULES
from monitor.store import federations
from monitor.store.federation_rows import RoundRow, UpdateRow, UpdateState
from monitor.store.federations import GLOBAL
from monitor.store.rows import FindingRow, StreamRow

_GRACE_SECONDS, _GRACE_SECONDS_ACROSS_SITES = 2.0, 30.0


def next_due(
    connection: Connection, local: StreamRow, folder: Folder, unrecorded: int | None, now_or_never: bool, now: float
) -> int | None:
    """The round to judge next. `local` is one of the federation's streams here; `unrecorded` its first queued round."""
    assert local.federation_id is not None
    pending, settings = federations.first_pending_round(connection, local.federation_id), folder.federation
    if pending is None or (unrecorded is not None and unrecorded <= pending.round):
        return None
    grace = settings.grace_seconds
    if grace is None:
        grace = _GRACE_SECONDS_ACROSS_SITES if settings.name else _GRACE_SECONDS
    last_global = federations.last_global_round(connection, local.federation_id)
    # With no offset the global model of a round's own number is its start, and the next one its end.
    closed = last_global is not None and last_global >= pending.round + (settings.base_offset == 0)
    overdue = now - pending.occurred_at > settings.deadline_minutes * 60
    return pending.round if (closed or overdue) and (now_or_never or now - pending.recorded_at >= grace) else None


def judge(
    connection: Connection, local: StreamRow, folder: Folder, number: int, now: float
) -> list[tuple[str, FindingRow]]:
    """Judge a round, or what has come late to one. Returns the new findings with their streams' names."""
    assert local.federation_id is not None
    federation = federations.locked(connection, local.federation_id)
    rows = federations.updates_in(connection, federation.id, number)
    fresh = {client: replace(row, state=UpdateState.JUDGED) for client, row in rows.items() if _is_ready(row)}
    clients = {client: row for client, row in (rows | fresh).items() if client != GLOBAL}
    federations.save_verdicts(connection, fresh.values())
    if not (fresh and clients):
        return []
    stored = load_round(connection, federation.id, number, clients, folder.federation.base_offset)
    is_first_verdict = federation.judged_through is None or number > federation.judged_through
    verdicts = _verdicts(connection, stored, folder, None if is_first_verdict else sorted(fresh.keys() - {GLOBAL}))
    if is_first_verdict:
        federations.set_judged_through(connection, federation.id, number)

    reporter = RoundFindings(connection, local, folder, stored, now)
    raised = [finding for verdict in verdicts for finding in reporter.report(verdict)]
    fit = fit_step(stored.given.aggregated, stored.given.step)  # a late file changes every client's weight
    judged = [replace(_with_verdicts(row, verdicts), weight=fit.weights.get(name)) for name, row in clients.items()]
    # An update that still awaits its global model may be replaced at any moment, by another transaction.
    federations.save_verdicts(connection, (row for row in judged if row.state is UpdateState.JUDGED))
    statistics = verdicts[0].round if is_first_verdict else round_statistics(stored.given, fit)
    row = RoundRow(
        federation_id=federation.id,
        round=number,
        stream_id=reporter.stream_of(None).id,
        clients=statistics.clients,
        flagged=sum(bool(row.flags) for row in judged),
        median_norm=statistics.median_norm,
        residual=statistics.residual,
        note=statistics.note,
        judged_at=now,
    )
    federations.put_round(connection, row)
    return raised


def _is_ready(row: UpdateRow) -> bool:
    return row.state is UpdateState.READY


def _verdicts(connection: Connection, stored: StoredRound, folder: Folder, late: list[str] | None) -> list[Verdict]:
    """One verdict on the whole round or, if it has had one, on each `late` client. The memory is saved."""
    memory = load_memory(connection, stored.federation_id, stored.clients.keys())
    disabled = {name for name in RULES if not folder.rules.named(name).enabled}
    verdicts = [judge_round(stored.given, memory, folder.federation, disabled)] if late is None else []
    for client in late or ():
        verdicts.append(judge_straggler(client, stored.given, memory, folder.federation, disabled))
        memory = memory.updated(verdicts[-1].memory)
    for verdict in verdicts:
        save_memory(connection, stored.federation_id, verdict.memory)
    return verdicts


def _with_verdicts(row: UpdateRow, verdicts: list[Verdict]) -> UpdateRow:
    for verdict in verdicts:
        if statistics := verdict.clients.get(row.client):
            from_file = [flag for flag in row.flag_list if flag in RULES and RULES[flag].scope == "stream"]
            from_round = [finding.rule for finding in verdict.about.get(row.client, ())]
            return replace(
                row,
                flags=",".join(dict.fromkeys(from_file + from_round)) or None,
                norm_ratio=statistics.norm_ratio,
                own_cosine=statistics.own_cosine,
                nearest_client=statistics.nearest_client,
                nearest_cosine=statistics.nearest_cosine,
                global_cosine=statistics.global_cosine,
            )
    return row
