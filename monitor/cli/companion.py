"""The child process of a trainer's callback. It has the run watched, and tells the trainer what is found.

Its argument is JSON: the `folders`, the time `since` which their saves are this training's, the `parent`'s process id,
`config` and `state_dir`. Each line that it prints is JSON with one key: `save`, `finding`, `resume` or `error`. It ends
when the parent has gone, or on a line of standard input: JSON with `has_ended` and `has_judged_all`.
"""

import json
import os
import select
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, bindparam, func
from sqlalchemy import select as query
from xxhash import xxh3_64_hexdigest

from monitor.config.loading import load
from monitor.config.settings import Settings
from monitor.copies import policy, resume
from monitor.copies.store import guests_folder
from monitor.daemon import app
from monitor.daemon.state import running_daemon
from monitor.errors import UserError
from monitor.history import reconcile
from monitor.history.verdict import verdict
from monitor.saves.file_set import FileSet
from monitor.storage.paths import as_path, in_bucket
from monitor.store import address, checkpoints, findings, schema, streams
from monitor.store.database import Database
from monitor.store.rows import CheckpointRow, FindingRow, FollowUpKind, Resolution, Status, among

_POLL_SECONDS = 0.2
_LOOK_FOR_DAEMON_SECONDS = 2.0
_AFTER_PARENT_SECONDS = 30
_OUT_OF_ORDER = 50
"""With several writers, a row can appear after so many that have higher ids."""
# Each poll asks these two on the trainer's cores, and building one costs more than running it.
_c, _f = schema.checkpoint.c, schema.finding.c
_RECENT_SAVES = query(_c.id).where(_c.id > bindparam("after"))
_RAISED = query(_f.id, _f.checkpoint_id).where(
    _f.stream_id.in_(bindparam("streams", expanding=True)), _f.created_at >= bindparam("since")
)


def main() -> None:
    request = json.loads(sys.argv[1])
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not mix with our lines

    def tell(**news: object) -> None:
        with suppress(OSError):
            print(json.dumps(news), file=output)

    try:
        Companion(request, tell).run()
    except Exception as error:
        tell(error=str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
    os._exit(0)  # a thread may hang on a mount


class Companion:
    def __init__(self, request: dict[str, Any], tell: Callable[..., None]) -> None:
        config = request["config"] or os.environ.get("CKPTMON_CONFIG")
        self._flags = {"state_dir": request["state_dir"], "listen": "127.0.0.1:0"}
        self._config, self._folders = Path(config) if config else None, request["folders"]
        self._settings = load(self._config, self._flags, self._folders)
        self._parent, self._stopping, self._has_ended = request["parent"], threading.Event(), False
        self._own: Settings | None = None
        """The settings of our own daemon, once there is one."""
        self._options = [f"--config={self._config.absolute()}"] if self._config else []
        self._options += [f"--state-dir={request['state_dir']}"] if request["state_dir"] else []
        running = running_daemon(self._settings.state_dir)
        if running and running.sqlite_file and running.sqlite_file != self._settings.database_text:
            self._flags["db"], self._settings = (
                running.sqlite_file,
                self._settings.model_copy(update={"db": running.sqlite_file}),
            )
            self._options.append(f"--db={running.sqlite_file}")
        self._news = News(self._settings, request["since"], self._options, tell)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._stopping.set).start())
        with closing(Database(address.parse(self._settings.database_text))) as database:
            listener = threading.Thread(target=self._listen, args=[database], daemon=True)
            listener.start()
            while not self._stopping.is_set():
                if settings := self._settings_of_own_daemon():
                    self._watch(settings)
                else:
                    self._stopping.wait(_LOOK_FOR_DAEMON_SECONDS)
            listener.join(_AFTER_PARENT_SECONDS)
            if self._own and (self._news.needs_more or not self._has_ended):
                app.run(self._own, True, lambda done, total: None)  # for the copies and the notifications
            with suppress(UserError):
                self._news.poll(database)
                self._news.finish(database, self._has_ended)

    def _settings_of_own_daemon(self) -> Settings | None:
        """None while another daemon watches our folders. Beside one that does not, we share only its history."""
        state_dir = self._settings.state_dir
        if (running := running_daemon(state_dir)) is None:
            return self._settings
        if all(_is_within(str(folder.path), running.folders) for folder in self._settings.watch):
            return None
        own = guests_folder(state_dir) / xxh3_64_hexdigest(ascii(self._folders).encode())
        if running.site is None or running_daemon(own):
            return None
        changes = {"state_dir": own, "db": self._settings.database_text, "site": self._settings.site or running.site}
        return self._settings.model_copy(update=changes)

    def _watch(self, settings: Settings) -> None:
        with suppress(OSError):  # the daemon says what is wrong with the folder
            settings.state_dir.mkdir(parents=True, exist_ok=True)
            with (settings.state_dir / "callback.log").open("w") as log:
                os.dup2(log.fileno(), 2)
        try:
            app.run(settings, False, lambda done, total: None, stop_asked=self._stopping)
            self._own = settings
        except UserError:
            if not running_daemon(settings.state_dir):  # or else another was quicker
                raise

    def _listen(self, database: Database) -> None:
        try:
            while not (self._stopping.is_set() or select.select([sys.stdin], [], [], _POLL_SECONDS)[0]):
                if os.getppid() != self._parent:  # its data loader's workers may hold our input open
                    break
                with suppress(UserError):  # the database is not made yet, or away
                    self._news.poll(database)
            else:
                said = json.loads((not self._stopping.is_set() and sys.stdin.readline()) or "{}")
                self._has_ended = said.get("has_ended", False)
                self._news.needs_more |= not said.get("has_judged_all")
            if not self._has_ended:
                signal.alarm(_AFTER_PARENT_SECONDS)
        finally:
            self._stopping.set()


