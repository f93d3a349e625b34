"""Deliveries as CSV: no payloads, flat memory, and no cell that a spreadsheet would run."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, cast

import psycopg
import sqlalchemy as sa

from app.database import db
from app.models import Channel, Tenant
from app.services.actors import Actor
from app.services.deliveries import newest_first
from app.services.filters import DeliveryFilter

CHUNK_SIZE = 10_000

# A cell may also start after a semicolon or tab, for a spreadsheet that splits on those.
_FORMULA_START = r"(^|[;\t\r\n])(\s*[-=+@\uFF1D\uFF0B\uFF0D\uFF20])"


def _text(column: Any) -> sa.ColumnElement[str]:
    return sa.func.regexp_replace(column, _FORMULA_START, r"\1'\2", "g")


def _time(column: Any) -> sa.ColumnElement[str]:
    return sa.func.to_char(column, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')


def _columns(row: Any, names: Any) -> dict[str, Any]:
    return {
        "id": row.id,
        "updated_at": _time(row.updated_at),
        "tenant": names.tenant,
        "channel": names.channel,
        "type": _text(row.type),
        "status": row.status,
        "cause": row.cause,
        "last_error": _text(row.last_error),
        "attempts": row.attempts,
        "retry_count": row.retry_count,
        "retried_by": _text(row.retried_by),
        "retried_at": _time(row.retried_at),
        "sent_at": _time(row.sent_at),
        "created_at": _time(row.created_at),
        "message_id": row.message_id,
        "channel_id": row.channel_id,
        "provider_message_id": _text(row.provider_message_id),
    }


def csv_chunks(actor: Actor, where: DeliveryFilter) -> Iterator[bytes]:
    """Newest first. Each chunk is its own transaction: a long snapshot slows the sweeper."""
    # Made safe once for each channel and not for each row, which the OFFSET sees to.
    names = (
        sa.select(
            Channel.id, _text(Channel.name).label("channel"), _text(Tenant.name).label("tenant")
        )
        .join(Tenant)
        .where(actor.owns(Channel.tenant_id))
        .offset(0)
        .subquery()
    )
    before = None
    while True:
        matches = newest_first(actor, where, CHUNK_SIZE, before)
        lines = _copy(
            sa.select(*(it.label(name) for name, it in _columns(matches.c, names.c).items()))
            .join_from(matches, names, names.c.id == matches.c.channel_id)
            .order_by(matches.c.updated_at.desc(), matches.c.id.desc())
        )
        db.session.commit()
        yield b"".join(lines[1:] if before else lines)
        if len(lines) <= CHUNK_SIZE:
            return
        last_id, updated_at, _ = bytes(lines[-1]).decode().split(",", 2)
        before = (datetime.fromisoformat(updated_at), last_id)


def _copy(query: sa.Select[Any]) -> list[Any]:
    """The header and each row, written by PostgreSQL, which is far quicker at it."""
    compiled = query.compile(db.engine)
    driver = cast(psycopg.Connection[Any], db.session.connection().connection.driver_connection)
    statement = f"COPY ({compiled}) TO STDOUT (FORMAT csv, HEADER)".encode()
    with driver.cursor().copy(statement, compiled.params) as copy:
        return list(copy)
