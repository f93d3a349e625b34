"""Storms of duplicates, and counts of what ingest has seen."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from app.database import Base
from app.models.columns import BYTEWISE, Key, Now, partial_index


class Burst(Base):
    """Messages with one dedupe key, each within the window of the last."""

    __tablename__ = "bursts"
    __table_args__ = (
        partial_index("bursts_to_update", "update_due_at", where="update_due_at IS NOT NULL"),
        sa.Index("bursts_by_source", "source_id", "id"),
    )

    id: Mapped[Key] = mapped_column(primary_key=True)
    source_id: Mapped[Key]
    dedupe_key: Mapped[Key]
    count: Mapped[int]
    latest_message_id: Mapped[Key]
    last_seen_at: Mapped[Now]
    # When collapsing: when the burst last went out, and when its latest message is to.
    reported_at: Mapped[Now]
    update_due_at: Mapped[datetime | None]


# Appended to by each request, so that none contend, and folded by housekeeping.
ingest_counts = sa.Table(
    "ingest_counts",
    Base.metadata,
    *(
        sa.Column(name, BYTEWISE, nullable=False)
        for name in ("tenant_id", "source_id", "transport")
    ),
    *(
        sa.Column(name, sa.BigInteger, nullable=False)
        for name in ("new", "duplicate", "unchecked", "source_limited", "tenant_limited", "peak")
    ),
)
