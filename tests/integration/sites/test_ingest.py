"""What a site can and cannot do to the server's history."""

import gzip
import json
import time

import pytest
from fastapi import HTTPException

from monitor.config.settings import Federation
from monitor.daemon.server import ServerTasks
from monitor.history.rounds import WaitingRound, is_due, is_plausible, sites_behind
from monitor.sites.export import PathHider
from monitor.sites.protocol import MAX_JSON_BYTES
from monitor.store import findings, sites, streams, tokens
from monitor.store.sites import SiteRow
from monitor.web.api import BURST_SECONDS, Allowances, parse_batch

SKETCH = {"norm": 1.0, "direction": [1 / 32] * 1024}
FINDING = {
    "id": 1,
    "stream": 1,
    "checkpoint": 1,
    "step": 1,
    "rule": "non_finite",
    "severity": "critical",
    "message": "NaN",
    "lasting": True,
    "cause": "holds",
    "created_at": 1000,
    "occurred_at": 1000,
}


def stream(client, stream_id=1):
    name = f"fl/clients/{client}" if client else "fl/global"
    place = {"folder": "fl", "home": "fl", "alias_rank": 0, "federation": "trial", "is_shared": True}
    return {"id": stream_id, "name": name, "client": client, **place}


def round_of(client, number=1, fingerprint="same", row_id=1, sketch=SKETCH):
    checkpoint = {"id": row_id, "stream": 1, "path": "fl/file", "status": "ok", "epoch": 0, "step": number}
    return {
        "streams": [stream(client)],
        "checkpoints": [checkpoint | {"seen_at": 1000, "fingerprint": fingerprint}],
        "updates": [{"checkpoint": row_id, "round": number, "state": "ready", "sketch": sketch}],
    }


def test_the_same_ids_and_names_at_another_site_touch_nothing(server):
    server.send("oslo", **round_of("a"), findings=[FINDING])
    before = server.sql("select * from finding_history"), server.sql("select * from checkpoint_history")
    closed = FINDING | {"cause": "over", "resolved_at": 1001, "resolution": "passed"}
    assert server.send("lima", streams=[stream("b")], findings=[closed], deleted_streams=[1]) == []
    assert server.send("lima", deleted_findings=[1], diffs=[{"checkpoint": 1}]) == ["its checkpoint has not been taken"]
    assert (server.sql("select * from finding_history"), server.sql("select * from checkpoint_history")) == before


def test_a_client_belongs_to_the_site_that_sent_it_first(server):
    server.send("oslo", **round_of("a"))
    assert server.send("lima", **round_of("a"))[0] == "client a belongs to another site; give it a name of its own"
    assert server.sql("select site, client from client_history") == [("oslo", "a")]


@pytest.mark.parametrize("second", ["lima", "oslo"])
def test_a_global_step_is_never_replaced_and_a_difference_is_a_finding(server, second):
    server.send("oslo", **round_of(None))
    server.send("pune", **round_of(None, sketch=SKETCH | {"norm": 2.0}))
    assert server.sql("select rule from finding_history") == []
    server.send(second, **round_of(None, fingerprint="other", row_id=2, sketch=SKETCH | {"norm": 3.0}))
    assert server.sql("select norm from ckptmon_update") == [(1.0,)]
    assert server.sql("select site, rule, step from finding_history") == [(second, "global_model_differs", 1)]
    assert [each.rule for each in server.receipts[second].verdicts] == ["global_model_differs"]
    assert ("oslo" in server.receipts[second].verdicts[0].message) == (second == "oslo")
    server.send("pune")
    assert server.receipts["pune"].verdicts == []


def test_an_upload_to_a_spoilt_federation_locks_no_other_sites_stream(server):
    """On Postgres, two uploads that each held their own would wait for one another."""
    for site in ("oslo", "lima"):
        server.send(site, **round_of(None))
    with server.database.writing() as connection:
        connection.exec_driver_sql("update ckptmon_federation set spoilt_from = 2")
    second = round_of(None, number=2, row_id=2)
    second["checkpoints"][0]["good"] = True
    with server.database.reading() as other_upload:
        streams.named(other_upload, "lima", "fl/global", lock=True)
        assert server.send("oslo", **second) == []
    assert server.sql("select count(*) from ckptmon_checkpoint where step = 2 and not good") == [(1,)]


