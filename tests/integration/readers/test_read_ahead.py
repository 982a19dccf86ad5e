"""`doctor` reads small saves while it judges the earlier ones."""

import os
from contextlib import closing

import pytest

from monitor.config.loading import load
from monitor.readers.pool import ReaderPool
from monitor.readers.reading import diff_in_turn
from monitor.reports import doctor
from tests.support.daemon import save, weights


class Counting(ReaderPool):
    reads = 0

    def call(self, task, request, *words, **options):
        self.reads += len(request) if task is diff_in_turn else 1
        return super().call(task, request, *words, **options)


@pytest.mark.parametrize("is_steady", [True, False])
def test_the_diagnosis_is_the_same_and_a_steady_run_is_read_once(tmp_path, monkeypatch, is_steady):
    for step, state in enumerate(range(8) if is_steady else (0, 1, 2, 2, 1, 900, 4, 5)):
        path = save(tmp_path / f"step-{step}.safetensors", weights(state))
        if not is_steady and step == 6:
            os.truncate(path, 300)
    found = []
    with closing(Counting()) as readers:
        for limit in (doctor._READ_AHEAD_BYTES, 0):
            monkeypatch.setattr(doctor, "_READ_AHEAD_BYTES", limit)
            diagnosis = doctor.diagnose(load(None, {"quiet_seconds": 0}, [str(tmp_path)]), readers, lambda *_: None)
            found.append(([each.message for each in diagnosis.findings], diagnosis.streams[0].last_good))
    assert found[0] == found[1]
    assert readers.reads == 16 if is_steady else found[0][0]
