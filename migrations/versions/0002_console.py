"""Tallies, replay runs, links, and what tenants can do for themselves."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "login_tries",
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.Column(
            "since", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False
        ),
        sa.PrimaryKeyConstraint("key", name=op.f("login_tries_pkey")),
    )
    op.create_table(
        "tallies",
        sa.Column("state", sa.Text(collation="C"), nullable=False),
        sa.Column("hour", sa.DateTime(timezone=True), nullable=False),
        sa.Column("channel_id", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant_id", sa.Text(collation="C"), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("state", "hour", "channel_id", name=op.f("tallies_pkey")),
    )
    op.create_index("tallies_by_channel", "tallies", ["channel_id", "state", "hour"], unique=False)
    op.create_index("tallies_by_tenant", "tallies", ["tenant_id", "state", "hour"], unique=False)
    op.create_table(
        "tally_changes",
        sa.Column("state", sa.Text(collation="C"), nullable=False),
        sa.Column("hour", sa.DateTime(timezone=True), nullable=False),
        sa.Column("channel_id", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant_id", sa.Text(collation="C"), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "links",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("token_hash", sa.LargeBinary(), nullable=False),
        sa.Column("purpose", sa.Text(), nullable=False),
        sa.Column("tenant_id", sa.Text(collation="C"), nullable=True),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("issuer_id", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["tenants.id"], name=op.f("links_tenant_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("links_pkey")),
        sa.UniqueConstraint("token_hash", name=op.f("links_token_hash_key")),
    )
    op.create_index(op.f("links_tenant_id_idx"), "links", ["tenant_id"], unique=False)
    op.create_table(
        "replay_runs",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant_id", sa.Text(collation="C"), nullable=True),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("actor_name", sa.Text(), nullable=False),
        sa.Column("filter", postgresql.JSONB(astext_type=sa.Text()), nullable=False),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("rate", sa.Double(), nullable=True),
        sa.Column(
            "paced_until",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("speed", sa.Double(), server_default="0", nullable=False),
        sa.Column(
            "stepped_at",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
        sa.Column(
            "created_at",
            sa.DateTime(timezone=True),
            server_default=sa.text("now()"),
            nullable=False,
        ),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(
            ["tenant_id"],
            ["tenants.id"],
            name=op.f("replay_runs_tenant_id_fkey"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("replay_runs_pkey")),
    )
    op.create_index(
        "replay_runs_running",
        "replay_runs",
        ["id"],
        unique=False,
        postgresql_where=sa.text("state = 'running'"),
    )
    op.create_index(op.f("replay_runs_tenant_id_idx"), "replay_runs", ["tenant_id"], unique=False)
    op.create_table(
        "run_channels",
        sa.Column("run_id", sa.Text(collation="C"), nullable=False),
        sa.Column("channel_id", sa.Text(collation="C"), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("after_time", sa.DateTime(timezone=True), nullable=True),
        sa.Column("after_id", sa.Text(collation="C"), nullable=True),
        sa.Column("exhausted", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column(
            "served_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False
        ),
        sa.Column("matched", sa.Integer(), nullable=False),
        sa.Column("skipped", postgresql.JSONB(astext_type=sa.Text()), nullable=False),
        sa.Column("replayed", sa.Integer(), server_default="0", nullable=False),
        sa.Column("sent", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failed", sa.Integer(), server_default="0", nullable=False),
        sa.Column("retrying", sa.Integer(), server_default="0", nullable=False),
        sa.Column("recent_sent", sa.Integer(), server_default="0", nullable=False),
        sa.Column("recent_failed", sa.Integer(), server_default="0", nullable=False),
        sa.Column("last_error", sa.Text(), nullable=True),
        sa.Column("hold_reason", sa.Text(), nullable=True),
        sa.Column("held_sealed", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(
            ["channel_id"],
            ["channels.id"],
            name=op.f("run_channels_channel_id_fkey"),
            ondelete="CASCADE",
        ),
        sa.ForeignKeyConstraint(
            ["run_id"],
            ["replay_runs.id"],
            name=op.f("run_channels_run_id_fkey"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("run_id", "channel_id", name=op.f("run_channels_pkey")),
    )
    op.create_table(
        "run_items",
        sa.Column("run_id", sa.Text(collation="C"), nullable=False),
        sa.Column("delivery_id", sa.Text(collation="C"), nullable=False),
        sa.Column("retry_count", sa.Integer(), nullable=False),
        sa.Column("retrying", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column(
            "check_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False
        ),
        sa.ForeignKeyConstraint(
            ["run_id"], ["replay_runs.id"], name=op.f("run_items_run_id_fkey"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "delivery_id", name=op.f("run_items_pkey")),
    )
    op.create_index("run_items_to_check", "run_items", ["run_id", "check_at"], unique=False)
    op.add_column("api_keys", sa.Column("last_used_at", sa.DateTime(timezone=True), nullable=True))
    op.create_index(
        "audit_besides_deliveries",
        "audit",
        ["id"],
        unique=False,
        postgresql_where=sa.text("resource_type <> 'delivery'"),
    )
    op.add_column(
        "channels",
        sa.Column("paused", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column(
        "channels",
        sa.Column("locked", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.add_column("channels", sa.Column("deleted_at", sa.DateTime(timezone=True), nullable=True))
    op.drop_index(op.f("channels_name_key"), table_name="channels")
    op.create_index(
        "channels_live_name_key",
        "channels",
        ["tenant_id", sa.literal_column("lower(name)")],
        unique=True,
        postgresql_where=sa.text("deleted_at IS NULL"),
    )
    op.add_column(
        "deliveries", sa.Column("dismissed_at", sa.DateTime(timezone=True), nullable=True)
    )
    op.create_index(
        "deliveries_by_provider_id",
        "deliveries",
        ["provider_message_id"],
        unique=False,
        postgresql_where=sa.text("provider_message_id IS NOT NULL"),
    )
    op.add_column("tenants", sa.Column("external_id", sa.Text(), nullable=True))
    op.add_column(
        "tenants",
        sa.Column("suspended", sa.Boolean(), server_default=sa.text("false"), nullable=False),
    )
    op.create_unique_constraint(op.f("tenants_external_id_key"), "tenants", ["external_id"])
    op.add_column("users", sa.Column("guest_name", sa.Text(), nullable=True))
    op.add_column("users", sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True))
    op.alter_column("users", "email", existing_type=sa.TEXT(), nullable=True)
    op.alter_column("users", "password_hash", existing_type=sa.TEXT(), nullable=True)
    _keep_tallies()


def _keep_tallies() -> None:
    """See app/models/tallies.py."""
    op.execute(_append_changes(("deliveries", 1)))
    for event, tables in {
        "INSERT": [("new", 1)],
        "UPDATE": [("new", 1), ("old", -1)],
        "DELETE": [("old", -1)],
    }.items():
        name = f"tally_{event.lower()}"
        statement = _append_changes(*((f"{table}_rows", sign) for table, sign in tables))
        referencing = " ".join(f"{table} TABLE AS {table}_rows" for table, _ in tables)
        op.execute(
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {statement}; RETURN NULL; END $$"
        )
        op.execute(
            f"CREATE TRIGGER {name} AFTER {event} ON deliveries REFERENCING {referencing} "
            f"FOR EACH STATEMENT EXECUTE FUNCTION {name}()"
        )
    for table in ("tally_changes", "run_items"):
        op.execute(f"ALTER TABLE {table} SET (vacuum_truncate = off)")


def _append_changes(*signed_tables: tuple[str, int]) -> str:
    rows = " UNION ALL ".join(
        f"SELECT tenant_id, channel_id, status, last_error, updated_at, {sign} AS sign FROM {table}"
        for table, sign in signed_tables
    )
    return f"""
        INSERT INTO tally_changes (tenant_id, channel_id, state, hour, count)
        SELECT tenant_id, channel_id,
               CASE WHEN status NOT IN ('pending', 'sending') THEN status
                    WHEN last_error IS NULL THEN 'waiting' ELSE 'retrying' END,
               CASE WHEN status IN ('pending', 'sending') THEN 'epoch'
                    ELSE date_bin('1 hour', updated_at, 'epoch') END,
               sum(sign)
        FROM ({rows}) changed GROUP BY 1, 2, 3, 4 HAVING sum(sign) <> 0
    """
