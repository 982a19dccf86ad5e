"""The findings that a site may read at a server: its own, with no other site or its clients named."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Connection, select

from monitor.reports.records import Finding, Stream
from monitor.reports.redaction import Redaction
from monitor.reports.sql import among
from monitor.store.schema import checkpoint, finding


def as_site_sees(
    connection: Connection, rows: Sequence[Finding], streams: Sequence[Stream], site: str
) -> list[Finding]:
    """`rows` are findings of that site, and `streams` are those of all sites."""
    own = [row for row in streams if row.site == site]
    federations = {row.federation_id for row in own} - {None}
    fellows = (row for row in streams if row.site != site and row.federation_id in federations)
    hidden = {name for row in fellows for name in (row.site, row.client) if name}
    redaction = Redaction(hidden, {site, *(row.client for row in own if row.client)})
    last_good_is_own = (
        select(finding.c.id)
        .join(checkpoint, checkpoint.c.id == finding.c.last_good_id)
        .where(
            among(finding.c.id, [row.finding_id for row in rows]), among(checkpoint.c.stream_id, [r.id for r in own])
        )
    )
    with_path = set(connection.scalars(last_good_is_own))
    return [
        replace(
            row,
            message=redaction.prose(row.message),
            tensors=row.tensors and tuple(map(redaction.name, row.tensors)),
            last_good_path=row.last_good_path if row.finding_id in with_path else None,
            acknowledged_by=None,  # both are free text, which can name a site in any spelling
            note=None,
        )
        for row in rows
    ]
