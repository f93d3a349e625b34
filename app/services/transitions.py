"""The only module that writes a delivery's status.

    pending -> sending     claim, which turns a dispatch token into a lease
    sending -> pending     record, when another try is owed
    sending -> sent|failed record, with the terminal event
    pending -> failed      take_over and record, to cancel
    failed  -> pending     reset, for a replay
    failed <-> dismissed   set_dismissed

A live delivery belongs to whoever has locked its job, so jobs are always locked first. A dead
letter has no job, and belongs to whoever has locked its row. The statements reach rows by
`= ANY(ids)` and never by a join, so that stale statistics cannot spoil their plans.
"""

import secrets
import time
from collections.abc import Sequence
from datetime import datetime

import msgspec
import sqlalchemy as sa

from app.causes import Cause
from app.channels.contract import Outgoing
from app.channels.outcome import Outcome, Verdict
from app.database import as_array, as_json, run
from app.ids import new_id
from app.models import Lane, Status
from app.services.outbox import CHANNEL_IS_HELD
from app.services.retries import FAULT_LIMITS, next_delay

# Why a claimed delivery is not to be sent at all; NULL if it is.
_REFUSAL = f"""CASE
    WHEN NOT (SELECT active FROM channels WHERE id = channel_id) THEN '{Cause.CHANNEL_INACTIVE}'
    WHEN expires_at <= now() THEN '{Cause.EXPIRED}'
END"""

_CLAIM = f"""
WITH leased AS (
    UPDATE jobs SET token = %(lease)s, leased_at = now()
    WHERE delivery_id = ANY(%(ids)s::text[]) AND token = %(token)s
      AND NOT (SELECT {CHANNEL_IS_HELD} FROM channels c WHERE c.id = channel_id)
    RETURNING delivery_id
), started AS (
    UPDATE deliveries
    SET status = 'sending', updated_at = now(), attempts = attempts + ({_REFUSAL} IS NULL)::int
    WHERE id = ANY(ARRAY(SELECT delivery_id FROM leased))
    RETURNING id, tenant_id, message_id, channel_id, retry_count, attempts, faults,
              {_REFUSAL} AS refusal
), opened AS (
    INSERT INTO attempts (delivery_id, retry_count, number)
    SELECT id, retry_count, attempts FROM started WHERE refusal IS NULL
)
SELECT d.refusal, d.tenant_id, d.channel_id, d.attempts, d.faults,
       c.retry_schedule, c.kind, c.sealed,
       d.id, m.type, m.created_at, m.data, m.title, m.body, m.severity, m.recipient,
       m.correlation_id, m.dedupe_key, m.dedupe_count, m.expires_at
FROM started d,
     LATERAL (SELECT * FROM channels WHERE id = d.channel_id OFFSET 0) c,
     LATERAL (SELECT * FROM messages WHERE id = d.message_id OFFSET 0) m
"""

_EXPIRED_LEASES = """
SELECT delivery_id FROM jobs
WHERE handed_at IS NOT NULL AND leased_at < now() - make_interval(secs => %(older_than)s)
LIMIT %(limit)s FOR UPDATE SKIP LOCKED
"""

_TAKE_OVER = """
WITH taken AS (
    UPDATE jobs SET token = %(lease)s, leased_at = now(), handed_at = coalesce(handed_at, now())
    WHERE delivery_id = ANY(%(ids)s::text[])
    RETURNING delivery_id
)
SELECT id, tenant_id, channel_id, attempts, faults,
       (SELECT correlation_id FROM messages WHERE id = message_id)
FROM deliveries WHERE id = ANY(ARRAY(SELECT delivery_id FROM taken))
"""

# `results` is an object keyed by delivery id.
_RECORD = """
WITH finished AS (
    DELETE FROM jobs
    WHERE delivery_id = ANY(%(final)s::text[])
      AND token = %(results)s::jsonb -> delivery_id ->> 'lease'
    RETURNING delivery_id
), rescheduled AS (
    UPDATE jobs
    SET token = NULL, handed_at = NULL, leased_at = NULL, due_at = least(
        now() + make_interval(secs => (%(results)s::jsonb -> delivery_id -> 'delay')::float),
        (SELECT expires_at FROM deliveries WHERE id = delivery_id)
    )
    WHERE delivery_id = ANY(%(again)s::text[])
      AND token = %(results)s::jsonb -> delivery_id ->> 'lease'
    RETURNING delivery_id
), changed AS (
    UPDATE deliveries
    SET (status, cause, last_error, faults, provider_message_id, sent_at, updated_at) = (
        SELECT r.status, CASE WHEN r.status = 'failed' THEN r.cause END, r.error, r.faults,
               r.provider_id, CASE WHEN r.status = 'sent' THEN now() END, now()
        FROM jsonb_to_record(%(results)s::jsonb -> id)
            AS r(status text, cause text, error text, faults int, provider_id text)
    )
    WHERE id = ANY(ARRAY(SELECT * FROM finished UNION ALL SELECT * FROM rescheduled))
    RETURNING id, tenant_id, status, retry_count
), closed AS (
    UPDATE attempts
    SET (outcome, cause, error, status_code, duration_ms, reply) = (
        SELECT r.verdict, r.cause, r.error, r.status_code, r.duration_ms, decode(r.reply, 'base64')
        FROM jsonb_to_record(%(results)s::jsonb -> delivery_id)
            AS r(verdict text, cause text, error text, status_code int, duration_ms int, reply text)
    )
    WHERE delivery_id = ANY(ARRAY(SELECT id FROM changed)) AND outcome IS NULL
), reported AS (
    INSERT INTO events (id, tenant_id, type, delivery_id, retry_count, correlation_id)
    SELECT %(results)s::jsonb -> id ->> 'event_id', tenant_id, 'delivery.' || status, id,
           retry_count, %(results)s::jsonb -> id ->> 'correlation_id'
    FROM changed WHERE status <> 'pending'
)
SELECT count(*) FROM changed
"""

