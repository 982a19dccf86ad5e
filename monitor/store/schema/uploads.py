"""The tables of the upload: a site's queue, and what a server knows of its sites."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, SmallInteger, Table, Text

from monitor.store.schema.columns import Moment, metadata, optional, required

# At a site. It has one row once an upstream has been set, and triggers then keep the outbox.
upstream = Table(
    "ckptmon_upstream",
    metadata,
    Column("site", Text, primary_key=True),
    Column("server", Text),  # the name under which the server knows this site's history
    Column("sequence", BigInteger, nullable=False),  # of the last batch that was made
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
    Column("history", Text, nullable=False),  # random, so that a site can tell this server from another
    Column("sequence", BigInteger, nullable=False),  # of the last batch that was applied
    *required(Moment, "contact_at"),
    *optional(Moment, "caught_up_at"),
    *required(Boolean, "has_left"),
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
