"""Writers that pause, fail, hurry or go back. No half-written file may yield a diff, and no loss may go uncounted."""

import json
import os
import signal
import threading
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import save as to_safetensors

from tests.support.daemon import save, weights

BIG = 4096


def outlast(daemon):
    """Returns once the daemon has taken a later checkpoint elsewhere and has listed the folder again."""
    marker = len(list(daemon.root.glob("marker/*")))
    save(daemon.root / f"marker/step-{marker}.safetensors", weights(marker, seed=9))
    daemon.wait_sql("select * from checkpoint_history where stream like '%marker%'", marker + 1)
    for _ in range(3):
        scanned = daemon.metric("last_scan_timestamp_seconds")
        daemon.wait(lambda scanned=scanned: daemon.metric("last_scan_timestamp_seconds") > scanned)


def history(daemon):
    return daemon.sql(
        "select step, status from checkpoint_history where stream not like '%marker%' order by checkpoint_id"
    )


IMPATIENT = "rescan_seconds = 0.3\ncorrupt_after_seconds = 0.3\n"


@pytest.mark.parametrize("events", ["true", "false"])
def test_writers_pause_with_the_file_open(daemons, events):
    daemon = daemons(config=f"{IMPATIENT}events = {events}")
    content = to_safetensors(weights(2, BIG))
    files = []
    for kind in ("growing", "sized", "filled"):
        save(daemon.root / kind / "step-1.safetensors", weights(1, BIG))
        files.append(file := (daemon.root / kind / "step-2.safetensors").open("wb", 0))
        if kind == "growing":
            daemon.start()  # the others are opened in its hearing
        elif kind == "sized":
            file.truncate(len(content))
        else:
            file.write(bytes(len(content)))
            file.seek(0)
        file.write(content[:1000])
    daemon.wait_recorded(3)
    outlast(daemon)
    assert history(daemon) == [(1, "ok")] * 3
    for file in files:
        file.write(content[1000:])
        file.close()
    daemon.wait_recorded(7)
    assert history(daemon) == [(1, "ok")] * 3 + [(2, "ok")] * 3
    assert daemon.sql("select distinct max_abs_diff < 0.01 from diff_history where old_step = 1") == [(True,)]
    assert daemon.findings() == []


