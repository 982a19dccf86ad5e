"""Today's code opens what each release stored, whole, and goes on from it.

`scenario.py`, `health.py` and `consortium.py` say what is in there.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.releases import archive, consortium, health, scenario
from tests.support.commands import ckptmon_json
from tests.support.daemon import weights

FINDINGS = "select stream, rule, step, resolution from finding_history where severity != 'info' order by 1, 2"


def distance(old, new):
    return pytest.approx(np.sqrt(sum(np.square(new[name] - old[name], dtype=float).sum() for name in old)))


def assert_rows_are_kept(released, today):
    for view, rows in released.items():
        if view == "site_roster":  # only a server has one, and it hears from its site again
            rows = [{column: row[column] for column in row.keys() - {"last_heard_at"}} for row in rows]
            assert all(any(row.items() <= kept.items() for kept in today[view]) for row in rows)
            continue
        assert rows, f"the release has no row in {view}"
        by_old_columns = {tuple(row[column] for column in rows[0]): row for row in today[view]}
        for row in rows:
            if view == "client_history" and row["step"] == 8:
                continue  # the round that the release had not judged yet
            if view in ("checkpoint_history", "tensor_history") and (row["stream"], row["step"]) == health.AWAITED:
                continue  # its follow-up was still to come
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
    assert sorted(row for row in new if not row[0].startswith("health/")) == sorted(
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

    findings = [row for row in daemon.sql(FINDINGS) if not row[0].startswith("health/")]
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

    if release in archive.SINCE_0_2:
        assert_the_faults_go_on(daemon)


def assert_the_faults_go_on(daemon):
    found = """
        select f.stream, f.rule, f.step, f.last_good_step, first.step from finding_history f
        join finding_history first on first.finding_id = f.incident_id where f.stream like 'health/%' order by 1, 3
    """
    assert daemon.sql(found) == [
        ("health/damaged/checkpoint-N", "zeroed", 300, 200, 300),
        ("health/damaged/checkpoint-N", "outlier", 400, 200, 300),
        ("health/damaged/checkpoint-N", "non_finite", 500, 200, 300),  # joins the stored incident
        ("health/idle/step-N", "not_training", 7, 4, 7),  # needs the stored count of still saves
        ("health/reset/checkpoint-N", "optimizer_reset", 300, 200, 300),  # needs the follow-up and the last check
    ]
    stream, step = health.AWAITED
    losses = daemon.sql("select step, loss from checkpoint_history where stream = :stream order by 1", stream=stream)
    assert losses == [(100, 1), (200, 0.5), (step, pytest.approx(1 / 3))]

    last_good = ckptmon_json("last-good", "damaged", *daemon.options())
    assert (last_good["step"], last_good["exists"], last_good["kept"]) == (200, False, True)
    restored, saved = daemon.root.parent / "restored", daemon.root.parent / "as-saved"
    ckptmon_json("restore", "damaged", restored, *daemon.options())
    health.save_step(saved, 200, health.damaged(200))
    np.testing.assert_equal(contents(restored), contents(saved))


def contents(folder):
    return {path.name: path.read_text() if path.suffix == ".json" else load_file(path) for path in folder.iterdir()}


@pytest.mark.parametrize("release", archive.SINCE_0_2, ids=lambda release: release.name)
def test_a_server_opens_whole_and_its_site_goes_on_uploading(release, database_url, tmp_path, monkeypatch):
    with consortium.server_and_site(tmp_path, database_url) as (server, site):
        at_server, at_site = archive.unpack_server(release, server, site)
        server.start()
        secrets = consortium.secrets(server)
        answers = {name: server.request("GET", "/api/v1/status", secrets[name]).status_code for name in secrets}
        assert answers == {consortium.SITE: 403, "viewer": 200, "revoked": 401}

        for name, value in consortium.environment(server).items():
            monkeypatch.setenv(name, value)
        archive.save_later(site)
        site.start()
        server.wait_sql("select 1 from round_history where step = 10")
        site.wait_sql("select 1 from finding_history where rule = 'client_direction'")  # the server's verdict
        checkpoints = "select stream, step, status, fingerprint from checkpoint_history order by 1, 2"
        site.wait_recorded(len(at_site["checkpoint_history"]) + consortium.LATER_CHECKPOINTS)
        site.wait(lambda: server.sql(checkpoints) == site.sql(checkpoints), "each checkpoint at the server, once")
        site.wait(lambda: site.metric("upstream_waiting_rows") == 0, "an empty outbox")

        assert_rows_are_kept(at_server, archive.view_rows(server))
        assert_rows_are_kept({view: rows for view, rows in at_site.items() if rows}, archive.view_rows(site))
        assert server.sql(FINDINGS) == [
            ("runs/acknowledged/step-N", "non_finite", 2, "acknowledged"),
            ("runs/fl/clients/oslo", "client_direction", 9, None),  # needs the server's memory of its updates
            ("runs/open/step-N", "non_finite", 2, None),
        ]
        shares = server.sql("select weight, own_cosine > 0.8 from client_history where step = 8")
        assert shares == [(pytest.approx(0.25, abs=1e-3), True)] * 4


@pytest.mark.parametrize("release", archive.SINCE_0_2, ids=lambda release: release.name)
def test_a_server_takes_the_batches_of_a_site_that_has_not_upgraded(release, tmp_path):
    with (
        consortium.server_and_site(tmp_path / "released") as (released, site),
        consortium.server_and_site(tmp_path / "new") as (server, _),
    ):
        _, at_site = archive.unpack_server(release, released, site)
        token = server.token(consortium.SITE)
        server.start()

        def post(batch):
            return server.request("POST", "/api/v1/uploads", token, json=batch).raise_for_status().json()

        batches = [json.loads(line) for line in (site.root.parent / "batches.jsonl").read_text().splitlines()]
        history = post({"version": batches[0]["version"], "sent_at": batches[0]["sent_at"]})["history"]
        for after, batch in enumerate(batches):
            receipt = post(batch | {"history": history, "after": after, "sequence": after + 1})
            assert (receipt["applied"], receipt.get("refused", [])) == (after + 1, [])
        for view in ("checkpoint_history", "diff_history", "finding_history", "gate_history"):
            assert server.sql(f"select count(*) from {view}") == [(len(at_site[view]),)], view
