import pytest

from tests.support.daemon import Daemon


@pytest.fixture
def daemons(tmp_path):
    """Makes daemons, each in a folder of its own, and ends them after the test."""
    made = []

    def make(**options):
        made.append(Daemon(tmp_path / f"site{len(made)}", **options))
        return made[-1]

    yield make
    for each in made:
        each.kill()


@pytest.fixture
def daemon(daemons):
    """On SQLite, not yet started."""
    return daemons()


@pytest.fixture
def any_daemon(daemons, database_url):
    """On each database in turn."""
    return daemons(db=database_url)
