"""The private tables. The migrations make them, and the public views over them.

How Postgres keeps an index stands only there, since naming its dialect here would load that in every command.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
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
    create_engine,
    select,
    text,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from monitor.store.rows import Cause, DeclarationKind, FollowUpKind, Resolution, Source, Status, UpdateState

# Column types and helpers that all tables share.

_LAST_SECOND = 253402214400  # a file's time can be anything; a datetime ends with the year 9999


class Moment(TypeDecorator[float]):
    """Unix time in Python, a UTC timestamp in SQL."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: Dialect) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(min(max(value, 0), _LAST_SECOND), UTC)

    def process_result_value(self, value: Any, dialect: Dialect) -> float | None:
        return None if value is None else float(value.replace(tzinfo=value.tzinfo or UTC).timestamp())


class EnumText(TypeDecorator[StrEnum]):
    """An enum's member in Python, its value as text in SQL."""

    impl = Text
    cache_ok = True

    def __init__(self, members: type[StrEnum]) -> None:
        super().__init__()
        self.members = members

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else str(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> StrEnum | None:
        return None if value is None else self.members(value)


class Names(TypeDecorator[tuple[str, ...]]):
    """A tuple of names in Python, a JSON array as text in SQL, so that LIKE works on it in both databases."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: tuple[str, ...] | None, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value, ensure_ascii=False)

    def process_result_value(self, value: Any, dialect: Dialect) -> tuple[str, ...] | None:
        return None if value is None else tuple(json.loads(value))


class JsonText(TypeDecorator[Any]):
    """JSON as text, which both databases can compare and search. None is null."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value, ensure_ascii=False, allow_nan=False)

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


# SQLite numbers rows by itself only where the type is spelt INTEGER; that is 64 bits wide there.
Id = BigInteger().with_variant(Integer, "sqlite")
metadata = MetaData()


def required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def refers(name: str, table: str, nullable: bool = False, **options: Any) -> Column[Any]:
    return Column(name, Id, ForeignKey(f"{table}.id"), nullable=nullable, **options)


# The tables of streams, checkpoints, diffs and findings.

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
    Column("optimizer", Text),  # release 0.2's last check of the optimizer state
    *optional(Moment, "active_at", "due_at", "quiet_at", "shown_until"),
    *required(JSON, "tallies", "latest"),  # running totals and the newest figures, for the metrics
    Column("memory", LargeBinary),  # the rules' state
    Column("restorable_step", BigInteger),
    Column("restorable_whole", Boolean),
    Column("facts", Text),  # of its current checkpoint, which tell the reader what to expect of the next
    Column("last_update", LargeBinary),  # sketches of its current checkpoint's update
    Column("memory_before", LargeBinary),  # the rules' state before its current checkpoint, for files that come late
    Column("home_id", Text),
    UniqueConstraint("site", "name"),
    Index("ckptmon_stream_name", "name"),
    Index("ckptmon_stream_home_id", "site", "home_id"),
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
    Column("doubted", Boolean),
    *optional(Double, "gradient_norm", "loss_scale"),
    *optional(BigInteger, "trainer_step", "optimizer_step", "scheduler_step"),
    Index("ckptmon_checkpoint_order", "stream_id", "epoch", "step"),
    Index("ckptmon_checkpoint_path", "path"),
    Index("ckptmon_checkpoint_snapshot", "snapshot"),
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
    Column("still_id", BigInteger),  # the `diff_id` of its unchanged tensors' rows, which it shares with other diffs
    Index("ckptmon_diff_still", "still_id"),
)

tensor = Table(
    "ckptmon_tensor",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("digest", BigInteger, nullable=False, unique=True),  # of the rest, which may be too long for an index
    *required(Text, "name", "layer"),
    *optional(Text, "old_shape", "new_shape", "old_dtype", "new_dtype", "note"),
    Index("ckptmon_tensor_name", "name"),
)

# No foreign keys: checking them would double the cost of the table that holds nearly all rows.
tensor_row = Table(
    "ckptmon_tensor_diff",
    metadata,
    Column("diff_id", BigInteger, primary_key=True, autoincrement=False),
    Column("tensor_id", Integer, primary_key=True, autoincrement=False),
    Column("kind", SmallInteger, nullable=False),
    *optional(Double, "max_abs_diff", "mean_abs_diff", "l2_distance", "relative_change", "cosine_similarity"),
    *optional(BigInteger, "changed_elements", "nan_elements", "inf_elements"),
    Column("role", SmallInteger),  # 0 weight, 1 buffer, 2 optimizer
    *optional(Double, "new_norm", "max_abs", "mean", "std", "zero_share", "last_update_cosine"),
    *optional(Double, "first_moment_norm", "second_moment_root"),
    Column("packed", Boolean),
    sqlite_with_rowid=False,
)

