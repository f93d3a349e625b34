"""Circuit breakers, send rates and counts, deleted tenants, and the secret key's fingerprint."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "sealing_keys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("sealing_keys_pkey")),
    )
    op.create_table(
        "send_counts",
        sa.Column("tenant_id", sa.Text(collation="C"), nullable=False),
        sa.Column("what", sa.Text(collation="C"), nullable=False),
        sa.Column("detail", sa.Text(collation="C"), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("milliseconds", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "outages",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant_id", sa.Text(collation="C"), nullable=False),
        sa.Column("channel_id", sa.Text(collation="C"), nullable=False),
        sa.Column("began_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column(
            "opened_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False
        ),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
        sa.Column("probe_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column(
            "asked_to_wait_until",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
        sa.Column("probed_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("probed_type", sa.Text(collation="C"), nullable=True),
        sa.Column("confirmed_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("announced", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("wrapped_up", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.ForeignKeyConstraint(
            ["channel_id"],
            ["channels.id"],
            name=op.f("outages_channel_id_fkey"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("outages_pkey")),
    )
    op.create_index("outages_by_channel", "outages", ["channel_id", "id"], unique=False)
    op.create_index(
        "outages_open",
        "outages",
        ["channel_id"],
        unique=True,
        postgresql_where=sa.text("ended_at IS NULL"),
    )
    op.create_index(
        "outages_to_wrap_up",
        "outages",
        ["id"],
        unique=False,
        postgresql_where=sa.text("NOT wrapped_up"),
    )
    op.add_column(
        "attempts",
        sa.Column("probe", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column("channels", sa.Column("send_rate", sa.Double(), nullable=True))
    op.add_column(
        "channels",
        sa.Column("circuit_breaker", sa.Boolean(), server_default=sa.text("true"), nullable=False),
    )
    op.add_column(
        "channels",
        sa.Column(
            "replay_after_outage", sa.Boolean(), server_default=sa.text("false"), nullable=False
        ),
    )
    op.add_column(
        "deliveries", sa.Column("probes", sa.Integer(), server_default="0", nullable=False)
    )
    op.drop_index(
        op.f("deliveries_oldest_pending"),
        table_name="deliveries",
        postgresql_where="(status = 'pending'::text)",
    )
    op.create_index(
        "deliveries_longest_waiting",
        "deliveries",
        ["channel_id", sa.literal_column("coalesce(retried_at, created_at)")],
        unique=False,
        postgresql_where=sa.text("status = 'pending'"),
    )
    op.create_index(
        "deliveries_to_expire",
        "deliveries",
        ["expires_at"],
        unique=False,
        postgresql_where=sa.text("status = 'pending' AND expires_at IS NOT NULL"),
    )
    op.add_column("events", sa.Column("channel_id", sa.Text(collation="C"), nullable=True))
    op.alter_column("events", "delivery_id", existing_type=sa.TEXT(collation="C"), nullable=True)
    op.alter_column("events", "retry_count", existing_type=sa.INTEGER(), nullable=True)
    op.create_index(
        "events_of_channels",
        "events",
        ["channel_id", "id"],
        unique=False,
        postgresql_where=sa.text("channel_id IS NOT NULL"),
    )
    op.add_column("tenants", sa.Column("deleted_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("workers", sa.Column("role", sa.Text(), server_default="worker", nullable=False))
    op.add_column("workers", sa.Column("place", sa.Text(), server_default="", nullable=False))
    op.add_column("workers", sa.Column("key_id", sa.Text(), server_default="", nullable=False))
    op.add_column(
        "workers",
        sa.Column(
            "started_at",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
    )
    op.execute("ALTER TABLE send_counts SET (vacuum_truncate = off)")
    op.execute("""
        INSERT INTO tallies (state, hour, channel_id, tenant_id, count)
        SELECT 'tenant_' || state, hour, tenant_id, tenant_id, sum(count) FROM tallies
        WHERE hour > 'epoch' GROUP BY 1, 2, 3""")
