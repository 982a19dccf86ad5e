"""Example counts, left-out marks and profiles of updates, and a table for the updates of rounds that were redone."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_STATISTICS = ("norm", "norm_ratio", "own_cosine", "nearest_cosine", "global_cosine", "weight", "examples")
_CLIENTS = """
    SELECT s.site, s.name AS stream, s.client, u.round AS step, f.name AS federation, u.round, c.path, u.state,
        u.norm AS update_norm, u.norm_ratio, u.own_cosine, u.nearest_client, u.nearest_cosine, u.global_cosine,
        u.weight, u.flags, u.recorded_at AS created_at, u.examples, u.left_out, {superseded_at} AS superseded_at
    FROM {table} u
    JOIN ckptmon_federation f ON f.id = u.federation_id
    JOIN ckptmon_stream s ON s.id = u.stream_id
    JOIN ckptmon_checkpoint c ON c.id = u.checkpoint_id"""
_VIEW = f"""{_CLIENTS.format(table="ckptmon_update", superseded_at="NULL")}
    WHERE u.client <> ''
    UNION ALL{_CLIENTS.format(table="ckptmon_superseded_update", superseded_at="u.superseded_at")}
    WHERE c.status <> 'superseded'"""


def upgrade() -> None:
    op.add_column("ckptmon_update", sa.Column("profile", sa.LargeBinary()))
    op.add_column("ckptmon_update", sa.Column("examples", sa.Double()))
    op.add_column("ckptmon_update", sa.Column("left_out", sa.Text()))
    op.create_table(
        "ckptmon_superseded_update",
        sa.Column("checkpoint_id", _ID, sa.ForeignKey("ckptmon_checkpoint.id"), primary_key=True),
        sa.Column("federation_id", _ID, sa.ForeignKey("ckptmon_federation.id"), nullable=False),
        sa.Column("stream_id", _ID, sa.ForeignKey("ckptmon_stream.id"), nullable=False),
        sa.Column("round", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("recorded_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("superseded_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Double()) for name in _STATISTICS),
        *(sa.Column(name, sa.Text()) for name in ("nearest_client", "flags", "left_out")),
    )
    op.create_index("ckptmon_superseded_update_stream", "ckptmon_superseded_update", ["stream_id", "round"])
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW client_history")
        op.execute(f"CREATE VIEW client_history AS {_VIEW}")
    else:
        # Replacing keeps the grants on the view, and the users' own views that are built on it.
        op.execute(f"CREATE OR REPLACE VIEW client_history AS {_VIEW}")
