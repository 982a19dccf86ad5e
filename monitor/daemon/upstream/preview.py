"""A site's whole history as the batches that would carry it, for a security review."""

from collections import deque
from collections.abc import Iterator

from sqlalchemy import Connection

from monitor.config.settings import Settings
from monitor.daemon.upstream.uploader import path_hider
from monitor.store import outbox
from monitor.uploads.export import BatchBuilder
from monitor.uploads.protocol import Batch


def batches_of_history(connection: Connection, site: str, settings: Settings, now: float) -> Iterator[Batch]:
    keys, hider = deque(outbox.all_keys(connection)), path_hider(connection, site, settings)
    while keys:
        builder = BatchBuilder(connection, site, hider)
        while keys and not builder.is_full:
            keys.extendleft(filter(None, [builder.add(keys.popleft())]))
        yield builder.build(Batch(version=1, sent_at=now))