def test_shards_replaced_one_by_one_under_a_valid_index(daemons):
    daemon = daemons(config=IMPATIENT).start()
    shards = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(weights(0), 1)}

    def write(step, names, index):
        for name in names:
            save(daemon.root / "m" / shards[name], {name: weights(step)[name]})
        if index:
            (daemon.root / "m/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    write(1, shards, index=True)
    daemon.wait_recorded(1)
    write(2, list(shards)[:1], index=False)
    outlast(daemon)
    assert history(daemon) == [(1, "ok")]
    write(2, list(shards)[1:], index=True)
    assert daemon.wait_sql("select value_changed from diff_history where stream = 'runs/m' and step = 2") == [(3,)]


@pytest.mark.parametrize("snapshot", ["copy", "none"])
def test_overwritten_or_cut_while_we_read(daemons, snapshot):
    daemon = daemons(config=f'snapshot = "{snapshot}"\nread_rate = "8MB"\nthreads = 1\nrescan_seconds = 0.3')
    daemon.start()
    path, size = daemon.root / "model.safetensors", 1 << 19
    for value, last in ((1, False), (2, False), (3, True)):
        save(path, {name: np.full(size, value, np.float32) for name in "abc"})
        if not last:
            daemon.wait(lambda: is_open_under(daemon, path), "the daemon to read")
            os.truncate(path, 100)
    daemon.wait(lambda: daemon.sql("select count(*) from checkpoint_history where status = 'ok'") >= [(1,)])
    outlast(daemon)
    # A mix of two versions would differ from its neighbours by different amounts in different places.
    assert (
        daemon.sql("select * from tensor_history where max_abs_diff <> mean_abs_diff and tensor in ('a', 'b', 'c')")
        == []
    )
    assert {status for _, status in history(daemon)} <= {"ok", "missed"}
    save(daemon.root / "best.safetensors", {name: np.full(size, 3, np.float32) for name in "abc"})
    daemon.wait_sql("select * from checkpoint_history where status = 'duplicate'")


def is_open_under(daemon, path):
    psutil = pytest.importorskip("psutil")
    parent = psutil.Process(daemon.process.pid)
    try:
        return any(file.path == str(path) for each in (parent, *parent.children()) for file in each.open_files())
    except psutil.Error:
        return False


def test_what_outruns_us_is_counted(daemon):
    daemon.start()

    def train(step):
        save(daemon.root / f"step-{step}.safetensors", weights(step))
        (daemon.root / f"step-{step - 1}.safetensors").unlink(missing_ok=True)
        save(daemon.root / "one/m.safetensors", weights(step, seed=1))

    train(1)
    daemon.wait_recorded(2)
    daemon.process.send_signal(signal.SIGSTOP)
    for step in (2, 3, 4):
        train(step)
    daemon.process.send_signal(signal.SIGCONT)
    daemon.wait_recorded(8)
    assert daemon.metric("checkpoints_total", status="missed") == 4
    assert sorted(daemon.sql("select old_step, step from diff_history where old_step > 0")) == [(1, 4), (1, 4)]
    assert {rule for rule, _ in daemon.findings()} == {"bad_checkpoint"}


def test_snapshots_do_not_wait_for_a_slow_diff(daemon):
    daemon.start()
    save(daemon.root / "step-1.safetensors", weights(1))
    daemon.wait_recorded(1)
    daemon.wait(lambda: not daemon.sql("select id from ckptmon_follow_up"))
    _validating, *comparing = daemon.readers()
    assert comparing
    for reader in comparing:
        reader.suspend()
    for step in (2, 3, 4):
        path = save(daemon.root / f"step-{step}.safetensors", weights(step))
        daemon.wait(lambda step=step: daemon.metric("backlog_checkpoints") == step - 1)
        path.unlink()
    for reader in comparing:
        reader.resume()
    assert daemon.wait_recorded(4) == [(step, "ok") for step in (1, 2, 3, 4)]


def test_late_steps_and_a_resumed_run(daemon):
    daemon.start()
    saves = [(10, 10), (30, 30), (20, 20), (40, 40), (30, 31), (40, 41), (50, 51)]
    for count, (step, trained) in enumerate(saves, 1):
        save(daemon.root / f"step-{step}.safetensors", weights(trained))
        daemon.wait_recorded(count)
        assert daemon.metric("last_step") == (30 if step == 20 else step)
    assert daemon.pairs() == [(None, 10), (10, 30), (10, 20), (30, 40), (20, 30), (30, 40), (40, 50)]
    last, usual = (daemon.sql("select l2_distance from diff_history order by diff_id")[i][0] for i in (-1, 3))
    assert last == pytest.approx(usual, rel=1e-3)  # against the new step 40, not the abandoned one
    assert daemon.findings() == []


def test_renamed_files_and_folders_are_no_losses(daemon):
    daemon.start()
    save(daemon.root / "checkpoint-1/model.safetensors", weights(1))
    daemon.wait_recorded(1)
    save(daemon.root / "tmp-checkpoint-2/model.safetensors", weights(2)).parent.rename(daemon.root / "checkpoint-2")
    save(daemon.root / "checkpoint-9/model.safetensors", weights(3)).parent.rename(daemon.root / "checkpoint-3")
    save(daemon.root / "checkpoint-4/.tmpA1b2C3", weights(4)).rename(daemon.root / "checkpoint-4/model.safetensors")
    assert daemon.wait_recorded(4) == [(step, "ok") for step in (1, 2, 3, 4)]
    assert daemon.findings() == []


@pytest.mark.parametrize(
    ("written", "old", "new"),
    [
        ("saving.safetensors", "saving.safetensors", "step-1.safetensors"),
        ("step-9/model.safetensors", "step-9", "step-1"),
    ],
)
def test_a_save_that_is_renamed_while_it_is_read_is_no_loss(daemons, written, old, new):
    psutil = pytest.importorskip("psutil")
    daemon = daemons(config='read_rate = "2MB"\nsnapshot = "none"').start()
    path = save(daemon.root / written, weights(1, 1 << 19))

    def is_being_read():
        with suppress(psutil.NoSuchProcess):
            return any(file.path == str(path) for reader in daemon.readers() for file in reader.open_files())

    daemon.wait(lambda: daemon.metric("backlog_checkpoints") and is_being_read())
    (daemon.root / old).rename(daemon.root / new)
    daemon.wait_sql("select 1 from checkpoint_history where step = 1")
    daemon.wait(lambda: daemon.metric("backlog_checkpoints") == 0)
    assert (daemon.wait_recorded(1), daemon.findings()) == ([(1, "ok")], [])


def test_the_trainer_never_notices_us(daemons):
    psutil = pytest.importorskip("psutil")
    daemon = daemons(config='read_rate = "20MB"').start()
    traces, done = [], threading.Event()

    def look():
        while not done.is_set():
            for process in daemon.readers():
                with suppress(psutil.NoSuchProcess):
                    traces.extend(area.path for area in process.memory_maps() if str(daemon.root) in area.path)

    looking = threading.Thread(target=look)
    looking.start()
    paths = [save(daemon.root / f"step-{step}.safetensors", weights(step, 1 << 18)) for step in (1, 2)]
    before = [path.stat() for path in paths]
    daemon.wait_recorded(2)
    done.set()
    looking.join()
    assert traces == []
    assert [(p.stat().st_ctime_ns, p.stat().st_nlink) for p in paths] == [(s.st_ctime_ns, 1) for s in before]
    assert sorted(daemon.root.iterdir()) == paths
    assert not any(is_open_under(daemon, path) for path in paths)
