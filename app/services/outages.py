"""What follows from an open breaker: telling the tenant, ending waits that ran out, replaying."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import sqlalchemy as sa
import structlog

from app.causes import Cause
from app.database import as_array, db, run
from app.models import Channel, Job, Lane, Outage, RunChannel, Stage
from app.services import breaker, events, outbox, replay, runs, transitions
from app.services.actors import BREAKER, Actor, Permission
from app.services.filters import DeliveryFilter
from app.times import iso

log = structlog.get_logger()

BATCH_SIZE = 500
BATCHES_PER_PASS = 20
# An outage is announced when a probe has failed, so that a blip pages nobody; or after this long,
# if there is nothing to probe with.
ANNOUNCE_UNPROBED_AFTER = timedelta(seconds=2)

_SCHEDULE = "make_interval(secs => (SELECT sum(wait) FROM unnest(c.retry_schedule) wait))"


def _ran_out(by: str) -> str:
    """The waiting deliveries of outage `o` whose retry schedule would have ended by then.

    One that came to its first try late, behind a pause say, counts from that or from the outage.
    """
    return f"""
    SELECT id FROM deliveries
    WHERE channel_id = o.channel_id AND status = 'pending'
      AND coalesce(retried_at, created_at) <= {by} - {_SCHEDULE}
      AND (o.opened_at <= {by} - {_SCHEDULE} OR attempts > 0 AND (
          SELECT started_at FROM attempts a
          WHERE a.delivery_id = deliveries.id AND a.retry_count = deliveries.retry_count
            AND number = 1
      ) <= {by} - {_SCHEDULE})
    ORDER BY coalesce(retried_at, created_at)"""


_HOLDING = f"""
FROM outages o, LATERAL (SELECT * FROM channels WHERE id = o.channel_id OFFSET 0) c
WHERE o.ended_at IS NULL AND {outbox.BREAKER_APPLIES} AND NOT {outbox.CHANNEL_IS_HELD}"""

# No delivery is given up on until a probe has failed after its time: the channel may be back.
_LAST_CHANCE = f"""
UPDATE outages SET probe_at = now() WHERE id = ANY(ARRAY(
    SELECT o.id {_HOLDING} AND o.probe_at > now()
      AND o.asked_to_wait_until <= now() AND coalesce(o.probed_at, o.opened_at)
          < now() - greatest(interval '{breaker.FIRST_PROBE_SECONDS} s', {_SCHEDULE} / 20)
      AND o.confirmed_at IS NOT DISTINCT FROM o.probed_at
      AND ({_ran_out("now()")} LIMIT 1) IS NOT NULL
    FOR NO KEY UPDATE OF o SKIP LOCKED
))
"""

_RAN_OUT = f"""
SELECT * FROM (
    SELECT o.began_at, o.cause, o.error, c.dedupe_seconds IS NOT NULL AS costs_money,
           ARRAY({_ran_out("o.confirmed_at")} LIMIT {BATCH_SIZE}) ids
    {_HOLDING} AND o.confirmed_at IS NOT NULL OFFSET 0
) found WHERE ids <> '{{}}' ORDER BY random() LIMIT {BATCHES_PER_PASS}
"""

# A receiver that answers like this may be refusing only some messages, the probes among them.
_MAY_BE_THE_MESSAGE = (Cause.HTTP_5XX, Cause.HTTP_4XX, Cause.DEFERRED)
_GIVE_A_LAST_TRY = f"""
WITH untried AS (SELECT id FROM deliveries WHERE id = ANY(%(ids)s::text[]) AND attempts = 0),
moved AS (
    UPDATE jobs SET lane = {Lane.LAST_TRY:d} WHERE delivery_id = ANY(ARRAY(
        SELECT delivery_id FROM jobs
        WHERE delivery_id = ANY(ARRAY(SELECT id FROM untried)) AND lane <> {Lane.LAST_TRY:d}
        FOR UPDATE SKIP LOCKED
    ))
)
SELECT id FROM untried
"""

_EXPIRED = f"""
SELECT id FROM deliveries WHERE status = 'pending' AND expires_at <= now() - interval '1 second'
ORDER BY expires_at LIMIT {BATCH_SIZE}
"""

# With nothing waiting, no probe would ever show that the channel is back.
_WANT_A_PROBE = f"""
UPDATE outages SET probe_at = {breaker.NEXT_PROBE} WHERE id = ANY(ARRAY(
    SELECT o.id FROM outages o, LATERAL (SELECT * FROM channels WHERE id = o.channel_id OFFSET 0) c
    WHERE o.ended_at IS NULL AND o.probe_at <= now() AND c.replay_after_outage AND c.active
      AND NOT {outbox.CHANNEL_IS_HELD} AND NOT EXISTS (
          SELECT FROM deliveries WHERE channel_id = c.id AND status = 'pending' OFFSET 0
      ) AND NOT EXISTS (SELECT FROM jobs WHERE channel_id = c.id AND handed_at IS NOT NULL OFFSET 0)
    LIMIT {BATCHES_PER_PASS} FOR NO KEY UPDATE OF o SKIP LOCKED
))
RETURNING id
"""


def tend() -> None:
    if db.session.scalar(sa.select(sa.exists().where(~Outage.wrapped_up))):
        _announce()
        _wrap_up()
        _end_waits()
        _replay_as_probes()
    db.session.commit()


def expire_waiting() -> None:
    """A held delivery is never claimed, so no worker would notice that it has expired."""
    for _ in range(BATCHES_PER_PASS):
        ids = [row.id for row in run(db.session.connection(), _EXPIRED)]
        if not (ids and _give_up(ids, Cause.EXPIRED, "The message expired while it waited")):
            break
    db.session.commit()


def latest_ended(actor: Actor, channel: Channel) -> Sequence[Outage]:
    actor.require(Permission.READ)
    query = (
        sa.select(Outage)
        .where(Outage.channel_id == channel.id, actor.owns(Outage.tenant_id))
        .where(Outage.announced, Outage.wrapped_up)
    )
    return db.session.scalars(query.order_by(Outage.id.desc()).limit(5)).all()


def _locked(*conditions: sa.ColumnElement[bool]) -> sa.Select[Outage]:
    query = sa.select(Outage).where(~Outage.wrapped_up, *conditions).order_by(Outage.id)
    query = query.with_for_update(skip_locked=True, key_share=True)
    return query.execution_options(populate_existing=True)


def _announce() -> None:
    unprobed = Outage.probed_at.is_(None) & (
        Outage.probe_at < sa.func.now() - ANNOUNCE_UNPROBED_AFTER
    )
    # Failures that go on for a minute are an outage, whatever became of the probes.
    lasting = Outage.opened_at < sa.func.now() - timedelta(minutes=1)
    certain = Outage.confirmed_at.is_not(None) | (Outage.ended_at.is_(None) & (unprobed | lasting))
    for outage in db.session.scalars(_locked(~Outage.announced, certain).limit(BATCH_SIZE)).all():
        outage.announced = True
        _report(outage, "down", outage.cause)
    db.session.commit()


def _wrap_up() -> None:
    ended = _locked(Outage.ended_at.is_not(None), Outage.announced | Outage.confirmed_at.is_(None))
    for _ in range(BATCHES_PER_PASS):
        if not (outage := db.session.scalar(ended.limit(1))):
            break
        outage.wrapped_up = True
        channel = db.session.get_one(Channel, outage.channel_id, populate_existing=True)
        # Otherwise it was switched off, and has not been seen to recover.
        if channel.circuit_breaker and channel.active:
            _recover(outage, channel)
        db.session.commit()
        if outage.announced:  # Later retries stay put, or each outage would use one up.
            outbox.make_channel_due(channel.id, only_first_retries=True)


def _recover(outage: Outage, channel: Channel) -> None:
    if outage.announced:
        _report(outage, "recovered", None)
    held = sa.select(RunChannel).filter_by(
        channel_id=channel.id, stage=Stage.HELD.value, exhausted=False
    )
    for lane in db.session.scalars(held):
        lane.held_sealed = None  # As after an edit, its run gives it a new trial.
    where = _dead_letters_of(outage)
    if channel.replay_after_outage and replay.any_replayable(_breaker_of(outage), where):
        runs.start_run(_breaker_of(outage), where, reason="The channel recovered")


def _end_waits() -> None:
    for _ in range(BATCHES_PER_PASS):
        given_up = 0
        for found in run(db.session.connection(), _RAN_OUT):
            problem = (
                f"{found.error}; the channel has been down since {iso(found.began_at)[:19]}Z, "
                "and the retry schedule has run out"
            )
            ids = set(found.ids)
            if found.cause in _MAY_BE_THE_MESSAGE and not found.costs_money:
                untried = run(db.session.connection(), _GIVE_A_LAST_TRY, ids=as_array(ids))
                ids -= {row.id for row in untried}
            given_up += _give_up(list(ids), Cause(found.cause), problem)
        if not given_up:
            run(db.session.connection(), _LAST_CHANCE)
            break
    db.session.commit()


def _give_up(ids: Sequence[str], cause: Cause, problem: str) -> int:
    waiting = sa.select(Job.delivery_id).where(Job.delivery_id.in_(ids), Job.token.is_(None))
    locked = db.session.scalars(waiting.with_for_update(skip_locked=True)).all()
    failed = transitions.give_up(db.session.connection(), locked, cause, problem)
    events.announce_on_commit(failed)
    db.session.commit()
    for event in failed:
        about = {"delivery": event.delivery_id, "correlation_id": event.correlation_id}
        log.warning("delivery_failed", tenant=event.tenant_id, cause=cause.value, **about)
    return len(failed)


def _replay_as_probes() -> None:
    for (outage_id,) in run(db.session.connection(), _WANT_A_PROBE):
        outage = db.session.get_one(Outage, outage_id, populate_existing=True)
        reason, where = "To see whether the channel is back", _dead_letters_of(outage)
        replay.replay_chunk(_breaker_of(outage), where, 1, None, reason)
        if not db.session.get_one(Channel, outage.channel_id).retry_schedule:
            # It goes out unheld, and must not ask for the next at once as other replays do.
            later = f"UPDATE outages SET probe_at = {breaker.NEXT_PROBE} WHERE id = %(id)s"
            run(db.session.connection(), later, id=outage_id)
    db.session.commit()


def _dead_letters_of(outage: Outage) -> DeliveryFilter:
    return DeliveryFilter(channel_id=outage.channel_id, outage_began_at=outage.began_at)


def _breaker_of(outage: Outage) -> Actor:
    return replace(BREAKER, tenant_id=outage.tenant_id)


def _report(outage: Outage, status: str, cause: str | None) -> None:
    events.add_for_channel(outage.tenant_id, outage.channel_id, status, cause)
    write = log.warning if cause else log.info
    write(f"channel_{status}", tenant=outage.tenant_id, channel=outage.channel_id, cause=cause)
