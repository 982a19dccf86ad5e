"""The order in which jobs are handed out."""

from monitor.daemon.job import Job
from monitor.daemon.jobs.backlog import Backlog
from monitor.naming.file_set import FileSet
from monitor.naming.streams import StreamPosition


def job(stream, step):
    return Job("w", FileSet(f"{stream}{step}", "", "", ()), StreamPosition(stream, step), 0)


def drain(backlog, count):
    taken = []
    for _ in range(count):
        taken.append(backlog.take(lambda job: True))
        backlog.finish(taken[-1])
    return [each.version.path for each in taken]


def test_a_long_stream_does_not_starve_the_others():
    backlog = Backlog()
    backlog.add([*(job("a", step) for step in range(9, 0, -1)), job("b", 2), job("b", 1), job("c", 1)])
    assert drain(backlog, 6) == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_a_stream_waits_for_an_earlier_step_that_is_about_to_come():
    backlog = Backlog()
    backlog.expect("w", [StreamPosition("a", 1)])
    backlog.add([job("a", 2), job("b", 1)])
    assert drain(backlog, 1) == ["b1"]
    backlog.add([job("a", 1)])
    backlog.expect("w", [])
    assert drain(backlog, 2) == ["a1", "a2"]
