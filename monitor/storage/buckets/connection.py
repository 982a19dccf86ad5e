"""Requests to one bucket: counted, tried again after brief trouble, and made with current credentials."""

import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from monitor.errors import AccessDenied, BucketUnavailable
from monitor.storage.buckets import credentials, traffic
from monitor.storage.buckets.credentials import Client
from monitor.storage.buckets.failures import Cause, Failure, classify

PATIENCE_SECONDS = 10.0
"""For how long one request is tried again. After that a command gives up, and the daemon comes back later."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_OF_ONE_OBJECT = (Cause.NO_OBJECT, Cause.CHANGED, Cause.ARCHIVED, Cause.BAD_KEY)

_Answer = TypeVar("_Answer")


class RequestFailed(Exception):
    def __init__(self, failure: Failure, was_signed: bool) -> None:
        self.failure, self.was_signed = failure, was_signed

    def outage(self, url: str) -> BucketUnavailable:
        """The failure as trouble with the whole bucket."""
        cause, message = self.failure.cause, self.failure.message
        if cause in (Cause.DENIED, Cause.BAD_CREDENTIALS) and not self.was_signed:
            message = "access is denied, and no credentials were found; give them as for this cloud's own tools"
        return (AccessDenied if cause is Cause.DENIED else BucketUnavailable)(f"{url}: {message}.")


class Connection:
    """May be used from any thread."""

    def __init__(self, scheme: str, name: str) -> None:
        self.url, self._scheme, self._name = f"{scheme}://{name}", scheme, name
        self._lock = threading.Lock()
        self._client: Client | None = None
        self._region: str | None = None

    def request(self, kind: traffic.Kind, send: Callable[[Any], _Answer]) -> _Answer:
        """Call `send` with obstore's store. Raises RequestFailed, or BucketUnavailable if there is no client."""
        client, remedied = self._current_client(), set()
        from obstore.exceptions import BaseError

        pause, deadline = _FIRST_PAUSE, None
        while True:
            traffic.count(self.url, kind)
            try:
                return send(client.store)
            except (BaseError, OSError, ValueError) as error:
                failure = classify(str(error))
            if failure.cause in _OF_ONE_OBJECT:
                break
            traffic.count(self.url, "failures")
            if failure.is_brief:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() + pause > deadline:
                    break
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
            elif failure.cause in remedied:
                break
            else:
                remedied.add(failure.cause)
                client = self._reconnect(client, failure.cause)
        raise RequestFailed(failure, client.is_signed)  # outside the handler, so that obstore's text is not chained

    def _current_client(self) -> Client:
        with self._lock:
            client, self._client = self._client, None  # it stays None if its credentials cannot be renewed
            if client is None or not client.is_current():
                client = credentials.connect(self._scheme, self._name, self._region)
            self._client = client
            return client

    def _reconnect(self, refused: Client, cause: Cause) -> Client:
        """Look for credentials anew, since a file may have been renewed. Without any, try the bucket as public."""
        with self._lock:
            if self._client is None or self._client is refused:
                if cause is Cause.WRONG_REGION and self._scheme == "s3":
                    self._region = credentials.region_of(self._name)
                unsigned = cause is Cause.NO_TOKEN and not refused.has_identity
                self._client = credentials.connect(self._scheme, self._name, self._region, unsigned)
            return self._client