_RESET = f"""
WITH reset AS (
    UPDATE deliveries
    SET status = 'pending', attempts = 0, faults = 0, cause = NULL, last_error = NULL,
        sent_at = NULL, provider_message_id = NULL, retry_count = retry_count + 1,
        retried_by = %(actor)s, retried_at = now(), updated_at = now(),
        expires_at = CASE WHEN expires_at > now() THEN expires_at END
    WHERE id = ANY(%(ids)s::text[]) AND status = 'failed'
    RETURNING id, channel_id
)
INSERT INTO jobs (delivery_id, channel_id, lane) SELECT id, channel_id, {Lane.REPLAY:d} FROM reset
RETURNING delivery_id
"""

# `updated_at` stays: it is the time of failure, by which dead letters are found.
_SET_DISMISSED = """
UPDATE deliveries
SET dismissed_at = %(at)s::timestamptz,
    status = CASE WHEN %(at)s::timestamptz IS NULL THEN 'failed' ELSE 'dismissed' END
WHERE id = ANY(%(ids)s::text[]) AND cause IS NOT NULL
"""


class Lease(msgspec.Struct, gc=False):
    """The sole right to record what became of a live delivery."""

    token: str
    delivery_id: str
    tenant_id: str
    channel_id: str
    attempts: int
    faults: int
    correlation_id: str | None
    retry_schedule: Sequence[float] = ()


class Claim(msgspec.Struct, gc=False):
    """A lease, and all that is needed to send."""

    lease: Lease
    # On the monotonic clock, and no later than the lease's start in the database.
    claimed_at: float
    refusal: Cause | None
    kind: str
    sealed: str
    message: Outgoing


class _Result(msgspec.Struct, omit_defaults=True, gc=False):
    lease: str
    status: Status
    verdict: Verdict
    faults: int
    delay: float | None = None
    cause: Cause | None = None
    error: str | None = None
    status_code: int | None = None
    duration_ms: int | None = None
    reply: bytes | None = None
    provider_id: str | None = None
    event_id: str | None = None
    correlation_id: str | None = None


def claim(connection: sa.Connection, token: str, ids: Sequence[str]) -> list[Claim]:
    """Consume a dispatch token. A repeated or stale one claims nothing."""
    lease_token, claimed_at = secrets.token_hex(8), time.monotonic()
    claims = []
    for row in run(connection, _CLAIM, token=token, lease=lease_token, ids=as_array(ids)):
        refusal, tenant_id, channel_id, attempts, faults, schedule, kind, sealed, *fields = row
        message = Outgoing(*fields)
        lease = Lease(
            lease_token,
            message.delivery_id,
            tenant_id,
            channel_id,
            attempts,
            faults,
            message.correlation_id,
            schedule,
        )
        claims.append(Claim(lease, claimed_at, refusal and Cause(refusal), kind, sealed, message))
    return claims


def take_over_expired(connection: sa.Connection, older_than: float, limit: int) -> list[Lease]:
    """End the leases of workers that never reported back. Needs a transaction."""
    expired = run(connection, _EXPIRED_LEASES, older_than=older_than, limit=limit)
    return take_over(connection, [row.delivery_id for row in expired]) if expired else []


def take_over(connection: sa.Connection, ids: Sequence[str]) -> list[Lease]:
    """Lease jobs that the caller has locked, which voids any token on them."""
    token = secrets.token_hex(8)
    rows = run(connection, _TAKE_OVER, lease=token, ids=as_array(ids))
    return [Lease(token, *row) for row in rows]


def record(connection: sa.Connection, outcomes: Sequence[tuple[Lease, Outcome]]) -> int:
    """Store outcomes, and return how many had a lease that still held."""
    results = {lease.delivery_id: _result(lease, outcome) for lease, outcome in outcomes}
    [(recorded,)] = run(
        connection,
        _RECORD,
        results=as_json(results),
        final=as_array([id for id, result in results.items() if result.delay is None]),
        again=as_array([id for id, result in results.items() if result.delay is not None]),
    )
    return int(recorded)


def reset(connection: sa.Connection, ids: Sequence[str], actor: str) -> list[str]:
    """Make dead letters pending again, each with a job. Returns those that this call flipped."""
    rows = run(connection, _RESET, ids=as_array(ids), actor=actor)
    return [row.delivery_id for row in rows]


def set_dismissed(connection: sa.Connection, ids: Sequence[str], at: datetime | None) -> None:
    """Dismiss dead letters that the caller has locked or, with no time, restore them."""
    run(connection, _SET_DISMISSED, ids=as_array(ids), at=at)


def _result(lease: Lease, outcome: Outcome) -> _Result:
    delay = None
    if outcome.verdict is Verdict.SENT:
        status = Status.SENT
    else:
        delay = next_delay(outcome, lease.retry_schedule, lease.attempts, lease.faults)
        status = Status.FAILED if delay is None else Status.PENDING
    return _Result(
        lease=lease.token,
        status=status,
        verdict=outcome.verdict,
        faults=lease.faults + (outcome.verdict in FAULT_LIMITS),
        delay=delay,
        cause=outcome.cause,
        error=outcome.error,
        status_code=outcome.status_code,
        duration_ms=outcome.duration_ms,
        reply=outcome.reply or None,
        provider_id=outcome.provider_message_id,
        event_id=new_id("evt") if delay is None else None,
        correlation_id=lease.correlation_id,
    )
