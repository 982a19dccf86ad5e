"""A thread or a task that fails is reported, and goes on when it can."""

import pytest

from monitor.daemon import backlog as workers
from monitor.daemon import supervisor as supervision
from monitor.daemon.backlog import Backlog
from monitor.daemon.supervisor import Task, TaskScheduler
from monitor.errors import OutOfResources
from monitor.history.job import Job
from monitor.readers.pool import ReaderFailed
from monitor.saves.file_set import FileSet
from monitor.saves.streams import StreamPosition
from monitor.store.failures import SchemaMissing
from monitor.util.backoff import Backoff
from tests.support.commands import wait_for


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.setattr(Backoff, "next", lambda backoff: 0.01)
    made = supervision.Supervisor()
    yield made
    made.stopping.set()


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_a_thread_that_dies_is_reported_and_restarted(supervisor, error):
    starts = []

    def run():
        starts.append(supervisor.parts()["part"])
        if len(starts) == 1:
            raise error
        supervisor.stopping.wait()

    supervisor.start("part", run)
    wait_for(lambda: len(starts) == 2)
    assert starts == [None, f"its thread died and is restarted ({error.__name__})"]


def test_a_task_that_fails_or_hangs_is_named_and_holds_up_no_other(supervisor):
    divisor, runs = [0], []
    tasks = [
        Task("fails", lambda: 1 / divisor[0], 0.02),
        Task("hangs", supervisor.stopping.wait, 0.02, longest_seconds=0),
        Task("works", lambda: runs.append(1), 0.02),
    ]
    supervisor.start("scheduler", TaskScheduler(tasks, supervisor).run)
    wait_for(lambda: [name for name, trouble in supervisor.parts().items() if trouble] == ["fails", "hangs"])
    divisor[0], runs[:] = 1, []
    wait_for(lambda: supervisor.parts()["fails"] is None and runs)


@pytest.mark.parametrize(
    ("error", "tries", "reason"),
    [
        (SchemaMissing("a restore"), 7, None),
        (OutOfResources("no descriptors"), 7, None),
        (ReaderFailed("died"), 4, "set aside after 3 tries: its reader died"),
        (KeyError("ours"), 4, "a fault in ckptmon"),
    ],
)
def test_only_a_files_own_faults_count_against_it(supervisor, error, tries, reason):
    backlog, seen = Backlog(), []

    def process(job):
        seen.append(job)
        if len(seen) < 7 and job.failure is None:
            raise error

    backlog.add([Job("w", FileSet("file", "", "", ()), StreamPosition("run", 1), 0)])
    workers.WorkerPool(backlog, supervisor, process, lambda error: None).start()
    wait_for(lambda: not backlog)
    supervisor.stopping.set()
    backlog.close()
    assert (len(seen), supervisor.parts()["recording"]) == (tries, None)
    assert seen[-1].failure.reason.startswith(reason) if reason else seen[-1].failure is None
