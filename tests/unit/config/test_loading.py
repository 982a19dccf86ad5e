"""Configuration as people type it."""

import re

import pytest

from config import sample
from monitor.config import loading
from monitor.config.loading import ConfigError, load
from monitor.config.settings import Settings

CLEAN = 'threshold = 0.5\n[[watch]]\npath = "mes modèles"\n[watch.rules.stalled]\ncheckpoints = 5\n'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ckptmon.toml"


def faults(file, text):
    file.write_text(text)
    with pytest.raises(ConfigError) as caught:
        load(file)
    return [line.removeprefix(f"{file}: ") for line in caught.value.lines()]


def test_no_file_is_needed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    settings = load(paths=[tmp_path])
    assert (settings.database_text, settings.listen) == (f"{tmp_path}/ckptmon/history.db", "127.0.0.1:9753")


@pytest.mark.parametrize("content", [CLEAN, CLEAN.replace("\n", "\r\n"), "\ufeff" + CLEAN, CLEAN.rstrip()])
def test_files_as_they_are_saved(file, content):
    file.write_bytes(content.encode())
    (folder,) = load(file).watch
    assert (folder.path, folder.threshold, folder.rules.stalled.checkpoints) == (file.parent / "mes modèles", 0.5, 5)


def test_paths(file, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    file.write_text('state_dir = "~/state"\ndb = "sqlite:///../h.db"')
    settings = load(file)
    assert (str(settings.state_dir), settings.db) == ("/home/someone/state", str(file.parent.parent / "h.db"))


def test_flags_go_over_the_environment_and_that_over_the_file(file, monkeypatch):
    file.write_text(
        'site = "file"\nthreads = 1\nrules.zeroed.severity = "info"\n' + CLEAN + "[watch.rules.zeroed]\nexclude = 'b'"
    )
    for name, value in {"SITE": "environment", "THREADS": "2", "RULES__STALLED__ENABLED": "false"}.items():
        monkeypatch.setenv(f"CKPTMON_{name}", value)
    settings = load(file, {"site": "flag", "threshold": 0.25})
    (folder,) = settings.watch
    assert (settings.site, settings.threads, folder.threshold) == ("flag", 2, 0.25)
    assert (folder.rules.stalled.enabled, folder.rules.stalled.checkpoints) == (False, 5)
    assert (folder.rules.zeroed.severity, folder.rules.zeroed.exclude) == ("info", ("b",))


def test_all_faults_at_once_by_key(file):
    text = (
        'treshold = 1\nlisten = "x"\n[[watch]]\npath = "a"\npattern = "{stp}"\ndb = "x"\nrules.stalled.checkpoints = 0'
    )
    found = dict(line.split(": ", 1) for line in faults(file, text))
    assert found.keys() == {
        "treshold",
        "listen",
        "watch[0].pattern",
        "watch[0].db",
        "watch[0].rules.stalled.checkpoints",
    }
    assert "did you mean threshold" in found["treshold"]
    assert "top of the file" in found["watch[0].db"]


@pytest.mark.parametrize(
    "key", ["degenerate_weights.identical_share", "degenerate_weights.dead_share", "optimizer_setup.decay_per_step"]
)
def test_a_limit_that_a_score_is_divided_by_cannot_be_zero(file, key):
    (fault,) = faults(file, f"rules.{key} = 0")
    assert (key in fault, "greater than 0" in fault) == (True, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[watch]\npath = "a"', "[[watch]]"),
        ("site = \u201ca\u201d", "line 1"),
        ("threshold = nan", "threshold"),
        ("threshold = true", "threshold"),
        ('state_dir = ""', "empty"),
        ('[[watch]]\npath = "a"\n[[watch]]\npath = "a/b"', "overlap"),
        ('tensors.remap = [["(", ""]]', "regular expression"),
    ],
)
def test_faults_name_their_cause(file, text, cause):
    (fault,) = faults(file, text)
    assert cause in fault


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:port/db",
        "postgresql://me:p@hunter2@127.0.0.1:1/db",
        "mysql://me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2 and more",
        "postgres:/me:hunter2@127.0.0.1/db",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(file, url):
    (fault,) = faults(file, f'db = "{url}"')
    assert fault.startswith("db: ")
    assert "hunter2" not in fault


def test_the_sample_is_current_and_all_of_it_is_valid(file):
    assert sample.FILE.read_text() == sample.text()
    file.write_text(re.sub(r"^# ", "", sample.text(), flags=re.MULTILINE))
    settings = load(file)
    assert settings.rules == Settings().rules
    assert settings.model_fields_set == Settings.model_fields.keys()


def test_the_services_configuration_is_for_a_command_that_names_no_other(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "SERVICE_CONFIG", tmp_path / "ckptmon.toml")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "ckptmon.toml").write_text('site = "service"')
    (tmp_path / "ckptmon.env").write_text('CKPTMON_DB="/srv/history.db"\n')
    assert (load().site, load().db, str(load().state_dir)) == ("service", "/srv/history.db", "/var/lib/ckptmon")
    assert load(paths=["runs"]).site is load(flags={"state_dir": "mine"}).site is None
    (tmp_path / "ckptmon").mkdir()
    (tmp_path / "ckptmon/state.json").touch()
    assert load().site is None
