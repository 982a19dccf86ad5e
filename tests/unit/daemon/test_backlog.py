"""The order in which jobs are handed out."""

from dataclasses import replace

import pytest

from monitor.daemon.backlog import Backlog
from monitor.history.job import Job
from monitor.saves.file_set import FileSet
from monitor.saves.streams import AliasRank, StreamPosition


def job(stream, step):
    return Job("w", FileSet(f"{stream}{step}", "", "", ()), StreamPosition(stream, step), 0)


def drain(backlog, count):
    taken = []
    for _ in range(count):
        taken.append(backlog.take())
        backlog.finish(taken[-1])
    return [each.files.path for each in taken]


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


def copy_of(home, seen_at=0):
    position = StreamPosition(f"{home}/last", alias_rank=AliasRank.LAST, home=home)
    return Job("w", FileSet(f"{home}/last", "", "", ()), position, seen_at)


def original_in(home, seen_at=0):
    return Job("w", FileSet(f"{home}/step", "", "", ()), StreamPosition(f"{home}/step-N", 1, home=home), seen_at)


def test_a_copy_waits_for_its_original_however_long_that_takes_to_be_queued():
    backlog = Backlog(alias_delay=0)
    backlog.expect("w", [original_in("a").position])
    backlog.add([copy_of("a"), job("b", 1)])
    assert drain(backlog, 1) == ["b1"]
    backlog.add([original_in("a")])
    backlog.expect("w", [])
    assert drain(backlog, 2) == ["a/step", "a/last"]


def test_a_copy_does_not_wait_for_later_saves():
    backlog = Backlog(alias_delay=0)
    backlog.add([copy_of("a"), original_in("a", seen_at=60)])
    assert drain(backlog, 2) == ["a/last", "a/step"]


def test_an_old_runs_copy_goes_before_the_first_save_of_a_new_run_in_its_place():
    backlog = Backlog(alias_delay=0.05)
    backlog.add([replace(copy_of("a"), home_id="old"), replace(original_in("a"), home_id="new")])
    assert drain(backlog, 2) == ["a/last", "a/step"]


def test_a_live_save_goes_before_any_backfill_but_that_of_its_own_stream():
    backlog = Backlog()
    backlog.add(replace(job(f"old{number}-", 1), backfill=True) for number in range(300))
    backlog.add([replace(job("a", 1), backfill=True), job("a", 2), job("b", 1)])
    assert drain(backlog, 4) == ["a1", "b1", "a2", "old0-1"]


def test_the_work_for_many_waiting_copies_is_linear():
    looks = []
    backlog = Backlog(can_start=lambda job: looks.append(job) or True, alias_delay=0)
    backlog.add(each(f"run{number}") for number in range(2000) for each in (copy_of, original_in))
    taken = drain(backlog, 4000)
    order = {path: index for index, path in enumerate(taken)}
    assert all(order[f"run{number}/step"] < order[f"run{number}/last"] for number in range(2000))
    assert len(looks) == 4000


def test_slow_and_postponed_jobs_hold_up_only_their_own_stream():
    backlog = Backlog(is_slow=lambda job: job.group == "large")
    backlog.add([job("large", 1), job("a", 1), job("a", 2), job("b", 1)])
    backlog.postpone(backlog.take(slow_too=False), 3600)
    assert backlog.take(slow_too=False).files.path == "b1"
    assert (backlog.take().files.path, backlog.first_step("a")) == ("large1", 1)


def test_the_jobs_behind_a_running_one_end_before_a_step_that_is_about_to_come():
    backlog = Backlog()
    backlog.expect("w", [StreamPosition("a", 4)])
    backlog.add([*(job("a", step) for step in (5, 3, 2, 1)), job("b", 2)])
    first = backlog.take()
    assert [[each.files.path for each in backlog.following(first, most)] for most in (1, 9)] == [["a2"], ["a2", "a3"]]


@pytest.mark.parametrize(("meanwhile", "left"), [([], ["a4"]), ([0], ["a0", "a2", "a3", "a4"])])
def test_jobs_that_were_done_along_with_another_are_dropped_unless_one_has_come_before_them(meanwhile, left):
    backlog = Backlog()
    backlog.add(job("a", step) for step in range(1, 5))
    following = backlog.following(first := backlog.take(), 2)
    backlog.add(job("a", step) for step in meanwhile)
    backlog.finish_following(following)
    backlog.finish(first)
    assert drain(backlog, len(backlog)) == left
