from collections.abc import Sequence
from typing import Any

import msgspec
from flask import Response, g

from app.blueprints.api.wire import blueprint, body, fields, header, page_reply, query, reply
from app.models import Delivery, Message
from app.services import cascade, ingest, messages, redaction
from app.services.actors import Permission
from app.services.incoming import NewBatch, NewMessage
from app.services.keys import Sender


def _sender() -> Sender:
    g.actor.require(Permission.SEND)
    g.actor.require_tenant()
    sender: Sender = g.sender
    return sender


@blueprint.post("/messages")
def send_message() -> Response:
    [accepted] = ingest.accept(_sender(), [body(NewMessage)], header("Idempotency-Key"))
    return reply(accepted, 202)


@blueprint.post("/messages/batch")
def send_batch() -> Response:
    key = header("Idempotency-Key")
    return reply(
        {"results": ingest.accept(_sender(), body(NewBatch).messages, key, batch=True)}, 202
    )


@blueprint.get("/messages")
def list_messages() -> Response:
    page = messages.list_messages(g.actor, *query(*messages.FILTER_NAMES))
    deliveries = messages.deliveries_of(page.items)
    return page_reply(page, lambda message: _present(message, deliveries[message.id]))


@blueprint.get("/messages/<id:message_id>")
def get_message(message_id: str) -> Response:
    message = messages.get_message(g.actor, message_id)
    data = redaction.redact_json(message.data.decode()) if message.data else "null"
    return reply(
        _present(message, messages.deliveries_of([message])[message.id])
        | {
            "title": message.title and redaction.redact_text(message.title),
            "body": message.body and redaction.redact_text(message.body),
            "data": msgspec.Raw(data),
            "skipped": [
                {"channel_id": channel.channel_id, "reason": reason}
                for channel, reason in messages.skipped_channels(message)
            ],
        }
    )


@blueprint.post("/messages/<id:message_id>/ack")
def acknowledge(message_id: str) -> Response:
    return reply(fields(cascade.acknowledge(g.actor, message_id), "id acknowledged_at"))


def _present(message: Message, deliveries: Sequence[Delivery]) -> dict[str, Any]:
    return fields(
        message,
        "id tenant_id source_id type severity correlation_id dedupe_key dedupe_count "
        "idempotency_key expires_at acknowledged_at created_at",
    ) | {
        "to": message.recipient,
        "channels": message.named_channels,
        "deliveries": [fields(each, "id channel_id status cause") for each in deliveries],
    }
