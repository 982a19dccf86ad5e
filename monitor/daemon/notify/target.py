"""One receiver of notifications: what is on its way to it, and when to try again."""

import hashlib
import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence

from monitor.daemon.notify import messages
from monitor.daemon.notify.sender import Kind, Outcome
from monitor.daemon.notify.sending import Sending
from monitor.errors import UserError
from monitor.rules.problem import Severity
from monitor.store.deliveries import QueuedFinding
from monitor.util import logs

SECONDS_PER_MESSAGE = {Kind.WEBHOOK: 10.0, Kind.APPRISE: 20.0}
LONGEST_PAUSE_SECONDS = 60
_MESSAGES_PER_PROCESS = 50
_TRIES_IN_A_ROW = 3
"""After so many failures a message lets the later ones go first, in case the fault lies in the message."""


class Target:
    def __init__(
        self, name: str, kind: Kind, url: str, least: Severity, public_url: str | None, clock: Callable[[], float]
    ) -> None:
        self.name, self.kind, self.least = name, kind, least
        self._url, self._public_url, self._clock = url, public_url, clock
        self.key = "webhook" if kind is Kind.WEBHOOK else _digest(url)
        """Its name in the database, which does not change when the list of URLs is reordered."""
        self.done: list[QueuedFinding] = []
        """Findings that it needs no more, until the database knows that."""
        self.failures = 0
        self.trouble: str | None = None
        self._sending: Sending | None = None
        self._unanswered: deque[list[QueuedFinding]] = deque()
        self._tries: Counter[int] = Counter()
        self._pause = self._failed_at = 0.0

    @property
    def is_sending(self) -> bool:
        return self._sending is not None

    @property
    def is_ready(self) -> bool:
        # The lower bound: a clock that is set back must not lengthen the pause.
        return not self.is_sending and not 0 <= self._clock() - self._failed_at < self._pause

    def validate(self) -> None:
        """Raises UserError if the URL cannot be used. Sends nothing."""
        sending = Sending(self.kind, self._url, [], SECONDS_PER_MESSAGE[self.kind])
        while not sending.is_over:
            for outcome, reason in sending.results(wait_seconds=1):
                if outcome is not Outcome.SENT:
                    raise UserError(f"{self.name}: {reason}.")

    def send(self, findings: Sequence[QueuedFinding]) -> None:
        """Starts to send the first of these, which are all that it is due."""
        batches = messages.batches(findings)
        self._tries = Counter({batch[0].id: self._tries[batch[0].id] for batch in batches})
        if not batches:
            self.trouble = None
            return
        batches.sort(key=lambda batch: self._tries[batch[0].id] // _TRIES_IN_A_ROW)
        self._unanswered = deque(batches[:_MESSAGES_PER_PROCESS])
        payloads = [self._payload(batch) for batch in self._unanswered]
        try:
            self._sending = Sending(self.kind, self._url, payloads, SECONDS_PER_MESSAGE[self.kind])
        except OSError as error:
            self._note(Outcome.FAILED, f"the sending process cannot start ({error.strerror})")

    def collect(self, wait_seconds: float = 0) -> None:
        if self._sending:
            for outcome, reason in self._sending.results(wait_seconds):
                self._note(outcome, reason)
            if self._sending.is_over:
                self._sending = None

    def close(self) -> None:
        if self._sending:
            self._sending.end()
            self._sending = None

    def _payload(self, batch: Sequence[QueuedFinding]) -> dict[str, object]:
        if self.kind is Kind.WEBHOOK:
            return messages.webhook_payload(batch)
        return messages.apprise_payload(batch, self._public_url)

    def _note(self, outcome: Outcome, reason: str) -> None:
        batch = self._unanswered.popleft()
        if outcome is not Outcome.SENT:
            self.failures += 1
            event = "webhook_failed" if self.kind is Kind.WEBHOOK else "notify_failed"
            logs.event(event, logging.WARNING, target=self.name, finding=batch[0].id, reason=reason)
        if outcome in (Outcome.SENT, Outcome.REFUSED):
            self.done += batch
            self.trouble, self._pause = None, 0
            return
        self._tries[batch[0].id] += _TRIES_IN_A_ROW if outcome is Outcome.TIMED_OUT else 1
        self.trouble = f"{self.name}: {reason}"
        self._failed_at, self._pause = self._clock(), min(max(2 * self._pause, 1), LONGEST_PAUSE_SECONDS)


def _digest(url: str) -> str:
    """A slow hash, since the URL may hold a password that could be guessed."""
    return hashlib.pbkdf2_hmac("sha256", url.encode(errors="replace"), b"ckptmon notify", 100_000, 16).hex()
