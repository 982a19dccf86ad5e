"""Starts every long-lived thread, restarts one that dies, and knows which parts have stopped working."""

import logging
import os
import threading
import time
from collections.abc import Callable

from monitor.util import logs

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_RECOVERED_AFTER = 10.0
"""A restarted thread counts as working once it has run for this many seconds."""


class Supervisor:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._troubles: dict[str, str | None] = {}
        self._crashes: dict[str, tuple[str, float]] = {}
        """Each thread's last crash, and the monotonic time until which it is reported."""

    def start(self, part: str, run: Callable[[], None]) -> None:
        """Call `run` in a thread, and again whenever it ends before `stopping` is set."""
        self._troubles.setdefault(part, None)
        thread = threading.Thread(target=self._keep_running, args=[part, run], name=part, daemon=True)
        self._threads.append(thread)
        thread.start()

    def report(self, part: str, trouble: str | None, traceback: bool = False) -> None:
        """Say why a part has stopped working, or with None that it works. Each change is logged once."""
        before, self._troubles[part] = self._troubles.get(part), trouble
        if self.stopping.is_set():
            return
        if trouble and not before:
            logs.event("part_stopped", logging.ERROR, traceback=traceback, part=part, reason=trouble)
        elif before and not trouble:
            logs.event("part_resumed", part=part)

    def parts(self) -> dict[str, str | None]:
        """Each part, with None while it works, or else why it does not."""
        now = time.monotonic()
        crashed = {part: crash for part, (crash, until) in dict(self._crashes).items() if now < until}
        return dict(self._troubles) | crashed

    def join(self, seconds: float) -> None:
        """Wait for the threads, for this long in all. One that hangs on a mount ends with the process."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _keep_running(self, part: str, run: Callable[[], None]) -> None:
        pause = _FIRST_PAUSE
        while not self.stopping.is_set():
            started = time.monotonic()
            try:
                run()
                raise RuntimeError("it ended by itself")
            except BaseException as error:  # a library's sys.exit() would end the thread in silence
                if self.stopping.is_set():
                    return
                pause = _FIRST_PAUSE if time.monotonic() - started > _LONGEST_PAUSE else pause
                crash = f"its thread died and is restarted ({describe(error)})"
                self._crashes[part] = crash, time.monotonic() + pause + _RECOVERED_AFTER
                logs.event("part_stopped", logging.ERROR, traceback=True, part=part, reason=crash)
            self.stopping.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def exit_past_hung_threads() -> None:
    """End the process now if a periodic task is still running. Python would wait for it, and it is safe to drop."""
    deadline = time.monotonic() + 1
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                os._exit(0)


def describe(error: BaseException) -> str:
    """An unforeseen error's kind. Its text may be long or hold secrets; the log has it."""
    return type(error).__name__
