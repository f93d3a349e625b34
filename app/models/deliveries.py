"""One message to one channel: its state, its tries, and the job that says a try is owed."""

from datetime import datetime
from enum import IntEnum, StrEnum

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from app.database import Base
from app.models.columns import Key, Now, Zero, belongs_to, id_column, partial_index


class Status(StrEnum):
    PENDING = "pending"
    SENDING = "sending"
    SENT = "sent"
    DELIVERED = "delivered"
    FAILED = "failed"
    DISMISSED = "dismissed"


class Lane(IntEnum):
    FRESH = 0
    REPLAY = 1


def _list_index(name: str, *columns: str) -> sa.Index:
    # `sending` rows are few and short-lived. One small index serves them, which spares every
    # claim four index writes.
    return partial_index(name, *columns, "status", "updated_at", "id", where="status <> 'sending'")


class Delivery(Base):
    __tablename__ = "deliveries"
    __table_args__ = (
        sa.UniqueConstraint("message_id", "channel_id"),
        sa.CheckConstraint(f"status IN {tuple(map(str, Status))}", name="status"),
        sa.CheckConstraint(
            "(cause IS NOT NULL) = (status IN ('failed', 'dismissed'))", name="cause"
        ),
        _list_index("deliveries_by_status"),
        _list_index("deliveries_by_tenant", "tenant_id"),
        _list_index("deliveries_by_channel", "channel_id"),
        _list_index("deliveries_by_type", "type"),
        partial_index(
            "deliveries_by_provider_id",
            "provider_message_id",
            where="provider_message_id IS NOT NULL",
        ),
        partial_index("deliveries_sending", "updated_at", "id", where="status = 'sending'"),
        partial_index(
            "deliveries_by_cause", "cause", "status", "updated_at", "id", where="cause IS NOT NULL"
        ),
    )

    id: Mapped[str] = id_column("dlv")
    tenant_id: Mapped[Key]
    message_id: Mapped[str] = belongs_to("messages")
    channel_id: Mapped[Key]
    # The message's type, repeated here so that an index can serve the filter.
    type: Mapped[Key]
    status: Mapped[Key] = mapped_column(server_default=Status.PENDING.value)
    cause: Mapped[Key | None]
    last_error: Mapped[str | None]
    # Tries since the last replay, and how many of them failed through our own fault.
    attempts: Mapped[Zero]
    faults: Mapped[Zero]
    retry_count: Mapped[Zero]
    retried_by: Mapped[str | None]
    retried_at: Mapped[datetime | None]
    provider_message_id: Mapped[Key | None]
    sent_at: Mapped[datetime | None]
    expires_at: Mapped[datetime | None]
    # The same for all that one action dismissed, so that exactly those can be restored.
    dismissed_at: Mapped[datetime | None]
    created_at: Mapped[Now]
    updated_at: Mapped[Now]


class Attempt(Base):
    """Opened before the send and closed with its outcome, so a crash leaves a trace."""

    __tablename__ = "attempts"

    delivery_id: Mapped[str] = belongs_to("deliveries", primary_key=True)
    retry_count: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    started_at: Mapped[Now]
    outcome: Mapped[str | None]
    cause: Mapped[str | None]
    error: Mapped[str | None]
    status_code: Mapped[int | None]
    duration_ms: Mapped[int | None]
    reply: Mapped[bytes | None]


class Job(Base):
    """The outbox. Waiting, then handed to RQ under a token, then leased to a worker."""

    __tablename__ = "jobs"
    __table_args__ = (
        partial_index(
            "jobs_waiting", "channel_id", "lane", "due_at", "delivery_id", where="handed_at IS NULL"
        ),
        partial_index("jobs_in_flight", "channel_id", where="handed_at IS NOT NULL"),
    )

    delivery_id: Mapped[str] = belongs_to("deliveries", primary_key=True)
    channel_id: Mapped[Key]
    lane: Mapped[int] = mapped_column(sa.SmallInteger)
    due_at: Mapped[Now]
    handed_at: Mapped[datetime | None]
    # The dispatch token until the job is claimed, the lease from then on. Neither this nor
    # `leased_at` is indexed, so that a claim writes to no index.
    token: Mapped[Key | None]
    leased_at: Mapped[datetime | None]
