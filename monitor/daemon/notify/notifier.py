"""Sends new findings to `webhook` and `notify`. The database is the queue, so a restart or an outage loses none."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from monitor.config.settings import Settings
from monitor.daemon.notify.messages import Action, IsCatchingUp, action_for
from monitor.daemon.notify.sender import Kind
from monitor.daemon.notify.target import Target
from monitor.errors import ServiceUnavailable
from monitor.store import deliveries
from monitor.store.database import Database
from monitor.store.deliveries import QueuedFinding

_ROUND_SECONDS = 0.5
_FINISH_SECONDS = 120
_STOP_SECONDS = 2
_WRITE_SECONDS = 30
_POLL_SECONDS = 0.02
_MOST_PAGES = 20


class Notifier:
    """Raises UserError for a `notify` URL that cannot be used.

    It sends the findings of `site` in the watched `folders`, by name. None means the uploading sites, or all folders.
    """

    def __init__(
        self,
        settings: Settings,
        site: str | None,
        database: Database,
        clock: Callable[[], float],
        folders: Collection[str] | None = None,
    ) -> None:
        self._database, self._clock, self._scope = database, clock, deliveries.Scope(site, folders)
        self._hold_seconds = settings.event_hold_minutes * 60
        self._targets = _targets(settings, clock)
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def webhook_failures(self) -> int:
        return sum(target.failures for target in self._targets if target.kind is Kind.WEBHOOK)

    @property
    def notify_failures(self) -> int:
        return sum(target.failures for target in self._targets if target.kind is Kind.APPRISE)

    @property
    def trouble(self) -> str | None:
        """Why findings wait for a target, without its URL."""
        return "; ".join(filter(None, (target.trouble for target in self._targets))) or None

    def deliver(self, is_catching_up: IsCatchingUp, wait: bool = False) -> None:
        """Starts what is due and records what has been sent. Sending goes on between calls.

        With `wait`, it goes on until each target is done or has failed, for two minutes at most.
        """
        if not self._targets and self._scope.site is None:
            return  # the findings are other processes' to send
        deadline = time.monotonic() + (_FINISH_SECONDS if wait else _ROUND_SECONDS)
        failures = {target: target.failures for target in self._targets}
        with self._lock:
            while not self._is_closed:
                for target in self._targets:
                    target.collect()
                self._record()
                for target in self._targets:
                    if target.is_ready and not (target.trouble and target.failures > failures[target]):
                        target.send(self._due(target, is_catching_up))
                self._record()
                self._dequeue()
                if not self._wait_for_any(deadline):
                    return

    def close(self) -> None:
        """Gives the messages on their way a moment, so that the next start does not send them again."""
        self._is_closed = True
        deadline = time.monotonic() + _STOP_SECONDS
        if not self._lock.acquire(timeout=_STOP_SECONDS):
            return  # the senders end by themselves once the daemon has gone
        try:
            while any(target.is_sending for target in self._targets) and time.monotonic() < deadline:
                self._collect_briefly()
            for target in self._targets:
                target.close()
            with suppress(ServiceUnavailable):
                self._record(_STOP_SECONDS)
        finally:
            self._lock.release()

    def _due(self, target: Target, is_catching_up: IsCatchingUp) -> list[QueuedFinding]:
        """The findings to send now. Those that the target will never get count as done."""
        due: list[QueuedFinding] = []
        after_id = 0
        for _ in range(_MOST_PAGES):
            with self._database.reading() as connection:
                page = deliveries.queued_for(connection, self._scope, target.key, after_id)
            for finding in page:
                action = action_for(finding, target.least, self._hold_seconds, self._clock(), is_catching_up)
                if action is Action.SEND:
                    due.append(finding)
                elif action is Action.SKIP:
                    target.done.append(finding)
            if len(page) < deliveries.PAGE or len(due) >= deliveries.PAGE:
                break
            after_id = page[-1].id
        return due

    def _record(self, timeout: float = _WRITE_SECONDS) -> None:
        for target in self._targets:
            if target.done:
                with self._database.writing(timeout) as connection:
                    deliveries.mark_done(connection, target.key, target.done)
                target.done.clear()

    def _dequeue(self) -> None:
        for _ in range(_MOST_PAGES):
            with self._database.reading() as connection:
                ids = deliveries.done_everywhere(connection, self._scope, [target.key for target in self._targets])
            if ids:
                with self._database.writing(_WRITE_SECONDS) as connection:
                    deliveries.mark_delivered(connection, ids)
            if len(ids) < deliveries.PAGE:
                return

    def _wait_for_any(self, deadline: float) -> bool:
        """Whether a target has news before the deadline."""
        sending = [target for target in self._targets if target.is_sending]
        while sending and time.monotonic() < deadline and not self._is_closed:
            self._collect_briefly()
            if any(target.done or not target.is_sending for target in sending):
                return True
        return False

    def _collect_briefly(self) -> None:
        for target in self._targets:
            target.collect(_POLL_SECONDS)


def _targets(settings: Settings, clock: Callable[[], float]) -> list[Target]:
    by_url: dict[str, Target] = {}
    for index, url in enumerate(map(str.strip, settings.notify)):
        if url not in by_url:
            by_url[url] = Target(
                f"notify[{index}]", Kind.APPRISE, url, settings.notify_from, settings.public_url, clock
            )
            by_url[url].validate()
    webhook = [Target("webhook", Kind.WEBHOOK, settings.webhook, "info", None, clock)] if settings.webhook else []
    return [*webhook, *by_url.values()]
