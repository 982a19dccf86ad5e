"""A long backfill costs a live trainer no save."""

import os
import sqlite3
import time
from contextlib import closing

from tests.support.daemon import save, weights


def test_the_only_save_of_a_live_trainer_is_copied_before_those_of_other_runs(daemon):
    daemon.once()
    saved_at = time.time() - 60
    for number in range(210):
        os.utime(save(daemon.root / f"run{number}/step-1.safetensors", weights(1, seed=number)), (saved_at,) * 2)
    os.utime(live := save(daemon.root / "live/step-900.safetensors", weights(900)), (saved_at + 1,) * 2)
    with closing(sqlite3.connect(daemon.state / "history.db")) as slow_history:
        slow_history.execute("begin immediate")
        daemon.start(wait=False)
        daemon.wait(lambda: len(daemon.snapshots()) >= 200, "the copies", timeout=180)
        live.unlink()
    assert daemon.wait_sql("select status from checkpoint_history where step = 900") == [("ok",)]


def test_saves_that_a_backfill_only_passes_are_not_copied(daemon):
    daemon.config = "read_rate = 1_000_000"  # so that it lasts for seconds
    for step in range(1, 31):
        save(daemon.root / f"step-{step}.safetensors", weights(step, 10_000))
    daemon.once()
    copied = [step for (step,) in daemon.sql("select step from ckptmon_checkpoint where snapshot is not null")]
    assert (min(copied) > 15, max(copied)) == (True, 30)
