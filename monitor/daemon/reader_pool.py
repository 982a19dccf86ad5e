"""Child processes that read checkpoints, so that a file which kills or hangs its reader costs only that process."""

import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from monitor.diff.compare import Progress
from monitor.errors import UserError
from monitor.util.gc import collect_seldom

_Request = TypeVar("_Request")
_Result = TypeVar("_Result")
_MOST_IDLE = 2
_START_SECONDS = 120
# BLAS would start a thread for each core, whatever our own limit.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class ReaderFailed(Exception):
    """The reader died, hung or met a fault of ours."""


class _Reader:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P: the working folder may be a watched one, and nothing may be imported from there.
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD,
                process_group=0,
            )
        self.channel = Connection(ours.detach())
        self._started = False

    def call(self, task: Callable[..., Any], request: object, timeout: float, on_progress: Callable[[], None]) -> Any:
        try:
            self.channel.send((task, request))
            # Loading Python is slow on a busy machine, and is not the file's fault.
            while self.channel.poll(timeout if self._started else max(timeout, _START_SECONDS)):
                self._started = True
                if (message := self.channel.recv()) is not None:
                    return message
                on_progress()
        except (EOFError, OSError):
            code = self.end()
            raise ReaderFailed(f"died ({signal.strsignal(-code) if code and code < 0 else code})") from None
        self.end()
        raise ReaderFailed(f"made no progress for {timeout:.0f} s")

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def end(self) -> int | None:
        self.kill()
        self.channel.close()
        if self.process.stdin:
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # on a hung mount not even SIGKILL ends it
            self.process.wait(1)
        return self.process.returncode


class ReaderPool:
    """A pool with a process for each caller that is inside `call`."""

    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._lock = threading.Lock()
        self._on_progress = on_progress
        self._idle = [_Reader()]  # started ahead, so that the first checkpoint does not wait for Python to load
        self._busy: set[_Reader] = set()

    def call(self, task: Callable[[_Request, Progress], _Result], request: _Request, timeout: float) -> _Result:
        """`timeout` is for each stretch without progress. Raises the task's UserError, or ReaderFailed."""
        with self._lock:
            reader = self._idle.pop() if self._idle else _Reader()
            if reader.process.poll() is not None:
                reader.end()
                reader = _Reader()
            self._busy.add(reader)
        try:
            result: _Result
            result, error = reader.call(task, request, timeout, self._on_progress)
        finally:
            with self._lock:
                self._busy.discard(reader)
        with self._lock:
            self._idle.append(reader)
            spare = self._idle.pop(0) if len(self._idle) > _MOST_IDLE else None
        if spare:
            spare.end()
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._lock:
            for reader in self._busy:
                reader.kill()
            while self._idle:
                self._idle.pop().end()


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def serve(descriptor: int) -> None:
    # systemd signals every process of a service at once, and a reader's death would be blamed on its file.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("1000")  # when memory runs out, we go before a trainer does
    collect_seldom()
    import_module("monitor.daemon.reading")
    channel = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        channel.send(None)
        while True:
            task, request = channel.recv()
            channel.send(_outcome(task, request, channel))


def _outcome(task: Callable[..., Any], request: object, channel: Connection) -> tuple[object, Exception | None]:
    try:
        return task(request, lambda done, total: channel.send(None) if done < total else None), None
    except UserError as error:
        return None, error
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        return None, ReaderFailed(f"failed ({type(error).__name__}: {error!s:.200}, in {where.name})")
