"""Access tokens, and indexes that let a scrape skip closed findings."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_MOMENT = sa.DateTime(timezone=True)
_PARTIAL_INDEXES = {
    "ckptmon_finding_open": (["stream_id", "resolved_at"], "resolved_at IS NULL"),
    "ckptmon_finding_unacknowledged": (
        ["stream_id", "rule", "severity", "occurred_at"],
        "coalesce(resolution, '') <> 'acknowledged'",
    ),
}


def upgrade() -> None:
    op.create_table(
        "ckptmon_token",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False, unique=True),
        sa.Column("created_at", _MOMENT, nullable=False),
        sa.Column("revoked_at", _MOMENT),
    )
    op.create_index("ckptmon_finding_rule", "ckptmon_finding", ["stream_id", "rule", "severity"])
    for name, (columns, condition) in _PARTIAL_INDEXES.items():
        where = sa.text(condition)
        op.create_index(name, "ckptmon_finding", columns, sqlite_where=where, postgresql_where=where)