def test_a_site_cannot_judge_a_shared_round_or_close_the_servers_findings(server):
    server.send("oslo", **round_of("a"))
    verdict = {"stream": 1, "round": 1, "clients": 1, "flagged": 0, "judged_at": 0}
    finished = {"stream": 1, "quiet_at": 0}
    assert "only the server" in server.send("oslo", streams=[stream("a")], rounds=[verdict], states=[finished])[0]
    with server.database.writing() as connection:
        place = {"stream_id": 1, "checkpoint_id": None, "step": 1, "rule": "client_norm", "subject": ""}
        times = {"created_at": 0, "occurred_at": 0}
        findings.insert(connection, findings.FindingRow(**place, severity="warning", message="", lasting=True, **times))
    server.send("oslo", deleted_findings=[1])
    ServerTasks(server.settings, server.database, time.time, 0).close_finished_findings()
    assert server.sql("select rule from finding_history where resolved_at is null") == [("client_norm",)]


def test_a_batch_takes_effect_once_and_an_old_one_never(server):
    first = server.next_batch("oslo", **round_of("a"), findings=[FINDING])
    assert [server.take("oslo", first).applied for _ in range(2)] == [1, 1]
    server.send("oslo", deleted_findings=[1])
    assert server.take("oslo", first).applied == 2
    skipping = server.next_batch("oslo", **round_of("a", 2, row_id=2)).model_copy(update={"after": 7, "sequence": 8})
    assert server.take("oslo", skipping).applied == 2
    assert (server.sql("select step from checkpoint_history"), server.sql("select 1 from finding_history")) == (
        [(1,)],
        [],
    )


@pytest.mark.parametrize("its_time", [1060, 4e9])
def test_a_sites_clock_is_not_trusted(server, its_time):
    server.send("oslo", sent_at=its_time, **round_of("a"), findings=[FINDING | {"occurred_at": its_time - 60}])
    with server.database.reading() as connection:
        assert findings.by_id(connection, 1).occurred_at == pytest.approx(time.time() - 60, abs=30)


def test_an_acknowledgement_at_the_server_outlasts_later_uploads(server):
    server.send("oslo", **round_of("a"), findings=[FINDING])
    with server.database.writing() as connection:
        findings.acknowledge(connection, [1], time.time(), by="the operator")
    server.send("oslo", streams=[stream("a")], findings=[FINDING | {"message": "more"}])
    assert server.sql("select message, acknowledged_by from finding_history") == [("more", "the operator")]


def test_a_silent_site_is_a_finding_until_it_calls(server):
    with server.database.writing() as connection:
        tokens.add(connection, "oslo", tokens.TokenRole.SITE, 0)
    server.send("oslo")
    states = []
    for ahead, started_ago in ((300, 900), (900, 60), (900, 900), (900, 60), (0, 900)):
        now = time.time() + ahead
        ServerTasks(server.settings, server.database, lambda now=now: now, now - started_ago).report_silent_sites()
        states.append(server.sql("select rule from finding_history where resolved_at is null"))
    assert states == [[], [], [("site_silent",)], [("site_silent",)], []]


def test_a_token_expires_and_its_site_stays_on_the_roster(server):
    with server.database.writing() as connection:
        old = tokens.add(connection, "oslo", tokens.TokenRole.SITE, 0, expires_at=1)
        assert (tokens.find(connection, old), sites.roster(connection)[0].last_heard_at) == (None, None)
        new = tokens.add(connection, "oslo", tokens.TokenRole.SITE, time.time(), time.time() + 60)
        assert tokens.find(connection, new).name == "oslo"
    server.send("oslo")
    assert server.sql("select site from site_roster where last_heard_at is not null") == [("oslo",)]


@pytest.mark.parametrize("change", ["delete from ckptmon_action", "update ckptmon_action set actor = 'eve'"])
def test_the_record_can_only_be_added_to(server, change):
    for _ in range(2):
        server.send("oslo", actions=[{"id": 1, "action": "acknowledged", "created_at": 5, "actor": "ada"}])
    with pytest.raises(Exception, match="can only be added to"), server.database.writing() as connection:
        connection.exec_driver_sql(change)
    assert server.sql("select site, action, actor from action_history") == [("oslo", "acknowledged", "ada")]


def test_a_site_of_version_1_gets_no_field_that_it_does_not_know(server):
    server.send("oslo")
    assert json.loads(server.receipts["oslo"].to_json(1)).keys().isdisjoint({"notice", "spoilt_from"})


def body(**records):
    return json.dumps({"version": 1, "sent_at": 0} | records).encode()


