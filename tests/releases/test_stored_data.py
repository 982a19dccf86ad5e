"""Today's code opens what each release stored, whole, and goes on from it. `scenario.py` says what is in there."""

import numpy as np
import pytest

from tests.releases import archive, scenario
from tests.support.daemon import weights

pytestmark = pytest.mark.slow
FINDINGS = "select stream, rule, step, resolution from finding_history where severity != 'info' order by 1, 2"


def distance(old, new):
    return pytest.approx(np.sqrt(sum(np.square(new[name] - old[name], dtype=float).sum() for name in old)))


def assert_rows_are_kept(released, today):
    for view, rows in released.items():
        assert rows, f"the release has no row in {view}"
        by_old_columns = {tuple(row[column] for column in rows[0]): row for row in today[view]}
        for row in rows:
            if view == "client_history" and row["step"] == 8:
                continue  # the round that the release had not judged yet
            kept = by_old_columns.get(tuple(row.values()))
            assert kept, f"{view} has lost or changed {row}"
            assert {column: kept[column] for column in kept.keys() - row.keys() if kept[column] is not None} == {}, view


@pytest.mark.parametrize("release", archive.RELEASES, ids=lambda release: release.name)
def test_a_release_opens_whole_and_goes_on(release, any_daemon):
    daemon = any_daemon
    released = archive.unpack(release, daemon)
    archive.save_later(daemon)
    daemon.once()

    assert_rows_are_kept(released, archive.view_rows(daemon))
    last = max(row["checkpoint_id"] for row in released["checkpoint_history"])
    new = daemon.sql("select stream, step, status from checkpoint_history where checkpoint_id > :last", last=last)
    assert sorted(new) == sorted(
        [
            *(("runs/plain/checkpoint-N", step, "ok") for step in (70, 80)),
            *(("runs/single", step, "ok") for step in (3, 4)),
            *((f"runs/{run}/step-N", 3, "ok") for run in ("open", "acknowledged", "rollback")),
            ("runs/rollback/step-N", 2, "duplicate"),  # known by a stored fingerprint
            *(("runs/fl/global", number, "ok") for number in (8, 9, 10)),
            *((f"runs/fl/clients/{name}", number, "ok") for name in scenario.CLIENTS for number in (9, 10)),
        ]
    )

    # The files of the first two diffs are gone: the old side is a recorded snapshot, and the new side a pending one.
    diffs = "select old_step, l2_distance from diff_history where stream = :stream and step = :step"
    assert daemon.sql(diffs, stream="runs/plain/checkpoint-N", step=70) == [(60, distance(weights(60), weights(70)))]
    for step in (3, 4):
        expected = distance(weights(step - 1, seed=1), weights(step, seed=1))
        assert daemon.sql(diffs, stream="runs/single", step=step) == [(step - 1, expected)]

    # Round 8's clients were sketched by the release, and its global step today.
    shares = daemon.sql("select weight, own_cosine > 0.8 from client_history where step = 8")
    assert shares == [(pytest.approx(0.25, abs=1e-3), True)] * 4

    findings = daemon.sql(FINDINGS)
    assert [row for row in findings if row[1] == "non_finite"] == [
        ("runs/acknowledged/step-N", "non_finite", 2, "acknowledged"),
        ("runs/open/step-N", "non_finite", 2, None),
    ]
    assert ("runs/plain/checkpoint-N", "update_spike", 80, None) in findings  # needs the stored baseline
    assert ("runs/rollback/step-N", "rollback", 3, None) in findings  # needs the stored fingerprints
    assert {(stream, rule) for stream, rule, *_ in findings if "/fl/" in stream} == {
        ("runs/fl/clients/oslo", "client_direction")  # needs the stored memory of its updates
    }
    assert not [row for row in findings if row[0] in ("runs/single", "gated/step-N")]
