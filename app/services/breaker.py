"""Circuit breakers, as the leading sweeper works them: opening, probing and closing.

While a breaker is open, only probes are handed out. A probe is a real delivery whose failure does
not use up its retry schedule. `outages` does the slower work that follows from all this.
"""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from app.database import as_array, run
from app.ids import new_id
from app.services.outbox import BREAKER_APPLIES, CHANNEL_IS_HELD, PROBE_PREFIX
from app.services.wakeups import Failure

FIRST_PROBE_SECONDS = 1
LONGEST_PROBE_SECONDS = 120
# A probe is chosen from this many jobs at either end of each lane.
CANDIDATES = 20

# A quarter of the outage so far, so that recovery is noticed soon however long that took.
NEXT_PROBE = f"""now() + greatest(
    least((now() - opened_at) / 4, interval '{LONGEST_PROBE_SECONDS} s'),
    interval '{FIRST_PROBE_SECONDS} s',
    (SELECT make_interval(secs => 1 / send_rate) FROM channels WHERE id = channel_id)
)"""
_RETRY_AFTER = "now() + make_interval(secs => %(retry_after)s::float)"

_OPEN = f"""
INSERT INTO outages (id, tenant_id, channel_id, began_at, cause, error, probe_at)
SELECT %(id)s::text, tenant_id, id, least(now(), (
           SELECT min(started_at) FROM deliveries d, LATERAL (
               SELECT started_at FROM attempts WHERE delivery_id = d.id
               ORDER BY retry_count DESC, number DESC LIMIT 1
           ) latest WHERE d.id = ANY(%(failed)s::text[])
       )), %(cause)s::text, %(error)s::text,
       greatest(now() + interval '{FIRST_PROBE_SECONDS} s', {_RETRY_AFTER})
FROM channels WHERE id = %(channel)s AND circuit_breaker AND active
ON CONFLICT (channel_id) WHERE ended_at IS NULL DO NOTHING
RETURNING tenant_id
"""

_NOTE_FAILURE = f"""
UPDATE outages
SET cause = %(cause)s, error = %(error)s,
    confirmed_at = CASE WHEN %(probe)s::bool THEN probed_at ELSE confirmed_at END,
    probe_at = CASE WHEN %(retry_after)s::float > 0 THEN greatest(probe_at, {_RETRY_AFTER})
                    ELSE probe_at END
WHERE channel_id = %(channel)s AND ended_at IS NULL
"""

_CLOSE = """
UPDATE outages SET ended_at = now()
WHERE channel_id = ANY(%(channels)s::text[]) AND ended_at IS NULL
"""

# Another type than last time, then the least tried, then the newest: so bad messages cannot keep
# a healthy channel shut.
_HAND_OUT_PROBES = f"""
WITH due AS (
    SELECT o.id, o.channel_id, o.probed_type
    FROM outages o, LATERAL (SELECT * FROM channels WHERE id = o.channel_id OFFSET 0) c
    WHERE o.ended_at IS NULL AND o.probe_at <= now() AND o.channel_id <> ALL(%(busy)s::text[])
      AND (SELECT true FROM jobs WHERE channel_id = c.id AND handed_at IS NULL LIMIT 1)
      AND {BREAKER_APPLIES} AND NOT {CHANNEL_IS_HELD}
    ORDER BY o.probe_at LIMIT %(limit)s FOR NO KEY UPDATE OF o SKIP LOCKED
), chosen AS (
    SELECT due.id, best.* FROM due, LATERAL (
        SELECT d.id AS delivery_id, d.type
        FROM generate_series(0, 1) lanes(n), LATERAL (
            (SELECT delivery_id, due_at FROM jobs
             WHERE handed_at IS NULL AND channel_id = due.channel_id AND lane = n
             ORDER BY due_at LIMIT {CANDIDATES})
            UNION ALL
            (SELECT delivery_id, due_at FROM jobs
             WHERE handed_at IS NULL AND channel_id = due.channel_id AND lane = n
               AND due_at <= now()
             ORDER BY due_at DESC LIMIT {CANDIDATES})
        ) job, LATERAL (SELECT * FROM deliveries WHERE id = job.delivery_id OFFSET 0) d
        ORDER BY d.type IS NOT DISTINCT FROM due.probed_type AND d.attempts > 0, d.attempts,
                 d.type IS NOT DISTINCT FROM due.probed_type, job.due_at DESC
        LIMIT 1
    ) best
), handed AS (
    UPDATE jobs SET handed_at = now(), token = %(token)s
    WHERE delivery_id = ANY(ARRAY(
        SELECT delivery_id FROM jobs
        WHERE delivery_id = ANY(ARRAY(SELECT delivery_id FROM chosen)) AND token IS NULL
        FOR UPDATE SKIP LOCKED
    ))
    RETURNING delivery_id
), noted AS (
    UPDATE outages
    SET probed_at = now(), probe_at = {NEXT_PROBE},
        probed_type = (SELECT type FROM chosen WHERE chosen.id = outages.id)
    WHERE id = ANY(ARRAY(SELECT id FROM chosen WHERE delivery_id IN (SELECT * FROM handed)))
)
SELECT delivery_id FROM handed
"""

_PROBE_NOW = """
UPDATE outages SET probe_at = now() WHERE id = ANY(ARRAY(
    SELECT id FROM outages WHERE ended_at IS NULL AND probe_at > now() AND channel_id IN ({})
    ORDER BY id FOR NO KEY UPDATE
))
"""


def open_channels(connection: sa.Connection) -> set[str]:
    rows = run(connection, "SELECT channel_id FROM outages WHERE ended_at IS NULL")
    return {row.channel_id for row in rows}


def open_breaker(connection: sa.Connection, channel_id: str, failures: Sequence[Failure]) -> bool:
    """False if the channel has no breaker, or it was open."""
    failed = as_array(failure.delivery_id for failure in failures)
    values = _about(channel_id, failures[-1])
    return bool(run(connection, _OPEN, id=new_id("out"), failed=failed, **values))


def note_failure(connection: sa.Connection, channel_id: str, failure: Failure) -> None:
    run(connection, _NOTE_FAILURE, probe=failure.probe, **_about(channel_id, failure))


def close_breakers(connection: sa.Connection, channel_ids: Collection[str]) -> None:
    run(connection, _CLOSE, channels=as_array(channel_ids))


def hand_out_probes(
    connection: sa.Connection, prefix: str, busy_channels: Collection[str], limit: int
) -> dict[str, list[str]]:
    """Commit a dispatch token on one job of each channel whose probe is due. Returns the batch."""
    token, busy = PROBE_PREFIX + prefix, as_array(busy_channels)
    rows = run(connection, _HAND_OUT_PROBES, token=token, busy=busy, limit=limit)
    return {token: [row.delivery_id for row in rows]} if rows else {}


def probe_now(connection: sa.Connection, channel_id: str) -> None:
    run(connection, _PROBE_NOW.format("%(channel)s"), channel=channel_id)


def probe_for_deliveries(connection: sa.Connection, ids: Sequence[str]) -> None:
    channels = "SELECT channel_id FROM deliveries WHERE id = ANY(%(ids)s::text[])"
    run(connection, _PROBE_NOW.format(channels), ids=as_array(ids))


def _about(channel_id: str, failure: Failure) -> dict[str, object]:
    return {
        "channel": channel_id,
        "cause": failure.cause,
        "error": failure.error,
        "retry_after": failure.retry_after or 0.0,
    }
