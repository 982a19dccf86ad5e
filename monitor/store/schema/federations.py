"""The tables of federations, their rounds and their clients' updates."""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
)

from monitor.store.schema.columns import Id, Moment, metadata, optional, refers, required
from monitor.store.schema.runs import checkpoint, stream

federation = Table(
    "ckptmon_federation",
    metadata,
    Column("id", Id, primary_key=True),
    *required(Text, "site", "name"),  # the site is empty where several share it
    Column("judged_through", BigInteger),
    Column("delta_votes", Integer, nullable=False),
    Column("memory", LargeBinary),
    UniqueConstraint("site", "name"),
)

round_ = Table(
    "ckptmon_round",
    metadata,
    refers("federation_id", federation.name, primary_key=True),
    Column("round", BigInteger, primary_key=True),
    refers("stream_id", stream.name),
    *required(Integer, "clients", "flagged"),
    *optional(Double, "median_norm", "residual"),
    Column("note", Text),
    Column("judged_at", Moment, nullable=False),
)

update = Table(
    "ckptmon_update",
    metadata,
    refers("federation_id", federation.name, primary_key=True),
    Column("round", BigInteger, primary_key=True),
    Column("client", Text, primary_key=True),  # empty for the global model's step
    refers("stream_id", stream.name),
    refers("checkpoint_id", checkpoint.name),
    Column("state", Text, nullable=False),
    *required(Moment, "recorded_at", "occurred_at"),
    *optional(Double, "norm", "norm_ratio", "own_cosine", "nearest_cosine", "global_cosine", "weight"),
    *optional(Text, "nearest_client", "flags"),
    Column("sketch", LargeBinary),
    Index("ckptmon_update_state", "state", "federation_id"),
    Index("ckptmon_update_stream", "stream_id", "state", "round"),
)

client_memory = Table(
    "ckptmon_client_memory",
    metadata,
    refers("federation_id", federation.name, primary_key=True),
    Column("client", Text, primary_key=True),
    Column("memory", LargeBinary, nullable=False),
)
