"""All that happened to a message and its deliveries, in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from app.database import db
from app.models import Attempt, AuditEntry, Event, Message
from app.services.deliveries import Listed


@dataclass(frozen=True)
class Moment:
    at: datetime
    # `accepted`, `attempt`, `dead_letter`, `action` or `next_try`.
    kind: str
    row: Listed | None = None
    record: Attempt | AuditEntry | Event | None = None


def timeline(message: Message, rows: Sequence[Listed]) -> list[Moment]:
    by_id = {row.delivery.id: row for row in rows}
    attempts = db.session.scalars(sa.select(Attempt).where(Attempt.delivery_id.in_(by_id)))
    actions = db.session.scalars(
        sa.select(AuditEntry).where(AuditEntry.resource_id.in_([message.id, *by_id]))
    )
    failures = db.session.scalars(
        sa.select(Event).where(Event.delivery_id.in_(by_id), Event.type == "delivery.failed")
    )
    past = [
        Moment(message.created_at, "accepted"),
        *(Moment(it.started_at, "attempt", by_id[it.delivery_id], it) for it in attempts),
        *(Moment(it.created_at, "action", by_id.get(it.resource_id), it) for it in actions),
        *(Moment(it.created_at, "dead_letter", by_id[it.delivery_id], it) for it in failures),
    ]
    coming = [Moment(row.next_try_at, "next_try", row) for row in rows if row.next_try_at]
    return [*sorted(past, key=lambda it: it.at), *sorted(coming, key=lambda it: it.at)]
