"""A site's upload queue with the triggers that fill it, and a server's record of its sites."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_MOMENT = sa.DateTime(timezone=True)
# For each table: the outbox's kind, the columns that give its row_id and part, and the changes that count.
_QUEUED = {
    "checkpoint": (1, "{row}.id, 0", ("INSERT", "UPDATE")),
    "gate": (1, "{row}.checkpoint_id, 0", ("INSERT", "DELETE")),
    "finding": (2, "{row}.id, 0", ("INSERT", "UPDATE OF cause, resolution, message, note, acknowledged_by", "DELETE")),
    "update": (3, "{row}.checkpoint_id, 0", ("INSERT", "UPDATE OF checkpoint_id, state, flags, weight")),
    "round": (4, "{row}.federation_id, {row}.round", ("INSERT", "UPDATE")),
    "stream": (5, "{row}.id, 0", ("INSERT", "UPDATE", "DELETE")),
    "diff": (6, "{row}.new_id, 0", ("INSERT", "DELETE")),
}


def upgrade() -> None:
    op.create_table(
        "ckptmon_upstream",
        sa.Column("site", sa.Text(), primary_key=True),
        sa.Column("server", sa.Text()),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "ckptmon_outbox",
        sa.Column("kind", sa.SmallInteger(), primary_key=True, autoincrement=False),
        sa.Column("row_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("part", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("sent_in", sa.BigInteger()),
        sqlite_with_rowid=False,
    )
    op.create_index("ckptmon_outbox_sent_in", "ckptmon_outbox", ["sent_in", "kind", "row_id", "part"])
    op.create_table(
        "ckptmon_site",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("history", sa.Text(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("contact_at", _MOMENT, nullable=False),
        sa.Column("caught_up_at", _MOMENT),
        sa.Column("has_left", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "ckptmon_remote_row",
        sa.Column("site", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("remote_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("local_id", sa.BigInteger(), nullable=False),
        sa.Column("identity", sa.Text(), nullable=False),
    )
    op.create_index("ckptmon_remote_row_local", "ckptmon_remote_row", ["kind", "local_id"])
    if op.get_bind().dialect.name == "sqlite":  # only a site on SQLite can have an upstream
        _create_triggers()


def _create_triggers() -> None:
    for table, (kind, key, changes) in _QUEUED.items():
        for change in changes:
            values = f"{kind}, {key.format(row='OLD' if change == 'DELETE' else 'NEW')}"
            # A conflict clause in a trigger would give way to that of the statement which fires it.
            op.execute(
                f"""CREATE TRIGGER ckptmon_{table}_{change.split()[0].lower()}_queued AFTER {change} ON ckptmon_{table}
                WHEN EXISTS (SELECT 1 FROM ckptmon_upstream) BEGIN
                    DELETE FROM ckptmon_outbox WHERE (kind, row_id, part) = ({values});
                    INSERT INTO ckptmon_outbox (kind, row_id, part) VALUES ({values});
                END"""
            )
