"""verify, check and probe, asked of each new checkpoint after it has been recorded."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from monitor.daemon.reader_pool import ReaderFailed
from monitor.daemon.reading import Target
from monitor.daemon.record.entries import JobTransaction
from monitor.diff.compare import ExecutionOptions, Progress
from monitor.errors import UserError
from monitor.gates.settings import CheckSettings, ProbeSettings, Verdict, VerifySettings
from monitor.rules.problem import Problem
from monitor.store import checkpoints, findings, streams
from monitor.store.database import Record, upsert
from monitor.store.findings import FindingLocation
from monitor.store.schema import gate
from monitor.util.text import printable


@dataclass(frozen=True, slots=True)
class Question:
    settings: VerifySettings | CheckSettings | ProbeSettings
    new: Target
    old: Target | None
    execution: ExecutionOptions


def ask(question: Question, progress: Progress) -> Verdict:
    """Runs in a reader process."""
    from monitor.gates.check import check_gate
    from monitor.gates.probe.process import probe_gate
    from monitor.gates.verify import verify_gate

    match question.settings, question.old:
        case VerifySettings() as settings, _:
            return verify_gate(question.new.open(), settings, question.execution)
        case CheckSettings() as settings, _:
            return check_gate(question.new.open(), settings)
        case ProbeSettings() as settings, Target() as old:
            return probe_gate(old.folder, question.new.folder, settings)
    raise ValueError("a probe needs a predecessor")


def answer(asking: Callable[[], Verdict]) -> Verdict:
    """A question that cannot be answered is not a pass."""
    try:
        return asking()
    except UserError as error:
        return Verdict(False, f"could not be run: {error}", {})
    except ReaderFailed as error:
        return Verdict(False, f"could not be run: its process {error}", {})


def record(entry: JobTransaction, row: Record, name: str, verdict: Verdict) -> None:
    connection, rule = entry.connection, f"{name}_failed"
    stream = streams.locked(connection, row.stream_id)
    figures = {key: verdict.figures.get(key) for key in ("worst_diff", "changed_share", "kl_divergence")}
    values = {"checkpoint_id": row.id, "gate": name, "passed": verdict.passed, "summary": printable(verdict.summary)}
    connection.execute(
        upsert(connection, gate).on_conflict_do_nothing(), values | figures | {"created_at": time.time()}
    )
    known, problems = findings.holding(connection, stream.id), []
    if not verdict.passed:
        message = entry.worded(
            f"{name} failed: {verdict.summary.rstrip('.')}", stream, row.step, checkpoints.position(row)
        )
        # A probe is about one step from the last; the other two about a state.
        problems.append(Problem(rule, message, lasting=name != "probe"))
        checkpoints.change(connection, row.id, good=False)
    entry.report(FindingLocation(stream.id, row.id, row.step, entry.job.occurred_at), problems, known)
    if stream.head_id == row.id:
        findings.settle(connection, known, [rule], problems)
        gates = stream.latest["gates"] | {name: figures | {"passed": verdict.passed}}
        streams.change(connection, stream.id, latest=stream.latest | {"gates": gates})
