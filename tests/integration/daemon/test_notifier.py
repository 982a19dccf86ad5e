"""The queue, the sending processes and a real receiver."""

import json
import logging
import os
import sys
import time
from contextlib import ExitStack, closing

import pytest

from monitor.config.settings import Settings
from monitor.daemon import notifier as target
from monitor.daemon.notifier import Notifier
from monitor.daemon.notify_sender import Kind
from monitor.errors import UserError
from monitor.store import address, findings, sites
from monitor.store.database import Database
from monitor.store.failures import DatabaseBusy
from monitor.store.rows import FindingRow, RowMapping, StreamRow
from monitor.store.schema import finding, stream
from tests.support.commands import wait_for
from tests.support.daemon import query
from tests.support.receiver import DRIP, Receiver


class Site:
    """A history, a receiver, and notifiers whose clock the test moves."""

    def __init__(self, url, stack):
        self.url, self.stack, self.now = url, stack, time.time()
        self.receiver = stack.enter_context(Receiver())
        self.webhook = f"http://{self.receiver.address}/hook"
        self.database = stack.enter_context(closing(Database(address.parse(url), lock_seconds=0.1)))
        self.database.migrate()

    def notifier(self, site="lab", folders=None, **settings):
        notifier = Notifier(Settings(**settings), site, self.database, lambda: self.now, folders)
        return self.stack.enter_context(closing(notifier))

    def add(self, name, severity="critical", site="lab", folder="runs", message="w has NaN"):
        with self.database.writing() as connection:
            streams = RowMapping(stream, StreamRow, {"alias_rank": "standing"})
            stream_id = streams.insert(connection, StreamRow(site, name, folder, "/", 0))
            row = FindingRow(stream_id, None, None, "non_finite", "", severity, message, True, self.now, self.now)
            RowMapping(finding, FindingRow).insert(connection, row)

    def deliver(self, notifier, after=400):
        self.now += after
        notifier.deliver(lambda *_: False, wait=True)

    def posted(self):
        return [body["stream"] for body in self.receiver.taken["/hook"]]

    def queued(self):
        rows = "select (select count(*) from ckptmon_finding where not delivered), count(*) from ckptmon_delivery"
        return query(self.url, rows)[0]


