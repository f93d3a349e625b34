"""Messages that come one by one over a connection, each answered after its commit."""

from typing import Any

import msgspec

from app.database import UNAVAILABLE
from app.errors import Overloaded, Refusal
from app.services import ingest, keys
from app.services.incoming import NewMessage
from app.validation import Label, decode


class Frame(NewMessage):
    # There are no headers to carry it.
    idempotency_key: Label | None = None


def answer(token: str, tenant: str | None, frame: bytes, transport: str) -> dict[str, Any]:
    """As the API would answer. The key is checked each time, since it may have been revoked."""
    try:
        try:
            sender = keys.sender_of(*keys.authenticate(token, tenant))
            message = decode(frame, Frame)
            [accepted] = ingest.accept(
                sender, [message], message.idempotency_key, transport=transport
            )
        except UNAVAILABLE:
            raise Overloaded(
                "The database is unavailable. Try again shortly.", retry_after=1
            ) from None
    except Refusal as refusal:
        return {"status": refusal.status, "error": refusal.describe()}
    return {"status": 202, **msgspec.to_builtins(accepted)}
