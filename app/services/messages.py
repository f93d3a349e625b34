"""Reading messages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, tzinfo

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from app.database import db
from app.models import Delivery, Message
from app.services import routing, tenants
from app.services.actors import Actor, Permission, get_owned
from app.services.filters import filled, parse_period
from app.services.paging import Page, Paging, paginate

_EXACT = ("type", "dedupe_key", "idempotency_key", "correlation_id")
FILTER_NAMES = ("tenant", "from", "to", "recipient", *_EXACT)

# Spelled as in the index that serves it.
_ADDRESSES = sa.func.jsonb_path_query_array(
    Message.recipient, sa.literal_column("'$.*'::jsonpath"), type_=JSONB
)


def list_messages(
    actor: Actor, values: Mapping[str, str | None], paging: Paging, zone: tzinfo = UTC
) -> Page[Message]:
    actor.require(Permission.READ)
    given = filled(values, FILTER_NAMES)
    query = sa.select(Message).where(
        actor.owns(Message.tenant_id),
        *(getattr(Message, name) == given[name] for name in _EXACT if name in given),
    )
    if "tenant" in given:
        query = query.where(Message.tenant_id == tenants.find_tenant(actor, given["tenant"]).id)
    if "recipient" in given:
        query = query.where(_sent_to(given["recipient"]))
    since, until = parse_period(given, zone)
    if since:
        query = query.where(Message.created_at >= since)
    if until:
        query = query.where(Message.created_at <= until)
    return paginate(query, paging, Message.created_at, Message.id)


def get_message(actor: Actor, message_id: str) -> Message:
    return get_owned(actor, Message, message_id, "message")


def deliveries_of(messages: Sequence[Message]) -> Mapping[str, list[Delivery]]:
    query = sa.select(Delivery).where(Delivery.message_id.in_([each.id for each in messages]))
    found = defaultdict(list)
    for delivery in db.session.scalars(query.order_by(Delivery.id)):
        found[delivery.message_id].append(delivery)
    return found


def skipped_channels(message: Message) -> list[tuple[routing.Candidate, routing.Skip]]:
    """The channels that existed when the message came and did not get it, and why."""
    router = routing.router_at(message.tenant_id, message.routing_version)
    return router.skipped(message.type, message.recipient, message.named_channels)


def _sent_to(address: str) -> sa.ColumnElement[bool]:
    return Message.recipient.is_not(None) & _ADDRESSES.contains([address])
