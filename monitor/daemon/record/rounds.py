"""When a round is judged, and what the verdict leaves in the database.

Only stored norms and sketches are used, so any site can judge, and backfill comes to the same as live watching.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.record.findings import FindingLocation, raise_findings
from monitor.diff.sketch import Update
from monitor.rules.federation.aggregation import fit_step
from monitor.rules.federation.judge import judge_round, judge_straggler
from monitor.rules.federation.measures import median_norm
from monitor.rules.federation.memory import ClientMemory, FederationMemory, Memory
from monitor.rules.federation.verdict import RoundInput, RoundStatistics, Verdict
from monitor.rules.problem import Problem
from monitor.store import federations, findings, streams
from monitor.store.database import Record
from monitor.store.federations import GLOBAL, JUDGED, READY
from monitor.store.rows import FindingRow, StreamRow
from monitor.store.schema import finding
from monitor.store.states import Resolution

_GRACE, _GRACE_ACROSS_SITES = 2.0, 30.0


def next_due(
    connection: Connection, local: Record, folder: Folder, unrecorded: int | None, now_or_never: bool, now: float
) -> int | None:
    """The round to judge next. `local` is one of the federation's streams here; `unrecorded` its first queued round."""
    pending = federations.unjudged_rounds(connection, local.federation_id)
    if not pending or (unrecorded is not None and unrecorded <= pending[0].round):
        return None
    settings, first = folder.federation, pending[0]
    grace = settings.grace_seconds
    if grace is None:
        grace = _GRACE_ACROSS_SITES if settings.name else _GRACE
    last_global = federations.last_global_round(connection, local.federation_id)
    # With no offset the global model of a round's own number is its start, and the next one its end.
    closed = last_global is not None and last_global >= first.round + (settings.base_offset == 0)
    overdue = now - first.occurred_at > settings.deadline_minutes * 60
    return first.round if (closed or overdue) and (now_or_never or now - first.recorded_at >= grace) else None


@dataclass(frozen=True, slots=True)
class _Round:
    connection: Connection
    local: Record
    folder: Folder
    number: int
    now: float
    rows: Mapping[str, Record]
    """The clients' updates."""

    @property
    def federation_id(self) -> int:
        return int(self.local.federation_id)

    @property
    def occurred_at(self) -> float:
        return float(max(row.occurred_at for row in self.rows.values()))


def judge(
    connection: Connection, local: Record, folder: Folder, number: int, now: float
) -> list[tuple[str, FindingRow]]:
    """Judge a round, or what has come late to one. Returns the new findings with their streams."""
    federation = federations.locked(connection, local.federation_id)
    rows = federations.updates(connection, federation.id, number)
    fresh = [client for client, row in sorted(rows.items()) if row.state == READY]
    clients = {client: row for client, row in rows.items() if client != GLOBAL}
    federations.change_updates(connection, federation.id, number, {client: {"state": JUDGED} for client in fresh})
    if not (fresh and clients):
        return []
    this = _Round(connection, local, folder, number, now, clients)
    result = number - folder.federation.base_offset + 1
    steps = [federations.updates(connection, federation.id, n, GLOBAL).get(GLOBAL) for n in (result, result - 1)]
    given = RoundInput(number, {client: _update(row) for client, row in clients.items()}, *map(_update, steps))
    past = FederationMemory.from_bytes(federation.memory) if federation.memory else FederationMemory()
    stored = federations.memories(connection, federation.id, {*clients, *past.regulars})
    memory = Memory(past, {client: ClientMemory.from_bytes(blob) for client, blob in stored.items()})

    raised = []
    if federation.judged_through is None or number > federation.judged_through:
        verdict = judge_round(given, memory, folder.federation)
        raised += _apply(this, verdict, steps[0])
        statistics = verdict.round
        federations.change(connection, federation.id, judged_through=number)
    else:
        for client in (client for client in fresh if client != GLOBAL):
            verdict = judge_straggler(client, given, memory, folder.federation)
            raised += _apply(this, verdict, steps[0])
            memory = memory.updated(verdict.memory)
        fit = fit_step(given.updates, given.step)
        statistics = RoundStatistics(len(clients), median_norm(given.updates.values()), fit.residual, fit.note)
        federations.change_updates(
            connection, federation.id, number, {c: {"weight": fit.weights.get(c)} for c in clients}
        )
    flagged = sum(bool(row.flags) for row in federations.updates(connection, federation.id, number).values())
    values = {"federation_id": federation.id, "round": number, "stream_id": _stream_of(this, None, steps[0]).id}
    federations.put_round(connection, values | asdict(statistics) | {"flagged": flagged, "judged_at": now})
    return raised


def _update(row: Record | None) -> Update | None:
    return Update.from_bytes(row.sketch) if row and row.sketch else None


def _stream_of(this: _Round, client: str | None, row: Record | None) -> StreamRow:
    """Where a finding goes. That of an absent client stays at this site, since its own may be what is down."""
    if row:
        return streams.by_id(this.connection, row.stream_id)
    local = this.local
    name = f"{local.home}/global" if client is None else f"{local.home}/clients/{client}"
    new = StreamRow(local.site, name, local.folder, local.home, local.standing, local.federation_id, client)
    stream = streams.create(this.connection, new)
    # It has no new file to keep it from counting as finished, so the round does that.
    silence = this.folder.finished_after_hours * 3600
    quiet_at = max(this.occurred_at + silence, stream.quiet_at or 0)
    streams.save(this.connection, replace(stream, quiet_at=quiet_at, shown_until=max(quiet_at, this.now + silence)))
    return stream


def _apply(this: _Round, verdict: Verdict, step: Record | None) -> list[tuple[str, FindingRow]]:
    connection, rules = this.connection, this.folder.rules
    known = federations.holding_findings(connection, this.federation_id)
    # A late file says nothing of the rounds after its own.
    passed = [row for row in known if (row.client, row.rule) in verdict.clean and row.step <= this.number]
    findings.close(connection, [row.id for row in passed], Resolution.PASSED, this.now)
    flags: dict[str | None, list[str]] = {client: [] for client in verdict.clients}
    raised = []
    for client, rule, text in verdict.findings:
        if not rules.named(rule).enabled:
            continue
        flags.setdefault(client, []).append(rule)
        row = step if client is None else this.rows.get(client)
        stream = _stream_of(this, client, row)
        where = f"Round {this.number}" if client is None else f"Client {client}, round {this.number}"
        at = FindingLocation(stream.id, row.checkpoint_id if row else None, this.number, this.occurred_at)
        mine = findings.ROWS.all(
            connection,
            findings.ROWS.select.where(finding.c.id.in_([each.id for each in known if each.client == client])),
        )
        new = raise_findings(connection, at, [Problem(rule, f"{where}: {text}.")], mine, rules, this.now)
        raised += [(stream.name, problem) for problem in new]
    changes = {
        client: asdict(statistics) | {"flags": ",".join([*_own_flags(this.rows[client]), *flags[client]]) or None}
        for client, statistics in verdict.clients.items()
    }
    federations.change_updates(connection, this.federation_id, this.number, changes)
    federations.change(connection, this.federation_id, memory=verdict.memory.federation.to_bytes())
    changed = {client: memory.to_bytes() for client, memory in verdict.memory.clients.items()}
    federations.put_memories(connection, this.federation_id, changed)
    return raised


def _own_flags(row: Record) -> list[str]:
    """Those that the client's file earned by itself, when it was recorded."""
    return [flag for flag in (row.flags or "").split(",") if flag in ("non_finite", "structure_changed")]