def with_sketch(**changes):
    return body(**round_of("a", sketch=SKETCH | changes))


TENSORS = {"checkpoint": 1, "tensors": [{"name": "w", "kind": 0}] * 1000}
REFUSED = {
    "another version": (body(version=3), "identity", 422),
    "an unknown field": (body(site="oslo"), "identity", 422),
    "a pickle": (b"\x80\x04K\x01.", "identity", 422),
    "deep nesting": (b"[" * 100_000, "identity", 422),
    "NaN in a sketch": (with_sketch(direction=[float("nan")] * 1024), "identity", 422),
    "an infinite norm": (with_sketch(norm=float("inf")), "identity", 422),
    "a short sketch": (with_sketch(direction=[1.0]), "identity", 422),
    "a sketch that overflows": (with_sketch(direction=[1e300] * 1024), "identity", 422),
    "a NUL in a name": (body(streams=[stream("a\0")]), "identity", 422),
    "too many records": (body(deleted_findings=[1] * 150, deleted_streams=[1] * 150), "identity", 422),
    "too many tensors": (body(diffs=[TENSORS] * 6), "identity", 422),
    "a gzip bomb": (gzip.compress(b" " * (MAX_JSON_BYTES + 1), 1), "gzip", 413),
    "no gzip": (body(), "gzip", 400),
    "another encoding": (body(), "br", 415),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_bodies(case):
    content, encoding, status = REFUSED[case]
    with pytest.raises(HTTPException) as refusal:
        parse_batch(content, encoding)
    assert refusal.value.status_code == status


def test_a_site_that_uses_up_its_share_waits_and_no_other_does():
    now = [0.0]
    allowances = Allowances(lambda: now[0])

    def wait_of(site):
        try:
            with allowances.turn(site):
                return 0
        except HTTPException as refusal:
            return int(refusal.headers["Retry-After"])

    with allowances.turn("busy"):
        assert (wait_of("busy"), wait_of("calm")) == (1, 0)
    allowances.charge("busy", BURST_SECONDS + 2)
    assert (wait_of("busy"), wait_of("calm")) == (9, 0)
    now[0] += 9
    assert wait_of("busy") == 0


@pytest.mark.parametrize(
    ("first_ago", "last_ago", "closed", "behind", "expected"),
    [
        (40, 31, True, False, True),
        (40, 10, True, False, False),
        (40, 31, True, True, False),
        (301, 0, True, True, True),  # a site that never stops sending
        (600, 600, False, False, False),
        (1900, 0, False, True, True),
    ],
)
def test_when_a_round_is_due(first_ago, last_ago, closed, behind, expected):
    assert is_due(WaitingRound(5, -first_ago, -last_ago, closed), behind, Federation(), now=0) == expected


def test_which_sites_a_round_waits_for():
    members = [
        SiteRow("caught up", 1000, caught_up_at=995),
        SiteRow("uploading", 1000, caught_up_at=900),
        SiteRow("past it", 1000),
        SiteRow("just killed", 950),
        SiteRow("long silent", 100),
        SiteRow("has left", 950, has_left=True),
    ]
    waiting = WaitingRound(5, 980, 990, True)
    assert sites_behind(members, {"past it"}, waiting, 0, 1000) == ["uploading", "just killed"]
    assert "long silent" in sites_behind(members, {"past it"}, waiting, 970, 1000)  # the server was down


@pytest.mark.parametrize(
    ("number", "near_it", "members", "expected"),
    [(6, 1, 3, True), (99, 1, 3, False), (99, 2, 3, True), (99, 1, 1, True)],
)
def test_one_site_cannot_move_a_federation_far_ahead(number, near_it, members, expected):
    assert is_plausible(number, 5, near_it, members) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the same weights as /data/my runs/a/step-1.pt", "the same weights as runs/a/step-1.pt"),
        ("/data/my runs has more than 5 streams", "runs has more than 5 streams"),
        ("could not be run: /models/ref.pt: no such file", "could not be run: ref.pt: no such file"),
        ("see /var/lib/ckptmon/snapshots", "see snapshots"),
        ("in s3://bucket/prefix/file", "in file"),
        ("3/4 of clients/oslo/round-1.pt", "3/4 of clients/oslo/round-1.pt"),
    ],
)
def test_paths_in_text(text, expected):
    assert PathHider({"/data/my runs": "runs", "/var/lib/ckptmon": "", "/": ""}).any_in(text) == expected
