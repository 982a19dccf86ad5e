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

from monitor.store.federation_rows import UpdateState
from monitor.store.schema.columns import EnumText, Id, Moment, metadata, optional, refers, required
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
    Column("state", EnumText(UpdateState), nullable=False),
    *required(Moment, "recorded_at", "occurred_at"),
    *optional(Double, "norm", "norm_ratio", "own_cosine", "nearest_cosine", "global_cosine", "weight"),
    *optional(Text, "nearest_client", "flags"),
    *optional(LargeBinary, "sketch", "profile"),
    Column("examples", Double),
    Column("left_out", Text),
    Index("ckptmon_update_state", "state", "federation_id"),
    Index("ckptmon_update_stream", "stream_id", "state", "round"),
)

# Clients' updates of rounds that were redone. They are kept as evidence, and are never judged again.
superseded_update = Table(
    "ckptmon_superseded_update",
    metadata,
    refers("checkpoint_id", checkpoint.name, primary_key=True),
    refers("federation_id", federation.name),
    refers("stream_id", stream.name),
    Column("round", BigInteger, nullable=False),
    Column("state", EnumText(UpdateState), nullable=False),
    *required(Moment, "recorded_at", "superseded_at"),
    *optional(Double, "norm", "norm_ratio", "own_cosine", "nearest_cosine", "global_cosine", "weight", "examples"),
    *optional(Text, "nearest_client", "flags", "left_out"),
    Index("ckptmon_superseded_update_stream", "stream_id", "round"),
)

client_memory = Table(
    "ckptmon_client_memory",
    metadata,
    refers("federation_id", federation.name, primary_key=True),
    Column("client", Text, primary_key=True),
    Column("memory", LargeBinary, nullable=False),
)
