from typing import Any

from flask import Response, g

from app.blueprints.api.wire import blueprint, body, fields, page_reply, query, reply
from app.models import Channel
from app.services import channels, vault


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
    return reply(_present(channels.get_channel(g.actor, channel_id)))


@blueprint.patch("/channels/<id:channel_id>")
def update_channel(channel_id: str) -> Response:
    changes = body(channels.ChannelChanges)
    return reply(_present(channels.update_channel(g.actor, channel_id, changes)))


def _present(channel: Channel) -> dict[str, Any]:
    return fields(
        channel, "id tenant_id name kind topics active retry_schedule max_in_flight created_at"
    ) | {"config": channels.public_config(channel)}
