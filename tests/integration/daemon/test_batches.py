"""Small saves that wait in a row are read and recorded together, and give the history that they would one by one."""

import os

import numpy as np
import pytest

from monitor.daemon import processor
from monitor.readers import reading
from monitor.readers.pool import ReaderFailed
from tests.support.daemon import save, weights
from tests.support.in_process import InlineReaders, InProcessDaemon

HISTORY = (
    "select step, status, good, fingerprint, attempt from ckptmon_checkpoint order by id",
    "select old_step, step, l2_distance from diff_history order by diff_id",
    "select step, tensor, last_update_cosine from tensor_history order by 1, 2",
    "select rule, step, message, resolution from finding_history order by finding_id",
    "select head_id, last_good_id, memory, memory_before, last_update from ckptmon_stream",
)


def write_run(root, fault):
    for step in range(1, 25):
        tensors = weights({"stall": min(step, 9), "rollback": (step - 1) % 12}.get(fault, step))
        if fault == "nan" and step >= 10:
            tensors["head.bias"][0] = np.nan
        path = save(root / f"checkpoint-{step}/model.safetensors", tensors)
        if fault == "cut" and step in (7, 8, 20):
            os.truncate(path, 300)
        if fault != "late optimizer" or step > 8:
            save(path.with_name("optimizer.safetensors"), {"state.head.bias.exp_avg": tensors["head.bias"]})


@pytest.fixture
def calls(monkeypatch):
    tasks, call = [], InlineReaders.call
    monkeypatch.setattr(
        InlineReaders, "call", lambda self, task, *rest, **more: tasks.append(task) or call(self, task, *rest, **more)
    )
    return tasks


@pytest.mark.parametrize("fault", [None, "nan", "cut", "stall", "rollback", "late optimizer"])
def test_the_history_is_that_of_single_saves(tmp_path, monkeypatch, calls, fault):
    histories = []
    write_run(tmp_path / "runs", fault)
    for most in (1, 16):
        monkeypatch.setattr(processor, "_MOST_IN_BATCH", most)
        daemon = InProcessDaemon(tmp_path / str(most))
        daemon.paths = [tmp_path / "runs"]
        calls.clear()
        daemon.once()
        histories.append([daemon.sql(query) for query in HISTORY])
    assert histories[0] == histories[1]
    assert reading.diff_in_turn in calls
    assert fault or calls.count(reading.diff) < 12


def test_a_save_that_breaks_its_reader_costs_no_other(tmp_path, monkeypatch):
    def opened(target, *rest, real=reading.Target.open):
        if "checkpoint-9/" in str(target.entry):
            raise ReaderFailed("died (Segmentation fault)")
        return real(target, *rest)

    monkeypatch.setattr(reading.Target, "open", opened)
    daemon = InProcessDaemon(tmp_path)
    write_run(daemon.root, None)
    daemon.once()
    assert daemon.statuses() == [(step, "unreadable" if step == 9 else "ok") for step in range(1, 25)]
