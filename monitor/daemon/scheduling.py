"""Runs the periodic tasks on APScheduler, and tells the supervisor of one that fails or hangs."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from monitor.daemon.supervisor import Supervisor, describe
from monitor.errors import ServiceUnavailable


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    """The part's name in /healthz and the metrics."""
    run: Callable[[], None]
    every_seconds: float
    longest_seconds: float = 900
    """A run that takes longer is reported as hung."""


class TaskScheduler:
    def __init__(self, tasks: Sequence[Task], supervisor: Supervisor) -> None:
        self._tasks, self._supervisor = tasks, supervisor
        self._started_at: dict[Task, float] = {}

    def run(self) -> None:
        """Run the tasks until the supervisor stops. Each has a thread, so that one that hangs holds up no other."""
        from apscheduler.executors.pool import ThreadPoolExecutor
        from apscheduler.schedulers.background import BackgroundScheduler

        logging.getLogger("apscheduler").setLevel(logging.ERROR)  # it warns of each run that a slow one displaces
        scheduler = BackgroundScheduler(
            executors={"default": ThreadPoolExecutor(len(self._tasks))},
            job_defaults={"misfire_grace_time": None, "coalesce": True},  # a late run must still happen
            timezone=UTC,
        )
        for task in self._tasks:
            self._supervisor.report(task.name, None)
            scheduler.add_job(
                self._run_task, "interval", [task], seconds=task.every_seconds, next_run_time=datetime.now(UTC)
            )
        scheduler.start()
        try:
            self._watch(scheduler._thread.is_alive)
        finally:
            scheduler.shutdown(wait=False)

    def _watch(self, is_scheduler_alive: Callable[[], bool]) -> None:
        while not self._supervisor.stopping.wait(1) and is_scheduler_alive():
            for task, started_at in dict(self._started_at).items():
                if time.monotonic() - started_at > task.longest_seconds:
                    self._supervisor.report(task.name, f"it has been running for over {task.longest_seconds:g} s")

    def _run_task(self, task: Task) -> None:
        self._started_at[task] = time.monotonic()
        try:
            task.run()
        except ServiceUnavailable:
            pass  # the database has a gauge of its own, and the next run tries again
        except Exception as error:
            self._supervisor.report(task.name, f"it fails ({describe(error)})", traceback=True)
        else:
            self._supervisor.report(task.name, None)
        finally:
            self._started_at.pop(task, None)
