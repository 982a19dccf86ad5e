"""The listener gives back what it takes from the system."""

import os
from contextlib import suppress
from pathlib import Path

import pytest
from watchdog.observers.inotify_c import InotifyFD

from monitor.daemon.watch.events import Listener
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
