"""Providers' receipts. These routes take no API key: each provider proves itself its own way."""

from flask import Blueprint, Response, request

from app.blueprints.api.wire import reply
from app.blueprints.urls import public_url
from app.channels.receipts import Callback
from app.services import receipts

blueprint = Blueprint("receipts", __name__)

MAX_BYTES = 4 * 1024 * 1024


@blueprint.route(receipts.path("<id:channel_id>"), methods=["GET", "POST"])
def receive(channel_id: str) -> Response:
    request.max_content_length = MAX_BYTES
    url = public_url() + request.full_path.removesuffix("?")
    headers = {name.lower(): value for name, value in request.headers.items()}
    callback = Callback(url, request.args, headers, request.get_data())
    if request.method == "POST":
        return reply({"receipts": receipts.receive(channel_id, callback)})
    return Response(receipts.handshake(channel_id, callback), mimetype="text/plain")
