"""A cheap test of whether anything has happened in some streams, so that an open page is redrawn only then."""

import time
from collections.abc import Sequence

from sqlalchemy import Connection, func, select
from xxhash import xxh3_64_hexdigest

from monitor.reports.records import Stream
from monitor.reports.sql import among
from monitor.store.schema import federation, finding


def version(connection: Connection, streams: Sequence[Stream], *other_state: object) -> str:
    """A digest that changes with each checkpoint, finding, acknowledgement and judged round of these streams."""
    now, f = time.time(), finding.c
    findings = select(func.max(f.id), func.count(f.resolved_at), func.count(f.acknowledged_by)).where(
        among(f.stream_id, [row.id for row in streams])
    )
    judged = select(func.sum(federation.c.judged_through)).where(
        among(federation.c.id, {row.federation_id for row in streams if row.federation_id})
    )
    finished = [row.quiet_at is not None and row.quiet_at < now for row in streams]
    state = streams, finished, connection.execute(findings).one(), connection.scalar(judged), other_state
    return xxh3_64_hexdigest(ascii(state).encode())
