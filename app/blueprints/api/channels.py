from typing import Any

from flask import Response, g

from app.blueprints.api.wire import blueprint, body, fields, page_reply, query, reply
from app.blueprints.urls import public_url
from app.channels import ADAPTERS
from app.models import Channel
from app.services import channel_config, channels, receipts, redaction, rehearsal, vault


@blueprint.post("/channels")
def create_channel() -> Response:
    channel = channels.create_channel(g.actor, body(channels.NewChannel))
    signing_keys = vault.destination_of(channel).signing_keys
    secret = {"secret": signing_keys[0].secret} if signing_keys else {}
    return reply(_present(channel) | secret, 201)


@blueprint.get("/channels")
def list_channels() -> Response:
    _, paging = query()
    return page_reply(channels.list_channels(g.actor, paging), _present)


@blueprint.get("/channels/<id:channel_id>")
def get_channel(channel_id: str) -> Response:
    return reply(_present(channels.get_live_channel(g.actor, channel_id)))


@blueprint.patch("/channels/<id:channel_id>")
def update_channel(channel_id: str) -> Response:
    channel, _ = channels.update_channel(g.actor, channel_id, body(channels.ChannelChanges))
    return reply(_present(channel))


@blueprint.delete("/channels/<id:channel_id>")
def delete_channel(channel_id: str) -> Response:
    channels.delete_channel(g.actor, channel_id)
    return Response(status=204)


@blueprint.post("/channels/<id:channel_id>/rotate-secret")
def rotate_secret(channel_id: str) -> Response:
    return reply({"secret": channels.rotate_secret(g.actor, channel_id)})


@blueprint.post("/channels/<id:channel_id>/test")
def test_channel(channel_id: str) -> Response:
    outcome = rehearsal.send_test(g.actor, channel_id, body(rehearsal.Test))
    text = redaction.reply_text(outcome.reply) if outcome.reply else None
    result = fields(outcome, "cause error status_code duration_ms")
    return reply({"ok": outcome.cause is None, **result, "reply": text})


def _present(channel: Channel) -> dict[str, Any]:
    return fields(
        channel,
        "id tenant_id name topics active paused locked retry_schedule max_in_flight "
        "resend_unknown fallback_channel_id fallback_after_seconds fallback_only "
        "min_severity send_duplicates block_types block_titles created_at",
    ) | {
        "kind": ADAPTERS[channel.adapter].kind,
        "config": channel_config.public_config(channel),
        "receipt_url": receipts.url_for_channel(channel, public_url()),
    }
