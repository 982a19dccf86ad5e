"""The follow-ups `verify`, `check` and `probe`."""

from dataclasses import dataclass, replace

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.context import Context
from monitor.daemon.reader_pool import ReaderFailed
from monitor.daemon.reading import Target
from monitor.daemon.record.findings import log_findings, of_rules
from monitor.daemon.record.later_problems import record_later_problems
from monitor.diff.compare import ExecutionOptions, Progress
from monitor.errors import BucketUnavailable, OutOfResources, UserError
from monitor.gates.settings import CheckSettings, ProbeSettings, Verdict, VerifySettings
from monitor.rules.problem import Problem
from monitor.store import checkpoints, findings, follow_ups, streams
from monitor.store.rows import CheckpointRow, FindingRow, FollowUpRow, GateFigures, StreamRow
from monitor.store.states import FollowUpKind
from monitor.util.text import printable

KINDS = (FollowUpKind.CHECK, FollowUpKind.VERIFY, FollowUpKind.PROBE)
_GateSettings = VerifySettings | CheckSettings | ProbeSettings


@dataclass(frozen=True, slots=True)
class GateRequest:
    settings: _GateSettings
    new: Target
    old: Target | None
    execution: ExecutionOptions


def wanted(folder: Folder, has_base: bool) -> list[FollowUpKind]:
    return [kind for kind in KINDS if _settings(folder, kind) and (has_base or kind is not FollowUpKind.PROBE)]


def answer(context: Context, follow_up: FollowUpRow, stream: StreamRow, row: CheckpointRow) -> None:
    folder = context.folders[stream.folder]
    settings = _settings(folder, follow_up.kind)  # None if the gate has been switched off since
    verdict, has_run = _ask(context, folder, settings, follow_up, row) if settings else (None, False)
    raised = []
    with context.database.writing() as connection:
        stream = streams.locked(connection, stream.id)
        if follow_ups.remove(connection, follow_up) and verdict:
            raised = _record(connection, folder, follow_up, stream, row, verdict, has_run, context.clock())
    log_findings(stream.name, raised)


def run_gate(request: GateRequest, progress: Progress) -> Verdict:
    """Runs in a reader process."""
    from monitor.gates.check import check_gate
    from monitor.gates.probe.process import probe_gate
    from monitor.gates.verify import verify_gate

    new = request.new.open(progress)
    match request.settings, request.old:
        case VerifySettings() as settings, _:
            verdict = verify_gate(new, settings, request.execution)
        case CheckSettings() as settings, _:
            verdict = check_gate(new, settings)
        case ProbeSettings() as settings, Target() as old:
            old.require_unchanged()
            verdict = probe_gate(old.folder, request.new.folder, settings, progress)
        case _:
            raise UserError("its predecessor is gone")
    request.new.require_unchanged()
    return verdict


def _settings(folder: Folder, kind: FollowUpKind) -> _GateSettings | None:
    by_kind = {FollowUpKind.CHECK: folder.check, FollowUpKind.VERIFY: folder.verify, FollowUpKind.PROBE: folder.probe}
    return by_kind[kind]


def _ask(
    context: Context, folder: Folder, settings: _GateSettings, follow_up: FollowUpRow, row: CheckpointRow
) -> tuple[Verdict, bool]:
    """The verdict, and whether the gate could be run. One that could not is not passed."""
    with context.database.reading() as connection:
        base = checkpoints.by_id(connection, follow_up.base_id)
    locally = replace(context.execution, executor=None)  # a scheduler that goes away must not fail a checkpoint
    old = context.target_of(folder, base) if base else None
    request = GateRequest(settings, context.target_of(folder, row), old, locally)
    total = settings.timeout_seconds if isinstance(settings, ProbeSettings) else None
    try:
        timeout = total or context.reader_timeout(row.size_bytes or 0)
        return context.readers.call(run_gate, request, timeout, total=total), True
    except (OutOfResources, BucketUnavailable):
        raise
    except UserError as error:
        return Verdict(False, f"could not be run: {error}", {}), False
    except ReaderFailed as error:
        return Verdict(False, f"could not be run: its process {error}", {}), False


def _record(
    connection: Connection,
    folder: Folder,
    follow_up: FollowUpRow,
    stream: StreamRow,
    row: CheckpointRow,
    verdict: Verdict,
    has_run: bool,
    now: float,
) -> list[FindingRow]:
    gate, rule = follow_up.kind, f"{follow_up.kind}_failed"
    figures = GateFigures(
        passed=verdict.passed,
        worst_diff=verdict.figures.get("worst_diff"),
        changed_share=verdict.figures.get("changed_share"),
        kl_divergence=verdict.figures.get("kl_divergence"),
    )
    follow_ups.add_gate_answer(connection, follow_up, printable(verdict.summary), figures, now)
    if follow_up.is_current:
        stream = replace(
            stream, latest=stream.latest | {"gates": stream.latest.get("gates", {}) | {gate.value: figures}}
        )
    # A probe is about one step from the last; the other two are about a state.
    problem = Problem(
        rule, f"{gate} failed: {verdict.summary}", lasting=gate is not FollowUpKind.PROBE, damages=has_run
    )
    judged = of_rules(findings.holding(connection, stream.id), [rule] if follow_up.is_current else [])
    problems = [] if verdict.passed else [problem]
    return record_later_problems(connection, folder.rules, stream, row, follow_up.occurred_at, problems, judged, now)
