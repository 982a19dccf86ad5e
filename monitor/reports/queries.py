"""What the demo asks of its daemon's history."""

from sqlalchemy import Connection

from monitor.reports import lookup, rounds
from monitor.reports.records import RoundRecord, Stream


def all_streams(connection: Connection) -> list[Stream]:
    return lookup.streams_at(connection, None)


def last_round(connection: Connection, federation_id: int) -> RoundRecord | None:
    return rounds.last_round(connection, lookup.Subject("", [], federation_id))
