"""Weight statistics, attempts, the last good checkpoint, follow-ups, deliveries and the names of watched folders."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_MOMENT = sa.DateTime(timezone=True)
_NEW_COLUMNS: dict[str, dict[str, Any]] = {
    "ckptmon_stream": {"last_good_id": sa.BigInteger, "completed": sa.Boolean, "optimizer": sa.Text},
    "ckptmon_checkpoint": {
        "attempt": sa.BigInteger,
        "unread_tensors": sa.BigInteger,
        "loss": sa.Double,
        "learning_rate": sa.Double,
    },
    "ckptmon_diff": {"new_norm": sa.Double, "max_abs": sa.Double},
    "ckptmon_tensor_diff": {"role": sa.SmallInteger, "new_norm": sa.Double, "max_abs": sa.Double},
    "ckptmon_finding": {
        "tensors": sa.Text,
        "last_good_id": sa.BigInteger,
        "incident_id": sa.BigInteger,
        "damages": sa.Boolean,
        "acknowledged_by": sa.Text,
        "note": sa.Text,
    },
}
_DIFFS = """ckptmon_diff d
    JOIN ckptmon_stream s ON s.id = d.stream_id
    JOIN ckptmon_checkpoint n ON n.id = d.new_id
    LEFT JOIN ckptmon_checkpoint o ON o.id = d.old_id"""
_DIFF_COLUMNS = """s.site, s.name AS stream, s.client, n.step, d.id AS diff_id, o.step AS old_step,
    o.path AS old_path, n.path AS new_path, d.created_at"""
_VIEWS = {
    "checkpoint_history": """
        SELECT s.site, s.name AS stream, s.client, c.step, c.id AS checkpoint_id, c.path, c.format, c.status,
            c.reason, c.size_bytes, c.modified_at, c.seen_at, c.fingerprint,
            c.attempt, c.unread_tensors, c.loss, c.learning_rate
        FROM ckptmon_checkpoint c JOIN ckptmon_stream s ON s.id = c.stream_id""",
    "diff_history": f"""
        SELECT {_DIFF_COLUMNS}, d.added, d.removed, d.shape_changed, d.value_changed, d.unchanged,
            d.total_changed_elements, d.max_abs_diff, d.l2_distance, d.relative_change, d.cosine_similarity,
            d.nonfinite_elements, d.new_norm, d.max_abs
        FROM {_DIFFS}""",
    "tensor_history": f"""
        SELECT {_DIFF_COLUMNS}, t.name AS tensor, t.layer,
            CASE r.kind WHEN 0 THEN 'added' WHEN 1 THEN 'removed' WHEN 2 THEN 'shape_changed'
                WHEN 3 THEN 'value_changed' ELSE 'unchanged' END AS kind,
            t.old_shape, t.new_shape, t.old_dtype, t.new_dtype, r.max_abs_diff, r.mean_abs_diff, r.changed_elements,
            r.l2_distance, r.relative_change, r.cosine_similarity, r.nan_elements, r.inf_elements, t.note,
            CASE r.role WHEN 0 THEN 'weight' WHEN 1 THEN 'buffer' WHEN 2 THEN 'optimizer' END AS role,
            r.new_norm, r.max_abs
        FROM {_DIFFS}
        JOIN ckptmon_tensor_diff r ON r.diff_id = d.id
        JOIN ckptmon_tensor t ON t.id = r.tensor_id""",
    "finding_history": """
        SELECT s.site, s.name AS stream, s.client, f.step, f.id AS finding_id, c.path, f.rule, f.severity, f.message,
            f.created_at, f.resolved_at, f.resolution, f.tensors, g.step AS last_good_step, g.path AS last_good_path,
            f.acknowledged_by, f.note, f.incident_id
        FROM ckptmon_finding f
        JOIN ckptmon_stream s ON s.id = f.stream_id
        LEFT JOIN ckptmon_checkpoint c ON c.id = f.checkpoint_id
        LEFT JOIN ckptmon_checkpoint g ON g.id = f.last_good_id""",
}


def upgrade() -> None:
    for table, columns in _NEW_COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    op.create_index("ckptmon_stream_home", "ckptmon_stream", ["site", "home"])
    op.drop_index("ckptmon_checkpoint_fingerprint")
    op.create_index("ckptmon_checkpoint_weights", "ckptmon_checkpoint", ["fingerprint", "id"])
    op.create_index("ckptmon_checkpoint_good", "ckptmon_checkpoint", ["stream_id", "good", "epoch", "step"])
    op.execute(
        """UPDATE ckptmon_stream SET last_good_id = (
            SELECT c.id FROM ckptmon_checkpoint c WHERE c.stream_id = ckptmon_stream.id AND c.good = TRUE
            ORDER BY c.epoch DESC, c.step DESC, c.id DESC LIMIT 1)"""
    )
    op.create_table(
        "ckptmon_follow_up",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("stream_id", _ID, sa.ForeignKey("ckptmon_stream.id"), nullable=False, index=True),
        sa.Column("checkpoint_id", _ID, sa.ForeignKey("ckptmon_checkpoint.id"), nullable=False),
        sa.Column("base_id", sa.BigInteger()),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("is_current", sa.Boolean(), nullable=False),
        sa.Column("occurred_at", _MOMENT, nullable=False),
        sa.Column("due_at", _MOMENT, nullable=False),
    )
    op.create_table(
        "ckptmon_delivery",
        sa.Column("finding_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("target", sa.Text(), primary_key=True),
    )
    op.create_table(
        "ckptmon_folder",
        sa.Column("site", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("path", sa.Text(), nullable=False),
    )
    for name, query in _VIEWS.items():
        if op.get_bind().dialect.name == "sqlite":
            op.execute(f"DROP VIEW {name}")
            op.execute(f"CREATE VIEW {name} AS {query}")
        else:
            # Replacing keeps the grants on the view, and the users' own views that are built on it.
            op.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")
