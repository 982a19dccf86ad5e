"""The private tables. The public views over them are made by the migrations."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

_LAST_SECOND = 253402214400  # a file's time can be anything; a datetime ends with the year 9999


class Moment(TypeDecorator[float]):
    """Unix time in Python, a UTC timestamp in SQL."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: Dialect) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(min(max(value, 0), _LAST_SECOND), UTC)

    def process_result_value(self, value: Any, dialect: Dialect) -> float | None:
        return None if value is None else float(value.replace(tzinfo=value.tzinfo or UTC).timestamp())


# SQLite numbers rows by itself only where the type is spelt INTEGER; that is 64 bits wide there.
Id = BigInteger().with_variant(Integer, "sqlite")
metadata = MetaData()


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _refers(name: str, table: str, nullable: bool = False, **options: Any) -> Column[Any]:
    return Column(name, Id, ForeignKey(f"{table}.id"), nullable=nullable, **options)


federation = Table(
    "ckptmon_federation",
    metadata,
    Column("id", Id, primary_key=True),
    *_required(Text, "site", "name"),  # the site is empty where several share it
    Column("judged_through", BigInteger),
    Column("delta_votes", Integer, nullable=False),
    Column("memory", LargeBinary),
    UniqueConstraint("site", "name"),
)

stream = Table(
    "ckptmon_stream",
    metadata,
    Column("id", Id, primary_key=True),
    *_required(Text, "site", "name", "folder", "home"),
    Column("standing", SmallInteger, nullable=False),
    _refers("federation_id", federation.name, nullable=True, index=True),
    Column("client", Text),
    Column("head_id", BigInteger),  # the checkpoint that stands for the run's present
    Column("last_id", BigInteger),  # the good checkpoint recorded last, which may have come late
    *_optional(Moment, "active_at", "due_at", "quiet_at", "shown_until"),
    *_required(JSON, "tallies", "latest"),  # for the metrics, so that a scrape reads one row
    Column("memory", LargeBinary),
    UniqueConstraint("site", "name"),
    Index("ckptmon_stream_name", "name"),
)

checkpoint = Table(
    "ckptmon_checkpoint",
    metadata,
    Column("id", Id, primary_key=True),
    _refers("stream_id", stream.name),
    *_required(Text, "path", "status"),
    *_optional(Text, "format", "reason", "signature", "version", "snapshot", "fingerprint", "content"),
    *_optional(BigInteger, "step", "size_bytes"),
    Column("epoch", BigInteger, nullable=False),  # sorts before the step; counts the versions of an unnumbered file
    Column("modified_at", Moment),
    Column("seen_at", Moment, nullable=False),
    Column("repeats", Integer, nullable=False),
    *_required(Boolean, "good", "hollow"),  # no rule objected; zeros suggest an unfinished file
    Index("ckptmon_checkpoint_order", "stream_id", "epoch", "step"),
    Index("ckptmon_checkpoint_path", "path", postgresql_using="hash"),
    Index("ckptmon_checkpoint_fingerprint", "fingerprint"),
)

diff = Table(
    "ckptmon_diff",
    metadata,
    Column("id", Id, primary_key=True),
    _refers("stream_id", stream.name, index=True),
    _refers("old_id", checkpoint.name, nullable=True),
    _refers("new_id", checkpoint.name, unique=True),
    Column("created_at", Moment, nullable=False),
    *_required(Integer, "added", "removed", "shape_changed", "value_changed", "unchanged"),
    *_required(BigInteger, "total_changed_elements", "nonfinite_elements"),
    *_optional(Double, "max_abs_diff", "l2_distance", "relative_change", "cosine_similarity"),
    Column("pruned", Boolean, nullable=False),
)

tensor = Table(
    "ckptmon_tensor",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("digest", BigInteger, nullable=False, unique=True),  # of the rest, which may be too long for an index
    *_required(Text, "name", "layer"),
    *_optional(Text, "old_shape", "new_shape", "old_dtype", "new_dtype", "note"),
    Index("ckptmon_tensor_name", "name", postgresql_using="hash"),
)

# No foreign keys: checking them would double the cost of the table that holds nearly all rows.
tensor_diff = Table(
    "ckptmon_tensor_diff",
    metadata,
    Column("diff_id", BigInteger, primary_key=True, autoincrement=False),
    Column("tensor_id", Integer, primary_key=True, autoincrement=False),
    Column("kind", SmallInteger, nullable=False),
    *_optional(Double, "max_abs_diff", "mean_abs_diff", "l2_distance", "relative_change", "cosine_similarity"),
    *_optional(BigInteger, "changed_elements", "nan_elements", "inf_elements"),
    sqlite_with_rowid=False,
)

finding = Table(
    "ckptmon_finding",
    metadata,
    Column("id", Id, primary_key=True),
    _refers("stream_id", stream.name),
    _refers("checkpoint_id", checkpoint.name, nullable=True),
    Column("step", BigInteger),
    *_required(Text, "rule", "subject", "severity", "message", "cause"),
    *_required(Moment, "created_at", "occurred_at"),
    Column("resolved_at", Moment),
    Column("resolution", Text),
    *_required(Boolean, "lasting", "delivered"),
    Index("ckptmon_finding_stream", "stream_id", "cause"),
    Index("ckptmon_finding_cause", "cause"),
    Index("ckptmon_finding_delivered", "delivered"),
)

round_ = Table(
    "ckptmon_round",
    metadata,
    _refers("federation_id", federation.name, primary_key=True),
    Column("round", BigInteger, primary_key=True),
    _refers("stream_id", stream.name),
    *_required(Integer, "clients", "flagged"),
    *_optional(Double, "median_norm", "residual"),
    Column("note", Text),
    Column("judged_at", Moment, nullable=False),
)

update = Table(
    "ckptmon_update",
    metadata,
    _refers("federation_id", federation.name, primary_key=True),
    Column("round", BigInteger, primary_key=True),
    Column("client", Text, primary_key=True),  # empty for the global model's step
    _refers("stream_id", stream.name),
    _refers("checkpoint_id", checkpoint.name),
    Column("state", Text, nullable=False),
    *_required(Moment, "recorded_at", "occurred_at"),
    *_optional(Double, "norm", "norm_ratio", "own_cosine", "nearest_cosine", "global_cosine", "weight"),
    *_optional(Text, "nearest_client", "flags"),
    Column("sketch", LargeBinary),
    Index("ckptmon_update_state", "state", "federation_id"),
    Index("ckptmon_update_stream", "stream_id", "state", "round"),
)

client_memory = Table(
    "ckptmon_client_memory",
    metadata,
    _refers("federation_id", federation.name, primary_key=True),
    Column("client", Text, primary_key=True),
    Column("memory", LargeBinary, nullable=False),
)

gate = Table(
    "ckptmon_gate",
    metadata,
    _refers("checkpoint_id", checkpoint.name, primary_key=True),
    Column("gate", Text, primary_key=True),
    Column("passed", Boolean, nullable=False),
    Column("summary", Text, nullable=False),
    *_optional(Double, "worst_diff", "changed_share", "kl_divergence"),
    Column("created_at", Moment, nullable=False),
)
