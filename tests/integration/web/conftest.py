"""One recorded history and one browser for all these tests, and servers that run in this process."""

import shutil
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest

from monitor.config.settings import Settings
from monitor.store import address
from monitor.store.database import Database
from monitor.web import app as web
from monitor.web.access import Backend
from tests.integration.web.browser import Visitor
from tests.integration.web.history import RUINED, write_runs
from tests.support.commands import program
from tests.support.daemon import Daemon


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The SQLite file. Tests that change it take `scratch`."""
    folder = tmp_path_factory.mktemp("pages")
    daemon = Daemon(folder, f"{folder}/history.db", flags=["--site", "lab"])
    write_runs(daemon.root)
    daemon.once()
    return daemon.db


@pytest.fixture
def scratch(recorded, tmp_path):
    with closing(sqlite3.connect(recorded)) as source, closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        source.backup(copy)
    return str(tmp_path / "copy.db")


def move_to_sites(db):
    """As if each client of the ruined federation were at a site of its own, and its global model at a fifth."""
    with closing(sqlite3.connect(db)) as connection, connection:
        places = "coalesce('clinic-' || substr(client, 6), 'head-office')"
        connection.execute(f"update ckptmon_stream set site = {places} where name like '{RUINED}/%'")


@contextmanager
def serving(db, monitor=None, bound_to="127.0.0.1", site="lab", parts=None, **settings):
    """A client of a new server. It always listens on loopback; `bound_to` is only what it is told."""
    with closing(Database(address.parse(db))) as database, socket.create_server(("127.0.0.1", 0)) as listener:
        database.migrate()
        app = web.create_app(Backend(Settings(db=db, **settings), database, monitor, bound_to, parts), site)
        url, stopping = f"http://127.0.0.1:{listener.getsockname()[1]}", threading.Event()
        thread = threading.Thread(target=web.serve, args=(app, listener, stopping), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
                client.database = database
                yield client
        finally:
            stopping.set()
            thread.join()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(serving(*args, **options))


@pytest.fixture(scope="session")
def client(recorded):
    with serving(recorded) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    """By module, since Playwright's event loop would be in the way of other tests in this process."""
    playwright = pytest.importorskip("playwright.sync_api")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--disable-gpu"]
    # The shell is the same engine, without a window's cost.
    chromium = shutil.which("chromium-headless-shell") or program("chromium")
    with (
        playwright.sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=chromium, args=offline)) as browser,
    ):
        yield browser.new_context(ignore_https_errors=True)  # the proxy's certificate is made for the test


@pytest.fixture
def visitor(browser):
    """A tab. The test fails if it logs an error, opens a dialog or asks for anything outside its server."""
    with closing(browser.new_page()) as page:
        visitor = Visitor(page)
        yield visitor
        assert visitor.faults == []
    browser.clear_cookies()
