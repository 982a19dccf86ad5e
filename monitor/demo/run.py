"""A small federation, really trained while the real daemon watches. One of its clients turns bad."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from monitor.demo.simulation import DEMO_ROUNDS, simulate
from monitor.errors import UserError
from monitor.hooks import RoundWriter
from monitor.reports import lookup
from monitor.reports.rounds import last_round
from monitor.store import address
from monitor.store.database import Database

_PATIENCE_SECONDS, _STOP_SECONDS, _POLL_SECONDS = 120, 10, 0.1
_ROUND_SECONDS = 0.2
"""Training takes milliseconds; with this pause the daemon follows a run instead of finding a finished one."""
_CONFIG = """\
site = "demo"
state_dir = "state"
listen = "127.0.0.1:0"
snapshots = { min_free = 0 }  # the files are tiny, so a nearly full disk will do

[[watch]]
path = "fl"
"""


@dataclass(frozen=True, slots=True)
class Stage:
    """The demo's folder."""

    folder: Path

    @property
    def database(self) -> Path:
        return self.folder / "state" / "history.db"

    @property
    def log(self) -> Path:
        return self.folder / "daemon.log"


def perform(stage: Stage, progress: Callable[[int, int], None]) -> list[float]:
    """Returns when every round is judged, with the global model's accuracy after each, from round 0."""
    rounds = stage.folder / "fl"
    rounds.mkdir()
    writer = RoundWriter(rounds)
    accuracies: list[float] = []
    with _daemon(stage) as process, closing(Database(address.parse(str(stage.database)))) as database:

        def judged() -> int:
            with database.reading() as connection:
                federations = lookup.federations_of(lookup.streams_at(connection, None))
                last = last_round(connection, federations[0]) if federations else None
            number = last.round if last else 0
            progress(len(accuracies) + number, 2 * DEMO_ROUNDS + 1)
            return number

        _wait(stage, process, lambda: " started " in stage.log.read_text(errors="replace"), "start")
        for trained in simulate():
            if not writer.save_round(trained.number, trained.global_weights, trained.client_weights):
                raise UserError(f"{rounds}: cannot save the demo's rounds; make room there, or set TMPDIR.")
            accuracies.append(trained.accuracy)
            judged()
            time.sleep(_ROUND_SECONDS)
        _wait(stage, process, lambda: judged() == DEMO_ROUNDS, "judge every round")
    return accuracies


def _wait(stage: Stage, process: subprocess.Popen[bytes], condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            last = stage.log.read_text(errors="replace").strip().rpartition("\n")[2] or "nothing"
            raise UserError(f"the demo's daemon did not {what}; --keep keeps its log, which ends with: {last}")
        time.sleep(_POLL_SECONDS)


@contextmanager
def _daemon(stage: Stage) -> Iterator[subprocess.Popen[bytes]]:
    config = stage.folder / "ckptmon.toml"
    config.write_text(_CONFIG)
    # The user's settings could send the demo's rows to a real database, and its finding to a real pager.
    environment = {key: value for key, value in os.environ.items() if not key.upper().startswith("CKPTMON_")}
    environment.pop("NOTIFY_SOCKET", None)
    command = [sys.executable, "-P", "-m", "monitor", "run", "-c", str(config)]
    with stage.log.open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    try:
        yield process
    finally:
        process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:
            process.kill()
            process.wait()
