"""The first schema and its views."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_MOMENT = sa.DateTime(timezone=True)
_DIFFS = """ckptmon_diff d
    JOIN ckptmon_stream s ON s.id = d.stream_id
    JOIN ckptmon_checkpoint n ON n.id = d.new_id
    LEFT JOIN ckptmon_checkpoint o ON o.id = d.old_id"""
_DIFF_COLUMNS = """s.site, s.name AS stream, s.client, n.step, d.id AS diff_id, o.step AS old_step,
    o.path AS old_path, n.path AS new_path, d.created_at"""
_VIEWS = {
    "checkpoint_history": """
        SELECT s.site, s.name AS stream, s.client, c.step, c.id AS checkpoint_id, c.path, c.format, c.status,
            c.reason, c.size_bytes, c.modified_at, c.seen_at, c.fingerprint
        FROM ckptmon_checkpoint c JOIN ckptmon_stream s ON s.id = c.stream_id""",
    "diff_history": f"""
        SELECT {_DIFF_COLUMNS}, d.added, d.removed, d.shape_changed, d.value_changed, d.unchanged,
            d.total_changed_elements, d.max_abs_diff, d.l2_distance, d.relative_change, d.cosine_similarity,
            d.nonfinite_elements
        FROM {_DIFFS}""",
    "tensor_history": f"""
        SELECT {_DIFF_COLUMNS}, t.name AS tensor, t.layer,
            CASE r.kind WHEN 0 THEN 'added' WHEN 1 THEN 'removed' WHEN 2 THEN 'shape_changed'
                WHEN 3 THEN 'value_changed' ELSE 'unchanged' END AS kind,
            t.old_shape, t.new_shape, t.old_dtype, t.new_dtype, r.max_abs_diff, r.mean_abs_diff, r.changed_elements,
            r.l2_distance, r.relative_change, r.cosine_similarity, r.nan_elements, r.inf_elements, t.note
        FROM {_DIFFS}
        JOIN ckptmon_tensor_diff r ON r.diff_id = d.id
        JOIN ckptmon_tensor t ON t.id = r.tensor_id""",
    "finding_history": """
        SELECT s.site, s.name AS stream, s.client, f.step, f.id AS finding_id, c.path, f.rule, f.severity, f.message,
            f.created_at, f.resolved_at, f.resolution
        FROM ckptmon_finding f
        JOIN ckptmon_stream s ON s.id = f.stream_id
        LEFT JOIN ckptmon_checkpoint c ON c.id = f.checkpoint_id""",
    "round_history": """
        SELECT s.site, s.name AS stream, s.client, r.round AS step, f.name AS federation, r.round, r.clients,
            r.flagged, r.median_norm, g.norm AS global_norm, r.residual, r.note, r.judged_at
        FROM ckptmon_round r
        JOIN ckptmon_federation f ON f.id = r.federation_id
        JOIN ckptmon_stream s ON s.id = r.stream_id
        LEFT JOIN ckptmon_update g ON g.federation_id = r.federation_id AND g.round = r.round AND g.client = ''""",
    "client_history": """
        SELECT s.site, s.name AS stream, s.client, u.round AS step, f.name AS federation, u.round, c.path, u.state,
            u.norm AS update_norm, u.norm_ratio, u.own_cosine, u.nearest_client, u.nearest_cosine, u.global_cosine,
            u.weight, u.flags, u.recorded_at AS created_at
        FROM ckptmon_update u
        JOIN ckptmon_federation f ON f.id = u.federation_id
        JOIN ckptmon_stream s ON s.id = u.stream_id
        JOIN ckptmon_checkpoint c ON c.id = u.checkpoint_id
        WHERE u.client <> ''""",
    "gate_history": """
        SELECT s.site, s.name AS stream, s.client, c.step, c.path, g.gate, g.passed, g.summary, g.worst_diff,
            g.changed_share, g.kl_divergence, g.created_at
        FROM ckptmon_gate g
        JOIN ckptmon_checkpoint c ON c.id = g.checkpoint_id
        JOIN ckptmon_stream s ON s.id = c.stream_id""",
}


def upgrade() -> None:
    op.create_table(
        "ckptmon_federation",
        sa.Column("id", _ID, nullable=False),
        sa.Column("site", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("judged_through", sa.BigInteger()),
        sa.Column("delta_votes", sa.Integer(), nullable=False),
        sa.Column("memory", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("site", "name"),
    )
    op.create_table(
        "ckptmon_tensor",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("layer", sa.Text(), nullable=False),
        sa.Column("old_shape", sa.Text()),
        sa.Column("new_shape", sa.Text()),
        sa.Column("old_dtype", sa.Text()),
        sa.Column("new_dtype", sa.Text()),
        sa.Column("note", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
    )
    op.create_index("ckptmon_tensor_name", "ckptmon_tensor", ["name"], postgresql_using="hash")
    op.create_table(
        "ckptmon_tensor_diff",
        sa.Column("diff_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("tensor_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.SmallInteger(), nullable=False),
        sa.Column("max_abs_diff", sa.Double()),
        sa.Column("mean_abs_diff", sa.Double()),
        sa.Column("l2_distance", sa.Double()),
        sa.Column("relative_change", sa.Double()),
        sa.Column("cosine_similarity", sa.Double()),
        sa.Column("changed_elements", sa.BigInteger()),
        sa.Column("nan_elements", sa.BigInteger()),
        sa.Column("inf_elements", sa.BigInteger()),
        sa.PrimaryKeyConstraint("diff_id", "tensor_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ckptmon_client_memory",
        sa.Column("federation_id", _ID, nullable=False),
        sa.Column("client", sa.Text(), nullable=False),
        sa.Column("memory", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["federation_id"], ["ckptmon_federation.id"]),
        sa.PrimaryKeyConstraint("federation_id", "client"),
    )
    op.create_table(
        "ckptmon_stream",
        sa.Column("id", _ID, nullable=False),
        sa.Column("site", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("home", sa.Text(), nullable=False),
        sa.Column("standing", sa.SmallInteger(), nullable=False),
        sa.Column("federation_id", _ID),
        sa.Column("client", sa.Text()),
        sa.Column("head_id", sa.BigInteger()),
        sa.Column("last_id", sa.BigInteger()),
        sa.Column("active_at", _MOMENT),
        sa.Column("due_at", _MOMENT),
        sa.Column("quiet_at", _MOMENT),
        sa.Column("shown_until", _MOMENT),
        sa.Column("tallies", sa.JSON(), nullable=False),
        sa.Column("latest", sa.JSON(), nullable=False),
        sa.Column("memory", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["federation_id"], ["ckptmon_federation.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("site", "name"),
    )
    op.create_index("ckptmon_stream_name", "ckptmon_stream", ["name"])
    op.create_index("ix_ckptmon_stream_federation_id", "ckptmon_stream", ["federation_id"])
    op.create_table(
        "ckptmon_checkpoint",
        sa.Column("id", _ID, nullable=False),
        sa.Column("stream_id", _ID, nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("format", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("signature", sa.Text()),
        sa.Column("version", sa.Text()),
        sa.Column("snapshot", sa.Text()),
        sa.Column("fingerprint", sa.Text()),
        sa.Column("content", sa.Text()),
        sa.Column("step", sa.BigInteger()),
        sa.Column("size_bytes", sa.BigInteger()),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("modified_at", _MOMENT),
        sa.Column("seen_at", _MOMENT, nullable=False),
        sa.Column("repeats", sa.Integer(), nullable=False),
        sa.Column("good", sa.Boolean(), nullable=False),
        sa.Column("hollow", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["stream_id"], ["ckptmon_stream.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ckptmon_checkpoint_fingerprint", "ckptmon_checkpoint", ["fingerprint"])
    op.create_index("ckptmon_checkpoint_order", "ckptmon_checkpoint", ["stream_id", "epoch", "step"])
    op.create_index("ckptmon_checkpoint_path", "ckptmon_checkpoint", ["path"], postgresql_using="hash")
    op.create_table(
        "ckptmon_round",
        sa.Column("federation_id", _ID, nullable=False),
        sa.Column("round", sa.BigInteger(), nullable=False),
        sa.Column("stream_id", _ID, nullable=False),
        sa.Column("clients", sa.Integer(), nullable=False),
        sa.Column("flagged", sa.Integer(), nullable=False),
        sa.Column("median_norm", sa.Double()),
        sa.Column("residual", sa.Double()),
        sa.Column("note", sa.Text()),
        sa.Column("judged_at", _MOMENT, nullable=False),
        sa.ForeignKeyConstraint(["federation_id"], ["ckptmon_federation.id"]),
        sa.ForeignKeyConstraint(["stream_id"], ["ckptmon_stream.id"]),
        sa.PrimaryKeyConstraint("federation_id", "round"),
    )
    op.create_table(
        "ckptmon_diff",
        sa.Column("id", _ID, nullable=False),
        sa.Column("stream_id", _ID, nullable=False),
        sa.Column("old_id", _ID),
        sa.Column("new_id", _ID, nullable=False),
        sa.Column("created_at", _MOMENT, nullable=False),
        sa.Column("added", sa.Integer(), nullable=False),
        sa.Column("removed", sa.Integer(), nullable=False),
        sa.Column("shape_changed", sa.Integer(), nullable=False),
        sa.Column("value_changed", sa.Integer(), nullable=False),
        sa.Column("unchanged", sa.Integer(), nullable=False),
        sa.Column("total_changed_elements", sa.BigInteger(), nullable=False),
        sa.Column("nonfinite_elements", sa.BigInteger(), nullable=False),
        sa.Column("max_abs_diff", sa.Double()),
        sa.Column("l2_distance", sa.Double()),
        sa.Column("relative_change", sa.Double()),
        sa.Column("cosine_similarity", sa.Double()),
        sa.Column("pruned", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["new_id"], ["ckptmon_checkpoint.id"]),
        sa.ForeignKeyConstraint(["old_id"], ["ckptmon_checkpoint.id"]),
        sa.ForeignKeyConstraint(["stream_id"], ["ckptmon_stream.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("new_id"),
    )
    op.create_index("ix_ckptmon_diff_stream_id", "ckptmon_diff", ["stream_id"])
    op.create_table(
        "ckptmon_finding",
        sa.Column("id", _ID, nullable=False),
        sa.Column("stream_id", _ID, nullable=False),
        sa.Column("checkpoint_id", _ID),
        sa.Column("step", sa.BigInteger()),
        sa.Column("rule", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("severity", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("created_at", _MOMENT, nullable=False),
        sa.Column("occurred_at", _MOMENT, nullable=False),
        sa.Column("resolved_at", _MOMENT),
        sa.Column("resolution", sa.Text()),
        sa.Column("lasting", sa.Boolean(), nullable=False),
        sa.Column("delivered", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["ckptmon_checkpoint.id"]),
        sa.ForeignKeyConstraint(["stream_id"], ["ckptmon_stream.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ckptmon_finding_cause", "ckptmon_finding", ["cause"])
    op.create_index("ckptmon_finding_delivered", "ckptmon_finding", ["delivered"])
    op.create_index("ckptmon_finding_stream", "ckptmon_finding", ["stream_id", "cause"])
    op.create_table(
        "ckptmon_gate",
        sa.Column("checkpoint_id", _ID, nullable=False),
        sa.Column("gate", sa.Text(), nullable=False),
        sa.Column("passed", sa.Boolean(), nullable=False),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.Column("worst_diff", sa.Double()),
        sa.Column("changed_share", sa.Double()),
        sa.Column("kl_divergence", sa.Double()),
        sa.Column("created_at", _MOMENT, nullable=False),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["ckptmon_checkpoint.id"]),
        sa.PrimaryKeyConstraint("checkpoint_id", "gate"),
    )
    op.create_table(
        "ckptmon_update",
        sa.Column("federation_id", _ID, nullable=False),
        sa.Column("round", sa.BigInteger(), nullable=False),
        sa.Column("client", sa.Text(), nullable=False),
        sa.Column("stream_id", _ID, nullable=False),
        sa.Column("checkpoint_id", _ID, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("recorded_at", _MOMENT, nullable=False),
        sa.Column("occurred_at", _MOMENT, nullable=False),
        sa.Column("norm", sa.Double()),
        sa.Column("norm_ratio", sa.Double()),
        sa.Column("own_cosine", sa.Double()),
        sa.Column("nearest_cosine", sa.Double()),
        sa.Column("global_cosine", sa.Double()),
        sa.Column("weight", sa.Double()),
        sa.Column("nearest_client", sa.Text()),
        sa.Column("flags", sa.Text()),
        sa.Column("sketch", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["checkpoint_id"], ["ckptmon_checkpoint.id"]),
        sa.ForeignKeyConstraint(["federation_id"], ["ckptmon_federation.id"]),
        sa.ForeignKeyConstraint(["stream_id"], ["ckptmon_stream.id"]),
        sa.PrimaryKeyConstraint("federation_id", "round", "client"),
    )
    op.create_index("ckptmon_update_state", "ckptmon_update", ["state", "federation_id"])
    op.create_index("ckptmon_update_stream", "ckptmon_update", ["stream_id", "state", "round"])
    for name, query in _VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