PACKED = [column.name for column in tensor_row.c if isinstance(column.type, Double) and column.name != "zero_share"]
"""SQLite takes eight bytes for a fraction, but only as many as it needs for a whole number. So in a row that is
`packed`, each of these figures is stored as 64 m + e, and stands for exactly m / 2**e."""


class _Unpacked(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(_Unpacked)
def _unpacked(element: _Unpacked, compiler: SQLCompiler, **options: Any) -> str:
    packed, value = (compiler.process(each, **options) for each in element.clauses)
    if compiler.dialect.name != "sqlite":
        return value
    return f"CASE WHEN {packed} THEN ({value} >> 6) * 1.0 / (1 << ({value} & 63)) ELSE {value} END"


_r = tensor_row.c
tensor_diff = (
    select(
        diff.c.id.label("diff_id"),
        *(column for column in _r if column.name not in ("diff_id", "packed", *PACKED)),
        *(_Unpacked(_r.packed, _r[name]).label(name) for name in PACKED),
    )
    .join_from(diff, tensor_row, _r.diff_id.in_([diff.c.id, diff.c.still_id]))
    .subquery("tensor_diff")
)
"""Each diff's row for each of its tensors. Read this, not `tensor_row`."""

# The rest of a save's evidence, and how it stood in its stream when it was judged. It is pruned with the tensors' rows.
evidence = Table(
    "ckptmon_evidence",
    metadata,
    Column("diff_id", Id, primary_key=True, autoincrement=False),
    Column("is_current", Boolean, nullable=False),
    Column("meant", Boolean, nullable=False),
    Column("mirrors", JsonText),
    Column("stops_short", Text),
    Column("occurred_at", Moment, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

declaration = Table(
    "ckptmon_declaration",
    metadata,
    Column("id", Id, primary_key=True),
    refers("stream_id", stream.name, index=True),
    Column("kind", EnumText(DeclarationKind), nullable=False),
    Column("step", BigInteger),
    *optional(Text, "declared_by", "note"),
    Column("created_at", Moment, nullable=False),
    Column("saves_before", BigInteger, nullable=False),
    Column("is_pending", Boolean, nullable=False),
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
    Column("evidence", JsonText),
    Column("text", Text),
    Column("source", EnumText(Source)),
    *optional(BigInteger, "good_before_id", "resume_stream_id"),
    Index("ckptmon_finding_resume", "resume_stream_id", "cause"),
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
    Column("has_run", Boolean),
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

# The files of streams that a user had us forget, so that they are not recorded again.
forgotten = Table(
    "ckptmon_forgotten",
    metadata,
    *required(Text, "site", "path", "signature"),
    Index("ckptmon_forgotten_site", "site"),
)

# Which path each watched folder's name stands for, so that two daemons of one site never share a name.
folder = Table(
    "ckptmon_folder",
    metadata,
    Column("site", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("path", Text, nullable=False),
)


# Indexes that keep the cost of a scrape and of `status` from growing with the count of closed findings.

OPEN = text("resolved_at IS NULL")
UNACKNOWLEDGED = text("coalesce(resolution, '') <> 'acknowledged'")
"""SQLite uses a partial index only for a query that has its condition in the same words."""

_f = finding.c
Index("ckptmon_finding_open", _f.stream_id, _f.resolved_at, sqlite_where=OPEN)
Index("ckptmon_finding_rule", _f.stream_id, _f.rule, _f.severity)
Index(
    "ckptmon_finding_unacknowledged",
    *(_f.stream_id, _f.rule, _f.severity, _f.occurred_at),
    sqlite_where=UNACKNOWLEDGED,
)


# The tables of federations, their rounds and their clients' updates.

federation = Table(
    "ckptmon_federation",
    metadata,
    Column("id", Id, primary_key=True),
    *required(Text, "site", "name"),  # the site is empty where several share it
    Column("judged_through", BigInteger),
    Column("delta_votes", Integer, nullable=False),
    Column("spoilt_from", BigInteger),  # the first global model that stems from a faulty update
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
    *optional(Text, "left_out", "overridden", "metrics", "measures"),
    *optional(Double, "loss_before", "train_loss", "local_steps"),
    Column("spoils", BigInteger),  # it is faulty, and this global model has averaged it in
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
    *optional(Text, "nearest_client", "flags", "left_out", "overridden", "metrics", "measures"),
    *optional(Double, "loss_before", "train_loss", "local_steps"),
    Index("ckptmon_superseded_update_stream", "stream_id", "round"),
)

client_memory = Table(
    "ckptmon_client_memory",
    metadata,
    refers("federation_id", federation.name, primary_key=True),
    Column("client", Text, primary_key=True),
    Column("memory", LargeBinary, nullable=False),
)


# The table of access tokens.

token = Table(
    "ckptmon_token",
    metadata,
    Column("id", Id, primary_key=True),
    *required(Text, "name", "role"),
    Column("digest", Text, nullable=False, unique=True),  # SHA-256 of the token, in hexadecimal
    Column("created_at", Moment, nullable=False),
    *optional(Moment, "revoked_at", "expires_at"),
)

# What people and the screen have done. Triggers refuse every change and deletion.
action = Table(
    "ckptmon_action",
    metadata,
    Column("id", Id, primary_key=True),
    Column("action", Text, nullable=False),
    Column("created_at", Moment, nullable=False),
    *optional(Text, "actor", "reason", "site", "stream", "client", "rule"),
    *optional(BigInteger, "step", "finding_id"),
    Index("ckptmon_action_stream", "stream", "step"),
)


# The tables of the upload: a site's queue, and what a server knows of its sites.

# At a site. It has one row once an upstream has been set, and triggers then keep the outbox.
upstream = Table(
    "ckptmon_upstream",
    metadata,
    Column("site", Text, primary_key=True),
    Column("server", Text),  # the name under which the server knows this site's history
    Column("sequence", BigInteger, nullable=False),  # of the last batch that was made
    Column("identity", Text),  # random, so that the server can tell this database from the site's others
    Column("recent", Text),  # the numbers of the last few batches that were made, with spaces between
)

# One row for each row to upload. It stays after the upload, in case the server is restored from a backup.
outbox = Table(
    "ckptmon_outbox",
    metadata,
    Column("kind", SmallInteger, primary_key=True, autoincrement=False),
    Column("row_id", BigInteger, primary_key=True, autoincrement=False),
    Column("part", BigInteger, primary_key=True, autoincrement=False),
    Column("sent_in", BigInteger),  # the batch that had its present form; null while it waits
    Index("ckptmon_outbox_sent_in", "sent_in", "kind", "row_id", "part"),
    sqlite_with_rowid=False,
)

# At a server.
site = Table(
    "ckptmon_site",
    metadata,
    Column("name", Text, primary_key=True),
    *required(Moment, "contact_at"),
    *optional(Moment, "caught_up_at"),
    *required(Boolean, "has_left"),
)

site_database = Table(
    "ckptmon_site_database",
    metadata,
    Column("site", Text, primary_key=True),
    Column("identity", Text, primary_key=True),
    Column("history", Text, nullable=False),  # random, so that a site can tell this server from another
    Column("sequence", BigInteger, nullable=False),  # of the last batch that was applied
    *required(Moment, "first_at", "contact_at"),
)

# Which row here stands for which row at the other end: a site's rows at the server, the server's findings at a site.
remote_row = Table(
    "ckptmon_remote_row",
    metadata,
    Column("site", Text, primary_key=True),
    Column("kind", Integer, primary_key=True, autoincrement=False),
    Column("remote_id", BigInteger, primary_key=True, autoincrement=False),
    Column("local_id", BigInteger, nullable=False),
    Column("identity", Text, nullable=False),  # tells a row from a later one that was given its id
    Index("ckptmon_remote_row_local", "kind", "local_id"),
)


@contextmanager
def scratch_history() -> Iterator[Connection]:
    """An empty history in memory, without the views. It keeps no rows of tensors, which only reports would read."""
    engine = create_engine("sqlite://")
    try:
        with engine.connect() as connection:
            metadata.create_all(connection, checkfirst=False)
            connection.info["is_scratch"] = True
            yield connection
    finally:
        engine.dispose()