@pytest.fixture
def site(request, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    uses_both = "database_url" in request.fixturenames
    with ExitStack() as stack:
        yield Site(request.getfixturevalue("database_url") if uses_both else f"{tmp_path}/history.db", stack)


def test_a_target_that_is_down_neither_blocks_nor_repeats_for_the_others(site, database_url, monkeypatch, caplog):
    pytest.importorskip("apprise")
    monkeypatch.setattr(findings, "PAGE", 1)
    settings = {"webhook": site.webhook, "notify": [f"json://me:hunter2@{site.receiver.address}/t0ken"]}
    settings["public_url"] = "https://ckptmon.example/"
    site.receiver.answer = lambda path, _: 200 if path == "/hook" else 503
    site.add("a"), site.add("note", "info"), site.add("b", "warning")
    site.deliver(first := site.notifier(**settings))
    assert site.posted() == ["a", "note", "b"]
    assert (first.webhook_failures, first.notify_failures, first.trouble) == (0, 1, "notify[0]: HTTP 503")
    stored = query(site.url, "select target from ckptmon_delivery")
    assert not [word for word in ("hunter2", "t0ken") if word in f"{[vars(r) for r in caplog.records]}{stored}"]

    site.receiver.answer = lambda *_: 200
    site.deliver(restarted := site.notifier(**settings))
    assert [(body["title"], body["message"], body["type"]) for body in site.receiver.taken["/t0ken"]] == [
        ("[critical] non_finite in a at lab", "w has NaN\nhttps://ckptmon.example/findings/1", "failure"),
        ("[warning] non_finite in b at lab", "w has NaN\nhttps://ckptmon.example/findings/3", "warning"),
    ]
    assert (site.posted(), site.queued(), restarted.trouble) == (["a", "note", "b"], (0, 0), None)


def test_a_receiver_that_drips_does_not_block_later_findings(site, monkeypatch):
    monkeypatch.setitem(target.SECONDS_PER_MESSAGE, Kind.WEBHOOK, 1)
    site.receiver.answer = lambda _, body: DRIP if body["stream"] == "a" else 200
    site.add("a"), site.add("b")
    site.deliver(notifier := site.notifier(webhook=site.webhook))
    assert (notifier.webhook_failures, notifier.trouble) == (1, "webhook: no complete answer in 1 s")
    site.deliver(notifier)
    assert (site.posted(), site.queued()) == (["b"], (1, 0))


@pytest.mark.parametrize(("status", "is_kept"), [(500, True), (302, True), (400, False)])
def test_a_failed_message_is_kept_unless_it_is_refused(site, caplog, status, is_kept):
    site.receiver.answer = lambda *_: status
    site.add("a")
    site.deliver(notifier := site.notifier(webhook=site.webhook))
    site.receiver.answer = lambda *_: 200
    site.deliver(notifier, after=0.5)
    assert (site.posted(), notifier.webhook_failures) == ([], 1)
    assert caplog.record_tuples == [("ckptmon", logging.WARNING, "webhook_failed")]
    site.deliver(notifier, after=0.6)
    assert (site.posted(), site.queued()) == (["a"] * is_kept, (0, 0))


def test_a_locked_database_does_not_repeat_a_message(site):
    site.add("a")
    notifier = site.notifier(webhook=site.webhook)
    with closing(Database(site.database.url)) as other, other.writing():
        for _ in range(2):
            with pytest.raises(DatabaseBusy):
                site.deliver(notifier)
    wait_for(lambda: notifier.deliver(lambda *_: False) or site.queued() == (0, 0))
    assert site.posted() == ["a"]


def test_a_process_handles_only_its_own_findings(site):
    site.add("ours"), site.add("other folder", folder="other"), site.add("other site", site="other")
    site.add("uploaded", site="oslo")
    with site.database.writing() as connection:
        sites.locked(connection, "oslo", site.now)
    site.deliver(site.notifier(site=None))
    assert site.queued() == (4, 0)
    site.deliver(site.notifier(folders=["runs"]))
    site.deliver(site.notifier(site=None, webhook=site.webhook))
    assert (site.posted(), site.queued()) == (["uploaded"], (2, 0))


def test_names_stay_text_in_a_chat_tool(site):
    pytest.importorskip("apprise")
    site.add("a", message="@channel *w*")
    site.deliver(site.notifier(notify=[f"mmost://{site.receiver.address}/token"]))
    (body,) = site.receiver.taken["/hooks/token"]
    assert body["text"].endswith("@\u200bchannel \\*w\\*")


@pytest.mark.parametrize("url", ["hunter2://127.0.0.1/hunter2", "json://127.0.0.1/hunter2, json://127.0.0.1/b"])
def test_a_bad_url_is_refused_without_being_shown(site, url):
    pytest.importorskip("apprise")
    with pytest.raises(UserError, match=r"notify\[0\]: Apprise does not read it") as refusal:
        site.notifier(notify=[url])
    assert "hunter2" not in str(refusal.value)


def test_on_finding_gets_each_warning_as_json_without_a_shell(site, tmp_path):
    script = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read()); sys.exit(3)"
    notifier = site.notifier(on_finding=[sys.executable, "-c", script, str(seen := tmp_path / "$HOME; seen")])
    site.add("$(a)"), site.add("note", "info"), site.add("b", "warning")
    site.deliver(notifier), site.deliver(notifier)
    bodies = list(map(json.loads, seen.read_text().splitlines()))
    assert [(body["stream"], body["last_good_step"]) for body in bodies] == [("$(a)", None), ("b", None)]
    assert (notifier.notify_failures, site.queued()) == (2, (0, 0))


def test_on_finding_is_ended_at_its_limit_with_what_it_started(site, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    alive = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    notifier = site.notifier(on_finding=["sh", "-c", 'sleep 600 > "$0" & wait', str(pipe)], on_finding_seconds=0.5)
    site.add("a")
    site.deliver(notifier)
    assert (notifier.notify_failures, site.queued()) == (1, (0, 0))
    os.set_blocking(alive, True)
    assert os.read(alive, 1) == b""  # nobody has it open any more
    os.close(alive)


def test_an_on_finding_that_cannot_run_is_refused_at_the_start(site):
    with pytest.raises(UserError, match="no program 'scancel 1234'"):
        site.notifier(on_finding=["scancel 1234"])
