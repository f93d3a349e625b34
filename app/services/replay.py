"""Replaying dead letters. Every interface comes down to `replay_chunk`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from app.causes import Cause
from app.database import db
from app.errors import Conflict
from app.models import Channel, Delivery, Status
from app.services import audit, transitions, wakeups
from app.services.actors import Actor, Permission, get_owned
from app.services.deliveries import count_up_to, oldest_first
from app.services.filters import DeliveryFilter

CHUNK_SIZE = 500
NOT_FAILED = "not_failed"
FILTERED_OUT = "filtered_out"

_INACTIVE = Delivery.channel_id.in_(sa.select(Channel.id).where(~Channel.active))


@dataclass(frozen=True)
class Forecast:
    replayable: int
    skipped: Counter[str]


@dataclass(frozen=True)
class Replayed:
    replayed: int
    skipped: Counter[str]
    has_more: bool
    # Passing this back as `to` goes on where the call stopped.
    until: datetime | None

    def summary(self) -> dict[str, Any]:
        return {
            "replayed": self.replayed,
            "skipped": self.skipped.total(),
            "skipped_by_reason": dict(self.skipped),
            "has_more": self.has_more,
        }


def dead_letters(where: DeliveryFilter) -> DeliveryFilter:
    return where.only(Status.FAILED, "replayed")


def skip_reason(where: DeliveryFilter) -> sa.ColumnElement[str | None]:
    """Why a replay passes over a dead letter; NULL if it does not."""
    return sa.case(*((condition, why) for why, condition in _obstacles(where).items()))


def forecast(actor: Actor, where: DeliveryFilter) -> Forecast:
    """What a bulk replay would do now."""
    reason = skip_reason(where).label("reason")
    query = sa.select(reason, sa.func.count()).where(dead_letters(where).where(actor))
    counts: Counter[Any] = Counter(dict(db.session.execute(query.group_by(reason)).all()))
    if where.ids is not None:
        counts[NOT_FAILED] = count_up_to(actor, replace(where, status=None)) - counts.total()
        counts[FILTERED_OUT] = count_up_to(actor, DeliveryFilter(ids=where.ids)) - counts.total()
    return Forecast(counts.pop(None, 0), +counts)


def replay_one(actor: Actor, delivery_id: str, reason: str | None = None) -> None:
    """Unlike bulk replay, this sends even an expired message: someone chose it."""
    actor.require(Permission.REPLAY)
    delivery = get_owned(actor, Delivery, delivery_id, "delivery")
    active = db.session.scalar(sa.select(Channel.active).where(Channel.id == delivery.channel_id))
    if delivery.status == Status.FAILED and not active:
        raise Conflict(
            "This delivery's channel is inactive. Activate it, then replay.",
            code=Cause.CHANNEL_INACTIVE.value,
        )
    if not _reset(actor, [delivery.id], reason):
        raise Conflict("Only a failed delivery can be replayed.", code=NOT_FAILED)
    commit_replay()


def replay_matching(
    actor: Actor,
    where: DeliveryFilter,
    limit: int | None = None,
    reason: str | None = None,
    on_chunk: Callable[[list[str]], object] | None = None,
) -> Replayed:
    """Replay up to `limit` matches, oldest failure first, committing chunk by chunk."""
    actor.require(Permission.REPLAY)
    where = where.until_now()
    skipped = forecast(actor, where).skipped
    replayed, position = 0, None
    while size := CHUNK_SIZE if limit is None else min(CHUNK_SIZE, limit - replayed):
        ids, position = replay_chunk(actor, where, size, position, reason)
        commit_replay()
        replayed += len(ids)
        if on_chunk:
            on_chunk(ids)
        if len(ids) < size:
            return Replayed(replayed, skipped, False, where.until)
    has_more = db.session.execute(_oldest_replayable(actor, where, 1, position)).first()
    return Replayed(replayed, skipped, has_more is not None, where.until)


def replay_chunk(
    actor: Actor,
    where: DeliveryFilter,
    size: int,
    after: tuple[Any, ...] | None,
    reason: str | None,
) -> tuple[list[str], tuple[Any, ...] | None]:
    """Reset the oldest matches that nobody else holds. Returns their ids and the last position."""
    query = _oldest_replayable(actor, where, size, after)
    rows = db.session.execute(query.with_for_update(skip_locked=True, of=Delivery)).all()
    if not rows:
        return [], after
    return _reset(actor, [row.id for row in rows], reason), tuple(rows[-1])


def commit_replay() -> None:
    db.session.commit()
    wakeups.wake_sweeper()


def _oldest_replayable(
    actor: Actor, where: DeliveryFilter, size: int, after: tuple[Any, ...] | None
) -> sa.Select[datetime, str]:
    query = oldest_first(actor, dead_letters(where), size, after)
    return query.where(*(~condition for condition in _obstacles(where).values()))


def _obstacles(where: DeliveryFilter) -> dict[str, sa.ColumnElement[bool]]:
    obstacles: dict[str, sa.ColumnElement[bool]] = {Cause.CHANNEL_INACTIVE.value: _INACTIVE}
    # Whoever names a single delivery wants it sent, however late.
    if where.ids is None or len(where.ids) > 1:
        expired = Delivery.expires_at.is_not(None) & (Delivery.expires_at <= sa.func.now())
        obstacles[Cause.EXPIRED.value] = expired
    return obstacles


def _reset(actor: Actor, ids: Sequence[str], reason: str | None) -> list[str]:
    flipped = transitions.reset(db.session.connection(), ids, str(actor))
    audit.add_for_deliveries(actor, "retry", flipped, reason=reason)
    return flipped
