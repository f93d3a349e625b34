"""Workers' heartbeats, from which the sweeper knows how much it may hand out."""

from typing import NamedTuple

import sqlalchemy as sa

from app.database import run, run_alone

HEARTBEAT_SECONDS = 2
_DEAD_AFTER = "interval '10 seconds'"

_BEAT = f"""
WITH buried AS (
    DELETE FROM workers WHERE id IN (
        SELECT id FROM workers WHERE seen_at < now() - {_DEAD_AFTER} AND id <> %(id)s
        FOR UPDATE SKIP LOCKED
    )
)
INSERT INTO workers (id, capacity) VALUES (%(id)s, %(capacity)s)
ON CONFLICT (id) DO UPDATE SET seen_at = now()
"""

_FLEET = f"""
SELECT count(*), coalesce(sum(capacity), 0) FROM workers WHERE seen_at > now() - {_DEAD_AFTER}
"""


class Fleet(NamedTuple):
    workers: int
    capacity: int


def beat(worker_id: str, capacity: int) -> None:
    run_alone(_BEAT, id=worker_id, capacity=capacity)


def leave(worker_id: str) -> None:
    run_alone("DELETE FROM workers WHERE id = %(id)s", id=worker_id)


def fleet(connection: sa.Connection) -> Fleet:
    return Fleet(*run(connection, _FLEET)[0])
