"""What the clock brings about: rounds fall due, runs go silent or finish, events fade, old rows go."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from monitor.config.settings import Settings
from monitor.daemon.jobs.backlog import Backlog
from monitor.daemon.record import rounds
from monitor.daemon.watch.watcher import FolderWatcher
from monitor.rules.problem import Problem
from monitor.rules.stream import timing
from monitor.rules.stream.judge import Memory
from monitor.store import checkpoints, diffs, federations, findings, streams
from monitor.store.database import Database, Record
from monitor.store.findings import FindingLocation
from monitor.util import logs


@dataclass(frozen=True)
class PeriodicTasks:
    site: str
    settings: Settings
    database: Database
    backlog: Backlog
    watchers: Mapping[str, FolderWatcher]

    def is_catching_up(self, folder: str, stream: str, home: str) -> bool:
        if folder in self.watchers and not self.watchers[folder].scanned.is_set():
            return True
        return any(self.backlog.first_step(group) is not None for group in (stream, home))

    def judge_rounds(self, now_or_never: bool = False) -> None:
        with self.database.reading() as connection:
            locals_ = federations.with_work(connection, self.site)
        for local in locals_:
            watcher = self.watchers.get(local.folder)
            while watcher and watcher.scanned.is_set() and not self.backlog.closed:
                with self.database.reading() as connection:
                    unrecorded = self.backlog.first_step(local.home)
                    number = rounds.next_due(connection, local, watcher.folder, unrecorded, now_or_never)
                if number is None:
                    break
                with self.database.writing() as connection:
                    raised = rounds.judge(connection, local, watcher.folder, number)
                for stream, problem in raised:
                    _log(stream, problem)

    def sweep(self) -> None:
        now = time.time()
        with self.database.reading() as connection:
            faded = findings.shown_long_enough(connection, self.site, now - self.settings.event_hold_minutes * 60)
            finished = findings.of_finished_runs(connection, self.site, now)
            overdue = streams.overdue(connection, self.site, now)
        finished = [row for row in finished if not self.is_catching_up(row.folder, row.stream, row.home)]
        if faded or finished:
            with self.database.writing() as connection:
                findings.close(connection, faded, "passed")
                findings.close(connection, finished, "finished")
        for stream in overdue:
            watcher = self.watchers.get(stream.folder)
            if watcher and watcher.watching and not self.is_catching_up(stream.folder, stream.name, stream.home):
                self._report_overdue(stream, watcher)

    def _report_overdue(self, seen: Record, watcher: FolderWatcher) -> None:
        with self.database.writing() as connection:
            stream = streams.locked(connection, seen.id)
            head = checkpoints.by_id(connection, stream.head_id)
            if head is None or stream.due_at != seen.due_at:
                return
            last = f"step {head.step} ({PurePath(head.path).name})"
            problem = timing.overdue(time.time() - stream.active_at, Memory.from_bytes(stream.memory).times, last)
            at = FindingLocation(stream.id, head.id, head.step, stream.due_at)
            raised = findings.raise_new(
                connection, at, [problem], findings.holding(connection, stream.id), watcher.folder.rules
            )
            streams.change(connection, stream.id, due_at=None)
        for problem in raised:
            _log(stream.name, problem)

    def prune(self) -> None:
        if self.settings.retention_days is None:
            return
        before = time.time() - self.settings.retention_days * 86_400
        if pruned := diffs.prune(self.database, self.site, before):
            logs.event("pruned", diffs=pruned)
        with self.database.writing() as connection:
            federations.drop_old_sketches(connection, self.site, before)


def _log(stream: str, problem: Problem) -> None:
    logs.event("finding", logging.WARNING, stream=stream, rule=problem.rule, message=problem.message)
