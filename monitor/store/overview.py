"""What the metrics are made from: a few rows for each stream that is still shown."""

import time
from dataclasses import dataclass, field

from sqlalchemy import Connection, case, func, select, true

from monitor.store.database import Record
from monitor.store.federations import GLOBAL
from monitor.store.states import Resolution
from monitor.store.schema import federation, finding, round_, stream, update


@dataclass(frozen=True, slots=True)
class Overview:
    streams: list[Record] = field(default_factory=list)
    findings: list[Record] = field(default_factory=list)
    rounds: list[Record] = field(default_factory=list)
    """The last judged round of each federation."""
    clients: list[Record] = field(default_factory=list)
    """The last judged update of each client."""


def overview(connection: Connection, site: str | None) -> Overview:
    now, s, f = time.time(), stream.c, finding.c
    shown = (s.shown_until > now) & (true() if site is None else s.site == site)
    is_open = f.resolved_at.is_(None) & (s.quiet_at > now)
    unacknowledged = f.resolution.is_distinct_from(Resolution.ACKNOWLEDGED)
    findings = (
        select(
            s.name,
            f.rule,
            f.severity,
            func.count(case((is_open, 1))).label("open"),
            func.max(case((unacknowledged, f.occurred_at))).label("last"),
        )
        .join_from(stream, finding)
        .where(shown)
        .group_by(s.name, f.rule, f.severity)
    )
    rounds = (
        select(federation.c.name, round_)
        .join_from(
            federation,
            round_,
            (round_.c.federation_id == federation.c.id) & (round_.c.round == federation.c.judged_through),
        )
        .where(federation.c.id.in_(select(s.federation_id).where(shown)))
    )
    judged = update.alias()
    last_round = (
        select(judged.c.round)
        .where(judged.c.stream_id == s.id, judged.c.state == "judged")
        .order_by(judged.c.round.desc())
        .limit(1)
        .correlate(stream)
        .scalar_subquery()
    )
    its_update = (
        (update.c.federation_id == s.federation_id) & (update.c.round == last_round) & (update.c.client == s.client)
    )
    statistics = (update.c[name] for name in ("norm", "norm_ratio", "own_cosine", "global_cosine", "weight"))
    clients = (
        select(s.id, federation.c.name, s.client, *statistics)
        .select_from(stream.join(federation).join(update, its_update))
        .where(shown, s.client != GLOBAL)
    )
    streams = select(s.id, s.name, s.client, s.federation_id, s.tallies, s.latest).where(shown).order_by(s.id)
    return Overview(*(list(connection.execute(query)) for query in (streams, findings, rounds, clients)))