def _is_within(path: str, folders: Iterable[str]) -> bool:
    def real(text: str) -> Path:
        return as_path(text if in_bucket(text) else os.path.realpath(text))

    return any(real(path).is_relative_to(real(folder)) for folder in folders)


def _awaited(connection: Connection, checkpoint_ids: Iterable[int]) -> set[int]:
    """Those of these saves whose training state is still to be looked at."""
    queue = schema.follow_up.c
    is_awaited = among(queue.checkpoint_id, checkpoint_ids) & (queue.kind == FollowUpKind.TRAINING_STATE)
    return set(connection.scalars(query(queue.checkpoint_id).where(is_awaited)))


@dataclass(slots=True)
class News:
    """What the history has gained about this training's saves."""

    settings: Settings
    since: float
    options: Sequence[str]
    """Those that a command needs to find this history."""
    tell: Callable[..., None]
    needs_more: bool = False
    """Copies or notifications may still be under way."""
    _after_id: int | None = None
    _seen: set[int] = field(default_factory=set)
    _ours: dict[int, Status] = field(default_factory=dict)
    _unjudged: dict[int, CheckpointRow] = field(default_factory=dict)
    _streams: set[int] = field(default_factory=set)
    _told: set[int] = field(default_factory=set)

    def poll(self, database: Database) -> None:
        if self._after_id is None:
            database.require_current()
        with database.reading() as connection:
            self._note_rows(connection)
            awaited = _awaited(connection, self._unjudged) if self._unjudged else ()
            judged = [row for row in self._unjudged.values() if row.id not in awaited]
            for finding in self._findings(connection, {row.stream_id for row in judged}):
                self._tell_finding(finding)
        for row in judged:
            del self._unjudged[row.id]
            self.needs_more |= (row.size_bytes or 0) > policy.SMALL // 3
            self.tell(save={"step": row.step, "modified_at": row.modified_at or 0, "seen_at": row.seen_at})

    def finish(self, database: Database, has_ended: bool) -> None:
        """Say how to resume, and note that no further save is due."""
        for stream_id in self._streams:
            if has_ended:
                with database.writing() as connection:
                    streams.save(
                        connection, replace(streams.locked(connection, stream_id), completed=True, due_at=None)
                    )
                    reconcile.close_rule(connection, stream_id, "overdue", time.time())
            if self._told:
                with database.reading() as connection:
                    self._tell_resume(connection, stream_id)

    def _note_rows(self, connection: Connection) -> None:
        folders = [str(folder.path) for folder in self.settings.watch]
        if self._after_id is None:
            self._after_id = connection.scalar(query(func.max(_c.id)).where(_c.seen_at < self.since)) or 0
        recent = connection.scalars(_RECENT_SAVES, {"after": self._after_id - _OUT_OF_ORDER}).all()
        for row in filter(None, [checkpoints.by_id(connection, each) for each in sorted(set(recent) - self._seen)]):
            is_new = row.seen_at >= self.since and (row.modified_at or row.seen_at) >= self.since
            if is_new and _is_within(row.path, folders):
                self._ours[row.id], self._unjudged[row.id] = row.status, row
                self._streams.add(row.stream_id)
        self._seen, self._after_id = set(recent), max([self._after_id, *recent])

    def _findings(self, connection: Connection, just_judged: set[int]) -> list[FindingRow]:
        """The new ones and, since a fault that comes back raises none, those that a save of ours still has."""
        raised = connection.execute(_RAISED, {"streams": list(self._streams), "since": self.since}).all()
        new = [each.id for each in raised if each.checkpoint_id in self._ours and each.id not in self._told]
        found = {each: row for each in new if (row := findings.by_id(connection, each))}
        for stream_id in just_judged:
            if streams.by_id(connection, stream_id).head_id in self._ours:
                causes = verdict(connection, stream_id).causes
                found |= {row.id: row for row in causes if row.resolution is not Resolution.ACKNOWLEDGED}
        return [found[each] for each in sorted(found.keys() - self._told)]

    def _tell_finding(self, finding: FindingRow) -> None:
        self._told.add(finding.id)
        self.needs_more = True
        is_missed = self._ours.get(finding.checkpoint_id or 0) is Status.MISSED
        fields = {"rule": finding.rule, "severity": finding.severity, "message": finding.message}
        is_about_a_save = finding.rule not in reconcile.ABOUT_NO_SAVE and not is_missed
        self.tell(finding=fields | {"stream": finding.stream_id, "is_about_a_save": is_about_a_save})

    def _tell_resume(self, connection: Connection, stream_id: int) -> None:
        stream = streams.by_id(connection, stream_id)
        point = resume.last_good_point(connection, stream_id, self.settings.state_dir, prefers_copy=True)
        if not (point and point.is_available):
            return
        files = FileSet.from_json(point.row.files or "")
        home = next((each.path for each in self.settings.watch if _is_within(files.path, [str(each.path)])), Path())
        folder = (Path.cwd() if in_bucket(home) else home.parent) / f"{home.name}-step-{point.row.step}"
        site = [f"--site={stream.site}"] if "://" in self.settings.database_text else []
        command = ["ckptmon", "restore", stream.name, str(folder), f"--step={point.row.step}", *site, *self.options]
        path = folder if files.path == files.folder else folder / files.entry
        fields = {"step": point.row.step, "command": shlex.join(command), "folder": str(folder), "path": str(path)}
        self.tell(resume=fields | {"stream": stream_id})


if __name__ == "__main__":
    main()
