"""The listener tells a rename from a loss, and gives back what it takes from the system."""

import os
import re
import shutil
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from watchdog import events
from watchdog.observers.inotify_c import InotifyFD

from monitor.saves.feed import ChangeFeed
from monitor.saves.patterns import Grouping
from monitor.saves.scan import Scanner
from monitor.saves.tracker import FileTracker, lost_checkpoints, were_renamed
from monitor.storage.events import Changes, Listener
from tests.support.commands import wait_for


def inotify_instances():
    count = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            count += os.fspath(link.readlink()) == "anon_inode:inotify"
    return count


def probe(listener, root):
    assert listener.has_watches_left()


def start_and_stop(listener, root):
    listener.start()
    listener.stop()


def fail_to_start(listener, root):
    root.rmdir()
    with pytest.raises(FileNotFoundError):
        listener.start()


@pytest.mark.parametrize("use", [probe, start_and_stop, fail_to_start])
def test_a_brief_use_on_a_busy_machine_leaks_no_inotify_instance(tmp_path, monkeypatch, use):
    run = InotifyFD.run

    def run_late(reader):
        reader.stopped_event.wait(0.1)
        run(reader)

    monkeypatch.setattr(InotifyFD, "run", run_late)
    root = tmp_path / "runs"
    root.mkdir()
    before = inotify_instances()
    use(Listener(root, lambda: None, tmp_path / "state", lambda path: False), root)
    wait_for(lambda: inotify_instances() <= before, "the instance to be closed", timeout=10)


def watched_inodes():
    found = set()
    for info in Path("/proc/self/fdinfo").iterdir():
        with suppress(OSError):
            found |= {
                int(inode, 16) for inode in re.findall(r"^inotify wd:\w+ ino:(\w+)", info.read_text(), re.MULTILINE)
            }
    return found


def test_folders_that_are_not_scanned_take_no_watch(tmp_path):
    for name in ("run/old", "data/a/b", "state/snapshots"):
        (tmp_path / name).mkdir(parents=True)
    listener = Listener(
        tmp_path, lambda: None, tmp_path / "state", lambda path: False, lambda path: "/data" not in path
    )
    listener.start()
    for name in ("run/data/c", "run/new"):
        (tmp_path / name).mkdir(parents=True)
    wait_for(lambda: (tmp_path / "run/new").stat().st_ino in watched_inodes(), "the new folder's watch")
    inodes = watched_inodes()
    listener.stop()
    watched = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.stat().st_ino in inodes)
    assert watched == ["run", "run/new", "run/old"]


@pytest.mark.parametrize(
    ("event", "paths", "is_lost"),
    [
        (events.DirMovedEvent, ["step-9", "step-3"], False),
        (events.FileMovedEvent, ["step-9/model.safetensors", "step-9/other.safetensors"], False),
        (events.DirDeletedEvent, ["step-9"], True),
        (events.FileDeletedEvent, ["step-9/model.safetensors"], True),
        (events.DirMovedEvent, ["step-8", "step-3"], True),
    ],
)
def test_the_event_that_explains_an_absence_may_come_after_the_scan(tmp_path, event, paths, is_lost):
    absent = Scanner(tmp_path, "w", Grouping()).imagine(("step-9",), "model.safetensors")
    listener = Listener(tmp_path, lambda: None, tmp_path / "state", lambda path: True)
    listener.start()
    threading.Timer(0.02, listener.dispatch, [event(*(str(tmp_path / path) for path in paths))]).start()
    renamed = were_renamed([absent.files], listener)
    listener.stop()
    assert renamed == [not is_lost]


def test_a_move_is_remembered_across_scans_until_its_path_is_used_again(tmp_path):
    absent = Scanner(tmp_path, "w", Grouping()).imagine(("step-9",), "model.safetensors")
    listener = Listener(tmp_path, lambda: None, tmp_path / "state", lambda path: True)
    listener.dispatch(events.DirMovedEvent(absent.files.folder, str(tmp_path / "step-3")))
    listener.take_changes()
    assert were_renamed([absent.files], listener) == [True]
    listener.dispatch(events.DirCreatedEvent(absent.files.folder))
    assert were_renamed([absent.files], listener) == [False]


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_save_that_a_scan_caught_half_deleted_is_not_lost(tmp_path, is_saved_again):
    (folder := tmp_path / "checkpoint-9").mkdir()
    for number in (1, 2):
        (folder / f"model-0000{number}-of-00002.safetensors").write_bytes(b"shard")
    scanner, tracker = Scanner(tmp_path, "w", Grouping()), FileTracker()
    (whole,) = scanner.list_folder((folder.name,)).candidates
    tracker.mark_known(whole.files)
    left = whole.files.stats[0]._replace(changed_ns=whole.files.stats[0].changed_ns + 10**12 * is_saved_again)
    half = replace(whole, files=replace(whole.files, stats=(left,)))
    gone = tracker.observe([half], False, 0, 0)
    shutil.rmtree(folder)
    feed = ChangeFeed("w", scanner, False, lambda: None, tmp_path / "state")
    assert len(gone) == 1
    assert lost_checkpoints(gone, Changes(), set(), feed, scanner, tracker) == [half] * is_saved_again
