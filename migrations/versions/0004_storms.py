"""Bursts, counts of ingest, and the rules of sources and channels."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "bursts",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("source_id", sa.Text(collation="C"), nullable=False),
        sa.Column("dedupe_key", sa.Text(collation="C"), nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.Column("latest_message_id", sa.Text(collation="C"), nullable=False),
        sa.Column(
            "last_seen_at",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
        sa.Column(
            "reported_at",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
        sa.Column("update_due_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("bursts_pkey")),
    )
    op.create_index("bursts_by_source", "bursts", ["source_id", "id"], unique=False)
    op.create_index(
        "bursts_to_update",
        "bursts",
        ["update_due_at"],
        unique=False,
        postgresql_where=sa.text("update_due_at IS NOT NULL"),
    )
    op.create_table(
        "ingest_counts",
        sa.Column("tenant_id", sa.Text(collation="C"), nullable=False),
        sa.Column("source_id", sa.Text(collation="C"), nullable=False),
        sa.Column("transport", sa.Text(collation="C"), nullable=False),
        sa.Column("new", sa.BigInteger(), nullable=False),
        sa.Column("duplicate", sa.BigInteger(), nullable=False),
        sa.Column("unchecked", sa.BigInteger(), nullable=False),
        sa.Column("source_limited", sa.BigInteger(), nullable=False),
        sa.Column("tenant_limited", sa.BigInteger(), nullable=False),
        sa.Column("peak", sa.BigInteger(), nullable=False),
    )
    op.add_column("channels", sa.Column("min_severity", sa.Text(), nullable=True))
    op.add_column(
        "channels",
        sa.Column("send_duplicates", sa.Boolean(), server_default=sa.text("true"), nullable=False),
    )
    op.add_column(
        "channels",
        sa.Column("block_types", postgresql.ARRAY(sa.Text()), server_default="{}", nullable=False),
    )
    op.add_column(
        "channels",
        sa.Column("block_titles", postgresql.ARRAY(sa.Text()), server_default="{}", nullable=False),
    )
    op.add_column(
        "messages",
        sa.Column("collapsed", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column("routes", sa.Column("min_severity", sa.Text(), nullable=True))
    op.add_column(
        "routes",
        sa.Column("send_duplicates", sa.Boolean(), server_default=sa.text("true"), nullable=False),
    )
    op.add_column("sources", sa.Column("dedupe_window_seconds", sa.Double(), nullable=True))
    op.add_column(
        "sources", sa.Column("dedupe_mode", sa.Text(), server_default="annotate", nullable=False)
    )
    op.add_column(
        "sources",
        sa.Column("collapse_interval_seconds", sa.Double(), server_default="30", nullable=False),
    )
    op.add_column(
        "sources",
        sa.Column(
            "derive_dedupe_key", sa.Boolean(), server_default=sa.text("false"), nullable=False
        ),
    )
    op.add_column(
        "sources", sa.Column("max_connections", sa.Integer(), server_default="32", nullable=False)
    )
    op.add_column("sources", sa.Column("sealed_signing_secret", sa.Text(), nullable=True))
    for table in ("channels", "routes"):
        op.execute(f"UPDATE {table} SET send_duplicates = false WHERE adapter ~ '^(sms|whatsapp)'")
    op.execute(
        "INSERT INTO tallies (state, hour, channel_id, tenant_id, count) "
        "SELECT 'all_failed', 'epoch', channel_id, tenant_id, sum(count) FROM tallies "
        "WHERE state = 'failed' GROUP BY 3, 4"
    )
    op.execute("ALTER TABLE ingest_counts SET (vacuum_truncate = off)")
