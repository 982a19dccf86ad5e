"""Builds and runs `ckptmon serve`."""

import time
from contextlib import closing
from functools import partial

from monitor.config.settings import Settings
from monitor.daemon import systemd
from monitor.daemon.central.tasks import ServerTasks
from monitor.daemon.context import Clock
from monitor.daemon.history import HistoryKeeper
from monitor.daemon.notify.notifier import Notifier
from monitor.daemon.process import configure_logs, handle_signals
from monitor.daemon.scheduling import Task, TaskScheduler
from monitor.daemon.supervisor import Supervisor
from monitor.store import address
from monitor.store.database import Database
from monitor.util import logs
from monitor.web.server import Server

_STOP_SECONDS = 5.0


def serve(settings: Settings, database: Database, clock: Clock = time.time) -> None:
    """Serve until SIGTERM or SIGINT. Raises UserError."""
    stop_asked, supervisor = handle_signals(), Supervisor()
    configure_logs(settings)
    server = Server(settings, database, site=None, monitor=None, parts=supervisor.parts)
    own = ServerTasks(settings, database, clock, started_at=clock())
    with closing(Notifier(settings, None, database, clock)) as notifier:
        tasks = [
            Task("database", HistoryKeeper(database, on_open=lambda: None).keep_open, 5),
            Task("rounds", own.judge_rounds, 1, longest_seconds=3600),
            Task("silent sites", own.report_silent_sites, min(5, settings.rescan_seconds)),
            Task("expiry of findings", own.close_finished_findings, 60),
            Task("notifications", partial(notifier.deliver, lambda folder, stream, home: False), 1),
            Task("retention", own.prune, 3600, longest_seconds=86_400),
        ]
        supervisor.start("http", server.run)
        supervisor.start("scheduler", TaskScheduler(tasks, supervisor).run)
        logs.event("started", database=address.shown(database.url), listen=server.address, pages=server.url)
        systemd.notify("READY=1")
        while not stop_asked.wait(1):
            systemd.notify("WATCHDOG=1")
        supervisor.stopping.set()
        server.stop()
        supervisor.join(_STOP_SECONDS)
    logs.event("stopped")
