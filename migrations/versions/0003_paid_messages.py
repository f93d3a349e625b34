"""Paid messages, receipts, fallbacks and event subscriptions."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "counters",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("counters_pkey")),
    )
    op.create_table(
        "receipts",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("channel_id", sa.Text(collation="C"), nullable=False),
        sa.Column("report", sa.Text(), nullable=False),
        sa.Column("reference", sa.Text(collation="C"), nullable=True),
        sa.Column("provider_message_id", sa.Text(collation="C"), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("opted_out", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column(
            "received_at",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
        sa.Column("try_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("delivery_id", sa.Text(collation="C"), nullable=True),
        sa.Column("generation", sa.Integer(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("receipts_pkey")),
        sa.UniqueConstraint(
            "channel_id",
            "provider_message_id",
            "reference",
            "report",
            name=op.f("receipts_channel_id_provider_message_id_reference_report_key"),
            postgresql_nulls_not_distinct=True,
        ),
    )
    op.create_index(op.f("receipts_delivery_id_idx"), "receipts", ["delivery_id"], unique=False)
    op.create_index(
        "receipts_to_try",
        "receipts",
        ["try_at"],
        unique=False,
        postgresql_where=sa.text("try_at IS NOT NULL"),
    )
    op.create_table(
        "submissions",
        sa.Column("delivery_id", sa.Text(collation="C"), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["delivery_id"],
            ["deliveries.id"],
            name=op.f("submissions_delivery_id_fkey"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("delivery_id", name=op.f("submissions_pkey")),
    )
    op.add_column(
        "attempts",
        sa.Column("recovery", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.alter_column("channels", "kind", new_column_name="adapter")
    op.add_column("channels", sa.Column("dedupe_seconds", sa.BigInteger(), nullable=True))
    op.add_column("channels", sa.Column("moved_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column(
        "channels",
        sa.Column("resend_unknown", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column(
        "channels", sa.Column("fallback_channel_id", sa.Text(collation="C"), nullable=True)
    )
    op.add_column("channels", sa.Column("fallback_after_seconds", sa.Double(), nullable=True))
    op.add_column(
        "channels",
        sa.Column("fallback_only", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column(
        "deliveries", sa.Column("generation", sa.Integer(), server_default="0", nullable=False)
    )
    op.add_column("deliveries", sa.Column("doubt_since", sa.DateTime(timezone=True), nullable=True))
    op.add_column(
        "deliveries",
        sa.Column("may_repeat", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column("deliveries", sa.Column("stuck_since", sa.DateTime(timezone=True), nullable=True))
    op.add_column(
        "deliveries", sa.Column("fallback_due_at", sa.DateTime(timezone=True), nullable=True)
    )
    op.add_column(
        "deliveries",
        sa.Column(
            "fallback_settled", sa.Boolean(), server_default=sa.text("false"), nullable=False
        ),
    )
    op.add_column("deliveries", sa.Column("fallback_id", sa.Text(collation="C"), nullable=True))
    op.add_column("deliveries", sa.Column("fallback_for", sa.Text(collation="C"), nullable=True))
    op.create_index(
        "deliveries_to_cascade",
        "deliveries",
        ["fallback_due_at"],
        unique=False,
        postgresql_where=sa.text("fallback_due_at IS NOT NULL"),
    )
    op.add_column("events", sa.Column("status", sa.Text()))
    op.execute("UPDATE events SET status = split_part(type, '.', 2)")
    op.alter_column("events", "status", nullable=False)
    op.add_column("events", sa.Column("cause", sa.Text(), nullable=True))
    op.add_column(
        "events",
        sa.Column("to_forward", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.drop_constraint(op.f("events_delivery_id_retry_count_key"), "events", type_="unique")
    op.create_index(
        "events_corrected",
        "events",
        ["delivery_id"],
        unique=False,
        postgresql_where=sa.text("type = 'delivery.corrected'"),
    )
    op.create_index(
        "events_terminal",
        "events",
        ["delivery_id", "retry_count"],
        unique=True,
        postgresql_where=sa.text("type <> 'delivery.corrected'"),
    )
    op.create_index(
        "events_to_forward", "events", ["id"], unique=False, postgresql_where=sa.text("to_forward")
    )
    op.add_column(
        "messages", sa.Column("acknowledged_at", sa.DateTime(timezone=True), nullable=True)
    )
    op.alter_column("routes", "kind", new_column_name="adapter")
    op.add_column(
        "routes",
        sa.Column(
            "has_default_recipient", sa.Boolean(), server_default=sa.text("false"), nullable=False
        ),
    )
    op.add_column(
        "routes",
        sa.Column("fallback_only", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column(
        "tenants",
        sa.Column(
            "subscribed_events", postgresql.ARRAY(sa.Text()), server_default="{}", nullable=False
        ),
    )
    op.add_column("deliveries", sa.Column("cascade_id", sa.Text(collation="C"), nullable=True))
    op.alter_column("deliveries", "dismissed_at", new_column_name="triaged_at")
    op.create_index(
        "deliveries_oldest_pending",
        "deliveries",
        ["tenant_id", sa.literal_column("coalesce(retried_at, created_at)")],
        postgresql_where=sa.text("status = 'pending'"),
    )
