"""Runs `ckptmon` in a fork of a process that has already imported it.

Importing takes most of a short command's time. The fork is a process of its own, with its own arguments, environment,
folder, streams, signals and exit code, and it runs the real `main()`.
"""

import atexit
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

PRELOADED = [
    "alembic.command",
    "fastapi",
    "jinja2",
    "monitor.api",
    "monitor.cli",
    "monitor.config.loading",
    "monitor.daemon.app",
    "monitor.web.app",
    "psycopg",
    "rich.progress",
    "rich.table",
    "sqlalchemy.dialects.postgresql.psycopg",
    "uvicorn",
]
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "OMP_", "OPENBLAS_", "NUMBA_", "PROMETHEUS_")
_lock = threading.Lock()
_requests = None


def _fixed_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


_START_ENVIRONMENT = dict(os.environ)


def can_fork(environment):
    """Whether a fork would act as a new interpreter does. Benchmarks, which run outside pytest, never fork."""
    return "PYTEST_VERSION" in os.environ and _fixed_at_start(environment) == _fixed_at_start(_START_ENVIRONMENT)


class ForkedCommand:
    """A running command, with the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, args, environment, cwd, stdout, stderr):
        self.args, self.returncode = list(map(str, args)), None
        self._replies, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = {"args": self.args, "env": dict(environment), "cwd": str(Path(cwd or ".").absolute())}
        with theirs, tempfile.TemporaryFile("w+") as file, _lock:
            json.dump(request, file)
            file.seek(0)
            socket.send_fds(_server(), [b"run"], [theirs.fileno(), file.fileno(), stdout, stderr])
        self.pid = int(self._replies.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            self._replies.settimeout(timeout)
            try:
                self.returncode = int(self._replies.recv(32))
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._replies.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(args, env, cwd, timeout):
    """As `subprocess.run` with captured text."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        command = ForkedCommand(args, env, cwd, stdout.fileno(), stderr.fileno())
        try:
            code = command.wait(timeout)
        finally:
            command.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command.args, code, stdout.read(), stderr.read())


def _server():
    global _requests
    if _requests is None:
        _requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=_START_ENVIRONMENT,
                cwd=Path(__file__).parents[2],
            )
        atexit.register(process.wait)
        atexit.register(_requests.close)
    return _requests


def _serve():
    """Forks for each request until the tests end. Returns only in a fork, ready to run the command."""
    for name in PRELOADED:
        with suppress(ImportError):  # an absent extra; the command itself reports anything worse
            import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as requests:
        while descriptors := socket.recv_fds(requests, 8, 4)[1]:
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            os._exit(0)
    replies, request, stdout, stderr = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        _report_exit(pid, replies)
    os.close(replies)
    _apply(request, stdout, stderr)


def _report_exit(pid, replies):
    with suppress(OSError):
        os.write(replies, b"%d" % pid)
        os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _apply(request_descriptor, stdout, stderr):
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # takes the free descriptor 0
    with os.fdopen(request_descriptor) as file:
        request = json.load(file)
    for descriptor, number in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    tempfile.tempdir = None
    sys.argv = ["ckptmon", *request["args"]]


if __name__ == "__main__":
    _serve()
    import_module("monitor.cli").main()
