"""What every view is made from, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from monitor.reports import findings, lookup
from monitor.reports.lookup import NoSingleMatch, Subject
from monitor.reports.records import Finding, Stream
from monitor.reports.redaction import Redaction
from monitor.web.health import Health
from monitor.web.pages.address import Address

_MOST_FINDINGS = 100


@dataclass(frozen=True, slots=True)
class Page:
    template: str
    title: str
    values: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Context:
    connection: Connection
    streams: Sequence[Stream]
    """All that may be shown."""
    health: Health | None = None
    command_options: Sequence[str] = ()
    """What a command needs to find this history."""
    redaction: Redaction = field(default_factory=Redaction)

    @property
    def has_several_sites(self) -> bool:
        return len({row.site for row in self.streams}) > 1

    def stream(self, name: str | None, site: str | None) -> Stream:
        """In an address that was typed, a part of the name will do."""
        at_site = [row for row in self.streams if site in (None, row.site)]
        rows = [row for row in at_site if row.name == name]
        if not rows and at_site:
            found = lookup.find(at_site, name or "", local_paths=False)
            rows = [row for each in found for row in (each.global_streams if each.federation_id else each.streams)]
        if len(rows) != 1:
            raise NoSingleMatch(f"'{name}' names {len(rows)} runs.", (f"{row.name} at {row.site}" for row in rows))
        return rows[0]

    def federation(self, name: str | None, site: str | None) -> Subject:
        federations = lookup.federations_of(self.streams)
        if found := [each for each in federations if each.name == name and site in (None, *each.sites)]:
            return found[0]
        raise NoSingleMatch(f"no federation is called '{name}'.", (each.name for each in federations))

    def federation_of(self, stream: Stream) -> Subject | None:
        """None also where the stream's federation may not be shown."""
        whole = lookup.federations_of(row for row in self.streams if row.federation_id == stream.federation_id)
        return whole[0] if whole and not self.redaction else None

    def findings(self, stream_ids: Sequence[int], address: Address) -> list[Finding]:
        """The open and the recent ones, and the one that the address points out."""
        rows = findings.open_and_recent(self.connection, stream_ids, _MOST_FINDINGS)
        if address.finding is not None and all(row.finding_id != address.finding for row in rows):
            rows[:0] = [
                row for row in findings.by_id(self.connection, [address.finding]) if row.stream_id in stream_ids
            ]
        return [self._redacted(row) for row in rows] if self.redaction else rows

    def _redacted(self, row: Finding) -> Finding:
        # A note is free text, which can name a client in any spelling.
        return replace(row, message=self.redaction.prose(row.message), note=None, acknowledged_by=None)
