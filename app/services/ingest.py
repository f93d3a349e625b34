"""Accepting messages. One statement commits them with their deliveries and jobs."""

import hashlib
from collections.abc import Sequence

import msgspec
import psycopg
import sqlalchemy as sa

from app.database import as_json, hot_connection, run, run_alone
from app.errors import Conflict, Invalid
from app.ids import new_id
from app.models import Lane
from app.services import rate_limits, wakeups
from app.services.incoming import NewMessage, check_limits
from app.services.keys import Sender, suspended
from app.services.routing import router_at

MAX_DELIVERIES_PER_REQUEST = 100_000

# Payloads travel as one binary value, which each message slices by position.
_STORE = f"""
WITH remembered AS (
    INSERT INTO idempotency_keys (source_id, key, request_hash, reply)
    SELECT %(source)s::text, %(key)s::text, %(hash)s::bytea, %(reply)s::bytea
    WHERE %(key)s::text IS NOT NULL
), stored AS (
    INSERT INTO messages (
        id, tenant_id, source_id, routing_version, idempotency_key, type, data, title, body,
        severity, recipient, named_channels, correlation_id, dedupe_key, expires_at
    )
    SELECT id, %(tenant)s::text, %(source)s::text, %(version)s::int, %(key)s::text, type,
           nullif(substring(%(payloads)s::bytea FROM data_at + 1 FOR data_length), ''), title, body,
           severity, recipient, named_channels, correlation_id, dedupe_key, expires_at
    FROM json_to_recordset(%(messages)s::json) AS m(
        id text, type text, data_at int, data_length int, title text, body text, severity text,
        recipient jsonb, named_channels jsonb, correlation_id text, dedupe_key text,
        expires_at timestamptz
    )
), owed AS (
    INSERT INTO deliveries (id, tenant_id, message_id, channel_id, type, expires_at)
    SELECT id, %(tenant)s::text, message_id, channel_id, type, expires_at
    FROM json_to_recordset(%(deliveries)s::json)
        AS d(id text, message_id text, channel_id text, type text, expires_at timestamptz)
    RETURNING id, channel_id
)
INSERT INTO jobs (delivery_id, channel_id, lane) SELECT id, channel_id, {Lane.FRESH:d} FROM owed
"""

_REMEMBERED = """
SELECT request_hash, reply FROM idempotency_keys WHERE source_id = %(source)s AND key = %(key)s
"""


class Routed(msgspec.Struct):
    id: str
    channel_id: str


class Accepted(msgspec.Struct):
    id: str
    duplicate: bool
    dedupe_count: int
    deliveries: list[Routed]


def accept(
    sender: Sender,
    messages: Sequence[NewMessage],
    idempotency_key: str | None = None,
    *,
    batch: bool = False,
) -> list[Accepted]:
    """Store all of the messages or none. A repeat under one key gets the first reply again."""
    if sender.suspended:
        raise suspended()
    request_hash = None
    if idempotency_key is not None:
        request = msgspec.json.encode(messages, order="deterministic")
        request_hash = hashlib.sha256(request).digest()
        if earlier := _earlier_reply(sender, idempotency_key, request_hash):
            return earlier

    routes = _route(sender, messages, batch)
    rate_limits.admit(sender, len(messages))
    try:
        with hot_connection() as connection:
            accepted = store(connection, sender, messages, routes, idempotency_key, request_hash)
    except sa.exc.IntegrityError as error:
        # A concurrent request under the same key committed first.
        lost_race = isinstance(error.orig, psycopg.errors.UniqueViolation)
        if lost_race and (earlier := _earlier_reply(sender, idempotency_key, request_hash)):
            return earlier
        raise
    wakeups.wake_sweeper()
    return accepted


def _route(sender: Sender, messages: Sequence[NewMessage], batch: bool) -> list[Sequence[str]]:
    router, routes = router_at(sender.tenant_id, sender.routing_version), []
    for position, message in enumerate(messages):
        path = f"messages[{position}]." if batch else ""
        check_limits(message, path)
        try:
            routes.append(router.route(message.type, message.to, message.channels))
        except Invalid as error:
            field = f"{path}channels"
            raise Invalid(f"{field}: {error}", field=field, code=error.code) from None
    if (total := sum(map(len, routes))) > MAX_DELIVERIES_PER_REQUEST:
        raise Invalid(
            f"This request would make {total:,} deliveries; the limit is "
            f"{MAX_DELIVERIES_PER_REQUEST:,}. Send smaller batches.",
            code="too_many_deliveries",
        )
    return routes


def store(
    connection: sa.Connection,
    sender: Sender,
    messages: Sequence[NewMessage],
    routes: Sequence[Sequence[str]],
    idempotency_key: str | None = None,
    request_hash: bytes | None = None,
) -> list[Accepted]:
    """`routes` has each message's channel ids."""
    accepted = [
        Accepted(new_id("msg"), False, 1, [Routed(new_id("dlv"), id) for id in channel_ids])
        for channel_ids in routes
    ]
    message_rows, delivery_rows, offset = [], [], 0
    for message, result in zip(messages, accepted, strict=True):
        shared = {"type": message.type, "expires_at": message.expires_at}
        message_rows.append(
            {
                **shared,
                "id": result.id,
                "data_at": offset,
                "data_length": len(message.data),
                "title": message.title,
                "body": message.body,
                "severity": message.severity,
                "recipient": message.to or None,
                "named_channels": message.channels,
                "correlation_id": message.correlation_id,
                "dedupe_key": message.dedupe_key,
            }
        )
        delivery_rows += [
            {**shared, "id": routed.id, "message_id": result.id, "channel_id": routed.channel_id}
            for routed in result.deliveries
        ]
        offset += len(message.data)
    run(
        connection,
        _STORE,
        tenant=sender.tenant_id,
        source=sender.source_id,
        version=sender.routing_version,
        key=idempotency_key,
        hash=request_hash,
        reply=request_hash and msgspec.json.encode(accepted),
        payloads=b"".join([message.data for message in messages]),
        messages=as_json(message_rows),
        deliveries=as_json(delivery_rows),
    )
    return accepted


def _earlier_reply(
    sender: Sender, key: str | None, request_hash: bytes | None
) -> list[Accepted] | None:
    for earlier in run_alone(_REMEMBERED, source=sender.source_id, key=key):
        if earlier.request_hash != request_hash:
            raise Conflict(
                "This Idempotency-Key was already used with a different body.",
                code="idempotency_conflict",
            )
        return msgspec.json.decode(earlier.reply, type=list[Accepted])
    return None
