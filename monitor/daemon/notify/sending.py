"""Starts a `sender` process and collects its results, without waiting for it."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from monitor.daemon.notify.sender import Kind, Outcome, Result

_START_SECONDS = 60
"""Loading Python and Apprise is slow on a busy machine, and is not the receiver's fault."""


class Sending:
    """Each of the payloads may take `seconds`. Raises OSError if the process cannot start."""

    def __init__(self, kind: Kind, url: str, payloads: Sequence[dict[str, object]], seconds: float) -> None:
        self._seconds, self._unanswered, self._buffer = seconds, len(payloads), b""
        self._deadline = time.monotonic() + _START_SECONDS + seconds
        self.is_over = False
        # -P: the working folder may be a watched one, and nothing may be imported from there.
        command = [sys.executable, "-P", "-m", Kind.__module__]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
        )
        assert self._process.stdin and self._process.stdout
        self._output = self._process.stdout
        # Not on the command line, where any user of the host could read the URL.
        with suppress(BrokenPipeError), self._process.stdin as request:
            request.write(json.dumps({"kind": kind, "url": url, "seconds": seconds, "payloads": payloads}).encode())

    def results(self, wait_seconds: float = 0) -> list[Result]:
        """The results that have come since the last call, in the order of the payloads."""
        if self.is_over:
            return []
        poller = select.poll()
        poller.register(self._output, select.POLLIN)
        if not poller.poll(1000 * wait_seconds):
            return self._ended(timed_out=True) if time.monotonic() > self._deadline else []
        if not (chunk := os.read(self._output.fileno(), 1 << 16)):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            return self._ended(timed_out=self._process.returncode == -signal.SIGALRM)
        *lines, self._buffer = (self._buffer + chunk).split(b"\n")
        results = [(Outcome(outcome), reason) for outcome, reason in map(json.loads, lines)]
        self._deadline = time.monotonic() + _START_SECONDS + self._seconds
        self._unanswered -= len(results)
        if self._unanswered <= 0 or any(outcome is Outcome.FAILED for outcome, _ in results):
            self.end()
        return results

    def _ended(self, timed_out: bool) -> list[Result]:
        self.end()
        if timed_out:
            return [(Outcome.TIMED_OUT, f"no complete answer in {self._seconds:g} s")]
        return [(Outcome.FAILED, f"the sending process ended with code {self._process.returncode}")]

    def end(self) -> None:
        self.is_over = True
        self._process.kill()
        self._output.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
