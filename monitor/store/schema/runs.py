"""The tables of streams, checkpoints, diffs and findings."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
)

from monitor.store.schema.columns import EnumText, Id, Moment, Names, metadata, optional, refers, required
from monitor.store.states import Cause, FollowUpKind, Resolution, Status

stream = Table(
    "ckptmon_stream",
    metadata,
    Column("id", Id, primary_key=True),
    *required(Text, "site", "name", "folder", "home"),
    Column("standing", SmallInteger, nullable=False),  # an AliasRank
    refers("federation_id", "ckptmon_federation", nullable=True, index=True),
    Column("client", Text),
    Column("head_id", BigInteger),  # the run's current checkpoint
    Column("last_id", BigInteger),  # the `ok` checkpoint recorded last, which may be an older step
    Column("last_good_id", BigInteger),  # the checkpoint to resume from
    Column("completed", Boolean),  # the trainer says that the run has reached its end
    Column("optimizer", Text),  # what the last check of the optimizer state found
    *optional(Moment, "active_at", "due_at", "quiet_at", "shown_until"),
    *required(JSON, "tallies", "latest"),  # running totals and the newest figures, for the metrics
    Column("memory", LargeBinary),  # the rules' state
    UniqueConstraint("site", "name"),
    Index("ckptmon_stream_name", "name"),
    Index("ckptmon_stream_home", "site", "home"),
)

checkpoint = Table(
    "ckptmon_checkpoint",
    metadata,
    Column("id", Id, primary_key=True),
    refers("stream_id", stream.name),
    Column("path", Text, nullable=False),
    Column("status", EnumText(Status), nullable=False),
    *optional(Text, "format", "reason", "signature", "version", "snapshot", "fingerprint", "content"),
    *optional(BigInteger, "step", "size_bytes", "attempt", "unread_tensors"),
    *optional(Double, "loss", "learning_rate"),
    Column("epoch", BigInteger, nullable=False),  # sorts before the step; counts the versions of an unnumbered file
    Column("modified_at", Moment),
    Column("seen_at", Moment, nullable=False),
    Column("repeats", Integer, nullable=False),
    *required(Boolean, "good", "hollow"),  # no rule objected; zeros suggest an unfinished file
    Index("ckptmon_checkpoint_order", "stream_id", "epoch", "step"),
    Index("ckptmon_checkpoint_path", "path", postgresql_using="hash"),
    Index("ckptmon_checkpoint_weights", "fingerprint", "id"),
    Index("ckptmon_checkpoint_good", "stream_id", "good", "epoch", "step"),
)

diff = Table(
    "ckptmon_diff",
    metadata,
    Column("id", Id, primary_key=True),
    refers("stream_id", stream.name, index=True),
    refers("old_id", checkpoint.name, nullable=True),
    refers("new_id", checkpoint.name, unique=True),
    Column("created_at", Moment, nullable=False),
    *required(Integer, "added", "removed", "shape_changed", "value_changed", "unchanged"),
    *required(BigInteger, "total_changed_elements", "nonfinite_elements"),
    *optional(Double, "max_abs_diff", "l2_distance", "relative_change", "cosine_similarity", "new_norm", "max_abs"),
    Column("pruned", Boolean, nullable=False),
)

tensor = Table(
    "ckptmon_tensor",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("digest", BigInteger, nullable=False, unique=True),  # of the rest, which may be too long for an index
    *required(Text, "name", "layer"),
    *optional(Text, "old_shape", "new_shape", "old_dtype", "new_dtype", "note"),
    Index("ckptmon_tensor_name", "name", postgresql_using="hash"),
)

# No foreign keys: checking them would double the cost of the table that holds nearly all rows.
tensor_diff = Table(
    "ckptmon_tensor_diff",
    metadata,
    Column("diff_id", BigInteger, primary_key=True, autoincrement=False),
    Column("tensor_id", Integer, primary_key=True, autoincrement=False),
    Column("kind", SmallInteger, nullable=False),
    *optional(Double, "max_abs_diff", "mean_abs_diff", "l2_distance", "relative_change", "cosine_similarity"),
    *optional(BigInteger, "changed_elements", "nan_elements", "inf_elements"),
    Column("role", SmallInteger),  # 0 weight, 1 buffer, 2 optimizer
    *optional(Double, "new_norm", "max_abs"),
    sqlite_with_rowid=False,
)

finding = Table(
    "ckptmon_finding",
    metadata,
    Column("id", Id, primary_key=True),
    refers("stream_id", stream.name),
    refers("checkpoint_id", checkpoint.name, nullable=True),
    Column("step", BigInteger),
    *required(Text, "rule", "subject", "severity", "message"),
    Column("cause", EnumText(Cause), nullable=False),
    *required(Moment, "created_at", "occurred_at"),
    Column("resolved_at", Moment),
    Column("resolution", EnumText(Resolution)),
    Column("tensors", Names),
    *optional(BigInteger, "last_good_id", "incident_id"),  # a checkpoint; the incident's first finding
    Column("damages", Boolean),  # the checkpoint is not fit to resume from
    *optional(Text, "acknowledged_by", "note"),
    *required(Boolean, "lasting", "delivered"),
    Index("ckptmon_finding_stream", "stream_id", "cause"),
    Index("ckptmon_finding_cause", "cause"),
    Index("ckptmon_finding_delivered", "delivered"),
)

gate = Table(
    "ckptmon_gate",
    metadata,
    refers("checkpoint_id", checkpoint.name, primary_key=True),
    Column("gate", Text, primary_key=True),
    Column("passed", Boolean, nullable=False),
    Column("summary", Text, nullable=False),
    *optional(Double, "worst_diff", "changed_share", "kl_divergence"),
    Column("created_at", Moment, nullable=False),
)

follow_up = Table(
    "ckptmon_follow_up",
    metadata,
    Column("id", Id, primary_key=True),
    refers("stream_id", stream.name, index=True),
    refers("checkpoint_id", checkpoint.name),
    Column("base_id", BigInteger),  # the checkpoint that it was compared with
    Column("kind", EnumText(FollowUpKind), nullable=False),
    Column("is_current", Boolean, nullable=False),  # the checkpoint became its stream's head
    *required(Moment, "occurred_at", "due_at"),
)

# The notification targets that have been sent a finding which is not yet `delivered` to all.
delivery = Table(
    "ckptmon_delivery",
    metadata,
    Column("finding_id", BigInteger, primary_key=True, autoincrement=False),
    Column("target", Text, primary_key=True),
)

# Which path each watched folder's name stands for, so that two daemons of one site never share a name.
folder = Table(
    "ckptmon_folder",
    metadata,
    Column("site", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("path", Text, nullable=False),
)
