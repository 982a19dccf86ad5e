"""New findings, posted as JSON. The database is the queue, so a restart or an absent receiver loses none."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, Request, build_opener

from monitor.store import findings
from monitor.store.database import Database, Record
from monitor.util import logs

_TIMEOUT, _LONGEST_PAUSE, _STALE = 10, 300, 86_400
_REFUSES_THIS_ONE = (400, 413, 422)


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow with a GET, which drops the finding and looks like success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Webhook:
    def __init__(self, url: str | None, site: str, database: Database, hold_seconds: float) -> None:
        self._url, self._site, self._database, self._hold = url, site, database, hold_seconds
        self._pause = self._next_try = 0.0
        self.failures = 0

    def deliver(self, is_catching_up: Callable[[Record], bool]) -> None:
        if time.monotonic() < self._next_try:
            return
        with self._database.reading() as connection:
            rows = findings.undelivered(connection, self._site)
        batches: defaultdict[tuple[str, str], list[Record]] = defaultdict(list)
        silent = []
        for row in rows:
            is_past = row.created_at - row.occurred_at > self._hold
            if is_past and self._url and is_catching_up(row):
                continue  # a later checkpoint may yet close it
            is_over = is_past and (
                row.resolved_at is not None or row.cause != findings.HOLDS or row.quiet_at < time.time()
            )
            if self._url is None or is_over or time.time() - row.created_at > _STALE:
                silent.append(row)
            else:
                batches[row.stream, row.rule].append(row)
        self._mark(silent)
        for batch in batches.values():
            if not self._post(batch):
                return
            self._mark(batch)

    def _mark(self, rows: Sequence[Record]) -> None:
        if rows:
            with self._database.writing() as connection:
                findings.mark_delivered(connection, rows)

    def _post(self, batch: Sequence[Record]) -> bool:
        body = json.dumps(_payload(self._site, batch)).encode()
        try:
            request = Request(self._url or "", body, {"Content-Type": "application/json", "User-Agent": "ckptmon"})
            build_opener(_NoRedirects).open(request, timeout=_TIMEOUT).close()
        except (OSError, HTTPException, ValueError) as error:
            self.failures += 1
            logs.event("webhook_failed", logging.WARNING, reason=error)
            self._pause = min(max(2 * self._pause, 1), _LONGEST_PAUSE)
            self._next_try = time.monotonic() + self._pause
            return isinstance(error, HTTPError) and error.code in _REFUSES_THIS_ONE
        self._pause = 0
        return True


def _payload(site: str, batch: Sequence[Record]) -> dict[str, object]:
    """Findings of one rule in one stream go as one message: the first, and a count."""
    first = batch[0]
    more = f" (and {len(batch) - 1} more like it)" if len(batch) > 1 else ""
    text = f"[{first.severity}] {first.rule} in {first.stream} at {site}: {first.message}{more}"
    fields = {key: getattr(first, key) for key in ("stream", "client", "step", "path", "rule", "severity", "message")}
    return {
        # In chat tools a tensor named <!channel> would otherwise ring everyone.
        "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
        "site": site,
        "finding_id": first.id,
        "created_at": datetime.fromtimestamp(first.created_at, UTC).isoformat(),
        "count": len(batch),
        **fields,
    }
