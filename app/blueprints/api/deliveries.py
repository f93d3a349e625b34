from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from flask import Response, g
from msgspec import Meta

from app.blueprints.api.wire import blueprint, body, fields, page_reply, query, reply
from app.errors import Invalid
from app.models import Attempt
from app.services import channels, deliveries, redaction, replay, triage
from app.services.actors import Permission
from app.services.filters import DeliveryFilter, parse_filter
from app.settings import current_settings
from app.validation import Input, Label, Line

_FILTERS = ("status", "channel_id", "cause", "type", "from", "to", "q")
_ACTION = f"<any({', '.join(triage.ACTIONS)}):action>"


class Reasoned(Input):
    reason: Line | None = None


class Selection(Reasoned):
    """The list's filters, as the body of a bulk action."""

    status: Label | None = None
    channel_id: Label | None = None
    cause: Label | None = None
    type: Label | None = None
    since: Label | None = msgspec.field(default=None, name="from")
    to: Label | None = None
    q: Label | None = None
    all: bool = False
    include_possible_duplicates: bool = False

    def filter(self, channel_id: str | None = None) -> DeliveryFilter:
        g.actor.require(Permission.REPLAY)
        where = _filter(msgspec.to_builtins(self))
        if channel_id:
            channel = channels.get_channel(g.actor, channel_id)
            if where.channel_id not in (None, channel.id):
                raise Invalid("channel_id: The URL names another channel.", field="channel_id")
            where = replace(where, channel_id=channel.id)
        if not (where.narrows or self.all):
            raise Invalid('Give a filter, or "all": true to take everything.', field="all")
        return replace(where, include_possible_duplicates=self.include_possible_duplicates)


class BulkRetry(Selection):
    limit: Annotated[int, Meta(ge=1)] | None = None


def _filter(values: Mapping[str, str]) -> DeliveryFilter:
    return parse_filter(g.actor, {**values, "channel": values.get("channel_id")})


@blueprint.get("/deliveries")
def list_deliveries() -> Response:
    values, paging = query(*_FILTERS)
    return page_reply(deliveries.list_deliveries(g.actor, _filter(values), paging), _present)


@blueprint.get("/deliveries/<id:delivery_id>")
def get_delivery(delivery_id: str) -> Response:
    listed = deliveries.get_delivery(g.actor, delivery_id)
    history = [_present_attempt(each) for each in deliveries.attempts_of(listed.delivery)]
    return reply(_present(listed) | {"history": history})


@blueprint.post("/deliveries/<id:delivery_id>/retry")
def retry_delivery(delivery_id: str) -> Response:
    replay.replay_one(g.actor, delivery_id, body(Reasoned).reason)
    return reply(_present(deliveries.get_delivery(g.actor, delivery_id)), 202)


@blueprint.post("/deliveries/retry")
@blueprint.post("/channels/<id:channel_id>/deliveries/retry")
def retry_deliveries(channel_id: str | None = None) -> Response:
    asked, cap = body(BulkRetry), current_settings().bulk_retry_limit
    limit = min(asked.limit or cap, cap)
    result = replay.replay_matching(g.actor, asked.filter(channel_id), limit, asked.reason)
    return reply(result.summary() | {"to": result.until}, 202)


@blueprint.post(f"/deliveries/<id:delivery_id>/{_ACTION}")
def act_on_delivery(delivery_id: str, action: str) -> Response:
    triage.apply_to_one(g.actor, triage.ACTIONS[action], delivery_id, body(Reasoned).reason)
    return reply(_present(deliveries.get_delivery(g.actor, delivery_id)))


@blueprint.post(f"/deliveries/{_ACTION}")
def act_on_deliveries(action: str) -> Response:
    asked = body(Selection)
    done = triage.apply_to_matching(g.actor, triage.ACTIONS[action], asked.filter(), asked.reason)
    return reply({"changed": done.count})


def _present(listed: deliveries.Listed) -> dict[str, Any]:
    return fields(
        listed.delivery,
        "id tenant_id message_id channel_id type status cause last_error attempts retry_count "
        "retried_by retried_at provider_message_id sent_at fallback_due_at fallback_id "
        "created_at updated_at",
    ) | {"next_attempt_at": listed.next_try_at, "payload_preview": listed.preview}


def _present_attempt(attempt: Attempt) -> dict[str, Any]:
    return fields(
        attempt,
        "number retry_count started_at recovery outcome cause error status_code duration_ms",
    ) | {"reply": redaction.reply_text(attempt.reply) if attempt.reply else None}
