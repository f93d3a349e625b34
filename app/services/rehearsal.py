"""Requests outside the pipeline: a test of a channel, and a delivery as a curl command."""

import asyncio
import shlex
import threading

import msgspec

from app.channels import ADAPTERS
from app.channels.contract import Outgoing
from app.channels.http import Http
from app.channels.outcome import Outcome
from app.database import database_now, db
from app.errors import RateLimited
from app.ids import new_id
from app.models import Channel, Message
from app.services import audit, channels, sending, vault
from app.services.actors import Actor, Permission
from app.services.redaction import scrub
from app.settings import current_settings

TEST_TYPE = "restante.test"

# A test holds a web thread until the receiver answers, so only a few may run at once.
_tests = threading.BoundedSemaphore(2)


def send_test(actor: Actor, channel_id: str) -> Outcome:
    """One try, now, even on a paused or inactive channel. It makes no delivery."""
    actor.require(Permission.MANAGE_CHANNELS)
    channel, settings = channels.get_live_channel(actor, channel_id), current_settings()
    message = Outgoing(
        new_id("dlv"), TEST_TYPE, database_now(), b'{"test":true}', "Test", "A test from Restante."
    )

    async def send() -> Outcome:
        http = Http(settings)
        try:
            return await sending.try_once(
                http, settings.secret_key, channel.kind, channel.sealed, message
            )
        finally:
            await http.close()

    if not _tests.acquire(blocking=False):
        raise RateLimited("Other tests are under way. Try again in a moment.", retry_after=5)
    try:
        audit.add(actor, "test", "channel", channel.id, channel.tenant_id)
        db.session.commit()
        return asyncio.run(send())
    finally:
        _tests.release()


def as_curl(channel: Channel, message: Message, delivery_id: str) -> str:
    """The request that would be made now, with the channel's own secrets left out."""
    adapter, destination = ADAPTERS[channel.kind], vault.destination_of(channel)
    fields = {f.name: getattr(message, f.name) for f in msgspec.structs.fields(Outgoing)[1:]}
    request = adapter.request(destination, Outgoing(delivery_id, **fields))
    secrets = adapter.secrets(destination)
    lines = [f"curl --globoff {shlex.quote(scrub(request.url.encode(), secrets).decode())}"]
    for name, value in request.headers.items():
        shown = "[enter the value]" if value in secrets else value
        lines.append(f"-H {shlex.quote(f'{name}: {shown}')}")
    return " \\\n  ".join([*lines, f"--data-raw {shlex.quote(request.body.decode())}"])
