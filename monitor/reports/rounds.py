"""Queries for a federation's rounds and its clients' updates."""

from collections.abc import Collection, Sequence
from dataclasses import fields

from sqlalchemy import ColumnElement, Connection, TableClause, column, func, select, table

from monitor.reports.lookup import Subject
from monitor.reports.records import ClientRecord, RoundRecord
from monitor.reports.sql import ALL_ROWS, ALL_STEPS, Query, Rows, Steps, Window, among, fetch, stream_rows
from monitor.store.schema import Moment, stream


def _view(name: str, record: type[RoundRecord | ClientRecord]) -> TableClause:
    names = (field.name for field in fields(record))
    return table(name, *(column(name, Moment) if name.endswith("_at") else column(name) for name in names))


_ROUNDS, _CLIENTS = _view("round_history", RoundRecord), _view("client_history", ClientRecord)


def _of(view: TableClause, which: ColumnElement[bool], steps: Steps) -> Query:
    # Joined to the streams, since federations at several sites can have one name.
    its_stream = (stream.c.site == view.c.site) & (stream.c.name == view.c.stream)
    return select(view).join(stream, its_stream).where(which, *steps.conditions(view.c.round))


def _current_updates(which: ColumnElement[bool], steps: Steps) -> Query:
    """Without those of a round that was redone."""
    return _of(_CLIENTS, which, steps).where(_CLIENTS.c.superseded_at.is_(None))


def round_rows(
    connection: Connection, federation_ids: Collection[int], steps: Steps, window: Window = ALL_ROWS
) -> Rows[RoundRecord]:
    query = _of(_ROUNDS, among(stream.c.federation_id, federation_ids), steps)
    return stream_rows(connection, RoundRecord, window.of(query.order_by(stream.c.federation_id, _ROUNDS.c.round)))


def last_round(connection: Connection, federation: Subject) -> RoundRecord | None:
    query = _of(_ROUNDS, stream.c.federation_id == federation.federation_id, ALL_STEPS)
    return next(iter(fetch(connection, RoundRecord, query.order_by(_ROUNDS.c.round.desc()).limit(1))), None)


def client_rows(
    connection: Connection, stream_ids: Collection[int], steps: Steps, window: Window = ALL_ROWS
) -> Rows[ClientRecord]:
    """With the updates of rounds that were redone."""
    c = _CLIENTS.c
    query = _of(_CLIENTS, among(stream.c.id, stream_ids), steps)
    in_order = query.order_by(stream.c.federation_id, c.round, c.client, c.created_at)
    return stream_rows(connection, ClientRecord, window.of(in_order))


def current_updates(connection: Connection, stream_ids: Collection[int], steps: Steps) -> list[ClientRecord]:
    query = _current_updates(among(stream.c.id, stream_ids), steps)
    return fetch(connection, ClientRecord, query.order_by(_CLIENTS.c.round, _CLIENTS.c.client))


def reported_rounds(connection: Connection, stream_ids: Collection[int], steps: Steps) -> list[int]:
    query = _current_updates(among(stream.c.id, stream_ids), steps).with_only_columns(_CLIENTS.c.round)
    return list(connection.scalars(query.distinct()))


def next_report(connection: Connection, federation_id: int, client: str, since: int) -> int | None:
    """The first round from `since` on in which the client reported, at any site."""
    its_streams = (stream.c.federation_id == federation_id) & (stream.c.client == client)
    number: int | None = connection.scalar(
        _current_updates(its_streams, Steps(since)).with_only_columns(func.min(_CLIENTS.c.round))
    )
    return number


def rows_of_client(connection: Connection, federation_id: int, client: str, steps: Steps) -> list[ClientRecord]:
    query = _current_updates((stream.c.federation_id == federation_id) & (stream.c.client == client), steps)
    return fetch(connection, ClientRecord, query.order_by(_CLIENTS.c.round))


def ranges_of_others(
    connection: Connection, federation_id: int, client: str, steps: Steps, figures: Sequence[str]
) -> dict[tuple[int, str], tuple[float, float]]:
    """By round and figure, the least and the most among all clients but this one."""
    ends = (extreme(_CLIENTS.c[name]) for name in figures for extreme in (func.min, func.max))
    query = _current_updates((stream.c.federation_id == federation_id) & (stream.c.client != client), steps)
    rows = connection.execute(query.with_only_columns(_CLIENTS.c.round, *ends).group_by(_CLIENTS.c.round))
    return {
        (number, name): (least, most)
        for number, *values in rows
        for name, least, most in zip(figures, values[::2], values[1::2], strict=True)
        if least is not None
    }
