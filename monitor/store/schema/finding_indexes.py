"""Indexes that keep the cost of a scrape and of `status` from growing with the count of closed findings."""

from sqlalchemy import Index, text

from monitor.store.schema.runs import finding

OPEN = text("resolved_at IS NULL")
UNACKNOWLEDGED = text("coalesce(resolution, '') <> 'acknowledged'")
"""SQLite uses a partial index only for a query that has its condition in the same words."""

_f = finding.c
Index("ckptmon_finding_open", _f.stream_id, _f.resolved_at, sqlite_where=OPEN, postgresql_where=OPEN)
Index("ckptmon_finding_rule", _f.stream_id, _f.rule, _f.severity)
Index(
    "ckptmon_finding_unacknowledged",
    *(_f.stream_id, _f.rule, _f.severity, _f.occurred_at),
    sqlite_where=UNACKNOWLEDGED,
    postgresql_where=UNACKNOWLEDGED,
)
