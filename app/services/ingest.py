"""Accepting messages, by whatever way they come. They commit with their deliveries and jobs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import psycopg
import sqlalchemy as sa
import structlog

from app.database import as_json, db, hot_connection, run, run_alone
from app.errors import Conflict, Invalid
from app.ids import new_id
from app.models import Lane
from app.services import admission, bursts, wakeups
from app.services.incoming import NewMessage, check_limits
from app.services.keys import Sender, suspended
from app.services.routing import Envelope, router_at
from app.settings import current_settings

log = structlog.get_logger()

MAX_DELIVERIES_PER_REQUEST = 100_000

_COUNT = """
INSERT INTO ingest_counts
SELECT %(tenant)s::text, %(source)s::text, %(transport)s::text, c[1], c[2], c[3], c[4], c[5], c[6]
FROM (SELECT %(counts)s::text::bigint[] AS c) counts
"""

# Payloads travel as one binary value, which each message slices by position.
_STORE = f"""
WITH counted AS ({_COUNT}), remembered AS (
    INSERT INTO idempotency_keys (source_id, key, request_hash, reply)
    SELECT %(source)s::text, %(key)s::text, %(hash)s::bytea, %(reply)s::bytea
    WHERE %(key)s::text IS NOT NULL
), stored AS (
    INSERT INTO messages (
        id, tenant_id, source_id, routing_version, idempotency_key, type, data, title, body,
        severity, recipient, named_channels, correlation_id, dedupe_key, dedupe_count, collapsed,
        expires_at
    )
    SELECT id, %(tenant)s::text, %(source)s::text, %(version)s::int, %(key)s::text, type,
           nullif(substring(%(payloads)s::bytea FROM data_at + 1 FOR data_length), ''), title, body,
           severity, recipient, named_channels, correlation_id, dedupe_key, dedupe_count, collapsed,
           expires_at
    FROM json_to_recordset(%(messages)s::json) AS m(
        id text, type text, data_at int, data_length int, title text, body text, severity text,
        recipient jsonb, named_channels jsonb, correlation_id text, dedupe_key text,
        dedupe_count int, collapsed bool, expires_at timestamptz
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


@dataclass
class Intake:
    """One request's messages on their way in."""

    sender: Sender
    messages: Sequence[NewMessage]
    transport: str
    idempotency_key: str | None = None
    request_hash: bytes | None = None
    burst_ids: Sequence[str | None] = ()
    # Redis was away, so there was no dedupe and no limit.
    unchecked: bool = False


def accept(
    sender: Sender,
    messages: Sequence[NewMessage],
    idempotency_key: str | None = None,
    *,
    batch: bool = False,
    transport: str = "http",
) -> list[Accepted]:
    """Store all of the messages or none. A repeat under one key gets the first reply again."""
    if sender.suspended:
        raise suspended()
    intake = Intake(sender, messages, transport, idempotency_key)
    if idempotency_key is not None:
        request = msgspec.json.encode(messages, order="deterministic")
        intake.request_hash = hashlib.sha256(request).digest()
        if earlier := _earlier_reply(intake):
            return earlier
    _check(intake, batch)
    _admit(intake)
    try:
        # Counting a burst and storing its messages are two statements, and so need a transaction.
        with db.engine.begin() if any(intake.burst_ids) else hot_connection() as connection:
            accepted = store(connection, intake)
    except sa.exc.IntegrityError as error:
        # A concurrent request under the same key committed first.
        lost_race = isinstance(error.orig, psycopg.errors.UniqueViolation)
        if lost_race and (earlier := _earlier_reply(intake)):
            return earlier
        raise
    wakeups.wake_sweeper()
    if current_settings().log_level == "debug":
        for message, stored in zip(messages, accepted, strict=True):
            about = {"tenant": sender.tenant_id, "correlation_id": message.correlation_id}
            log.debug("message_accepted", message=stored.id, **about)
    return accepted


def store(connection: sa.Connection, intake: Intake) -> list[Accepted]:
    sender, messages = intake.sender, intake.messages
    ids, places = [new_id("msg") for _ in messages], [1] * len(messages)
    if any(intake.burst_ids):
        places = bursts.count(connection, sender, messages, ids, intake.burst_ids)
    router = router_at(sender.tenant_id, sender.routing_version)
    accepted, message_rows, delivery_rows, offset = [], [], [], 0
    for message, id, place in zip(messages, ids, places, strict=True):
        collapsed = place > 1 and sender.collapse_interval is not None
        channel_ids = () if collapsed else router.route(Envelope.of_new(message, place))
        routed = [Routed(new_id("dlv"), channel_id) for channel_id in channel_ids]
        accepted.append(Accepted(id, place > 1, place, routed))
        shared = {"type": message.type, "expires_at": message.expires_at}
        message_rows.append(
            {
                **shared,
                "id": id,
                "data_at": offset,
                "data_length": len(message.data),
                "title": message.title,
                "body": message.body,
                "severity": message.severity,
                "recipient": message.to or None,
                "named_channels": message.channels,
                "correlation_id": message.correlation_id,
                "dedupe_key": message.dedupe_key,
                "dedupe_count": place,
                "collapsed": collapsed,
            }
        )
        delivery_rows += [
            {**shared, "id": it.id, "message_id": id, "channel_id": it.channel_id} for it in routed
        ]
        offset += len(message.data)
    new = places.count(1)
    unchecked = len(places) * intake.unchecked
    run(
        connection,
        _STORE,
        **_counts(intake, new, len(places) - new, unchecked, 0, 0, max(places, default=0)),
        version=sender.routing_version,
        key=intake.idempotency_key,
        hash=intake.request_hash,
        reply=intake.request_hash and msgspec.json.encode(accepted),
        payloads=b"".join([message.data for message in messages]),
        messages=as_json(message_rows),
        deliveries=as_json(delivery_rows),
    )
    return accepted


def _check(intake: Intake, batch: bool) -> None:
    router, deliveries = router_at(intake.sender.tenant_id, intake.sender.routing_version), 0
    for position, message in enumerate(intake.messages):
        path = f"messages[{position}]." if batch else ""
        check_limits(message, path)
        try:
            deliveries += len(router.route(Envelope.of_new(message, 1)))
        except Invalid as error:
            field = f"{path}channels"
            raise Invalid(f"{field}: {error}", field=field, code=error.code) from None
    if deliveries > MAX_DELIVERIES_PER_REQUEST:
        raise Invalid(
            f"This request would make {deliveries:,} deliveries; the limit is "
            f"{MAX_DELIVERIES_PER_REQUEST:,}. Send smaller batches.",
            code="too_many_deliveries",
        )


def _admit(intake: Intake) -> None:
    try:
        burst_ids = admission.admit(intake.sender, intake.messages)
    except admission.Limited as refusal:
        by_scope = [len(intake.messages) * (refusal.scope == it) for it in ("source", "tenant")]
        run_alone(_COUNT, **_counts(intake, 0, 0, 0, *by_scope, 0))
        raise
    intake.burst_ids, intake.unchecked = burst_ids or (), burst_ids is None


def _counts(intake: Intake, *counts: int) -> dict[str, str]:
    """`counts` are in the order of the columns of `ingest_counts`."""
    return {
        "tenant": intake.sender.tenant_id,
        "source": intake.sender.source_id,
        "transport": intake.transport,
        "counts": "{" + ",".join(map(str, counts)) + "}",
    }


def _earlier_reply(intake: Intake) -> list[Accepted] | None:
    for earlier in run_alone(
        _REMEMBERED, source=intake.sender.source_id, key=intake.idempotency_key
    ):
        if earlier.request_hash != intake.request_hash:
            raise Conflict(
                "This Idempotency-Key was already used with a different body.",
                code="idempotency_conflict",
            )
        return msgspec.json.decode(earlier.reply, type=list[Accepted])
    return None
