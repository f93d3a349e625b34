"""Makes messages of the events that a tenant's channels subscribe to."""

from itertools import groupby
from typing import Any

import msgspec
import sqlalchemy as sa

from app.database import db
from app.models import Delivery, Event, Message, Tenant
from app.services import ingest, routing, wakeups
from app.services.incoming import NewMessage
from app.services.keys import Sender
from app.services.sources import EVENT_SOURCE

BATCH_SIZE = 500


def forward_events() -> None:
    """Each message commits with its event's mark, so it is made exactly once."""
    due = sa.select(Event).where(Event.to_forward).order_by(Event.id).limit(BATCH_SIZE)
    while found := db.session.scalars(due.with_for_update(skip_locked=True)).all():
        query = (
            sa.select(Event, Delivery.message_id, Delivery.channel_id, Delivery.type)
            .join(Delivery, Delivery.id == Event.delivery_id)
            .join(Message, Message.id == Delivery.message_id)
            # Otherwise each event would cause the next, for ever.
            .where(Event.id.in_([event.id for event in found]), Message.source_id != EVENT_SOURCE)
            .order_by(Event.tenant_id, Event.id)
        )
        rows = db.session.execute(query).all()
        for tenant_id, group in groupby(rows, lambda row: row.Event.tenant_id):
            _forward(tenant_id, list(group))
        done = sa.update(Event).where(Event.id.in_([event.id for event in found]))
        db.session.execute(
            done.values(to_forward=False), execution_options={"synchronize_session": False}
        )
        db.session.commit()
        wakeups.wake_sweeper()
    db.session.commit()


def _forward(tenant_id: str, rows: list[Any]) -> None:
    version = db.session.get_one(Tenant, tenant_id, populate_existing=True).routing_version
    router = routing.router_at(tenant_id, version)
    subscribers = {type: router.subscribers(type) for type in {row.Event.type for row in rows}}
    messages = [_message(row, subscribers[row.Event.type]) for row in rows]
    sender = Sender(tenant_id, 0, EVENT_SOURCE, 0, version, False)
    ingest.store(db.session.connection(), ingest.Intake(sender, messages, "event"))


def _message(row: Any, channels: list[str]) -> NewMessage:
    event: Event = row.Event
    names = ("id", "delivery_id", "retry_count", "status", "cause", "created_at")
    data = {name: getattr(event, name) for name in names}
    data |= {"message_id": row.message_id, "message_type": row.type, "channel_id": row.channel_id}
    return NewMessage(
        type=event.type,
        data=msgspec.Raw(msgspec.json.encode(data)),
        title=f"{row.type}: {event.status}" + (f" ({event.cause})" if event.cause else ""),
        severity="error" if event.cause else "info",
        channels=channels,
        correlation_id=event.correlation_id,
    )
