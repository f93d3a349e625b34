"""Runs migrations inside the Flask app, one process at a time."""

import sqlalchemy as sa
from alembic import context

from app.cli.common import one_line_errors
from app.database import Lock, db

with one_line_errors(), db.engine.begin() as connection:
    # Nodes that start together queue here, and all but the first find nothing left to do.
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(int(Lock.MIGRATION))))
    context.configure(connection=connection, target_metadata=db.metadata)
    context.run_migrations()
