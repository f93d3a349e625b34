"""Carries out replay runs, a step at a time.

A step is one transaction under the run's lock: it counts outcomes, judges each channel, and
replays some more. So a run can be killed at any moment, and any sweeper can go on with it.
"""

import math
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta

import sqlalchemy as sa

from app.database import as_array, database_now, db, run
from app.models import Channel, Delivery, ReplayRun, RunChannel, RunItem, RunState, Stage
from app.services import replay, runs
from app.services.actors import Actor, Permission
from app.services.channels import channels_by_id
from app.services.deliveries import OUTAGE_ERROR, REPLAY_OUTCOME

TRIAL_SIZE = 10
# A channel that has passed its trial is judged again after this many outcomes.
REVIEW_SIZE = 100
# Untried replays that a run keeps queued, and so about how many still go out after a pause.
QUEUE_DEPTH = 2000
CHANNELS_PER_STEP = 50
CHECKS_PER_STEP = 5000
PACED_QUEUE_SECONDS = 2
HELD_CHECK = timedelta(seconds=3)
SPEED_MEMORY_SECONDS = 5

_ADD_ITEMS = """
INSERT INTO run_items (run_id, delivery_id, retry_count)
SELECT %(run)s, id, retry_count FROM deliveries WHERE id = ANY(%(ids)s::text[])
"""

# Retries grow further apart, and so do the looks at them.
_CHECK_LATER = """
UPDATE run_items
SET retrying = true, check_at = now() + least(
    (SELECT now() - retried_at FROM deliveries WHERE id = delivery_id) / 2, interval '1 hour'
)
WHERE run_id = %(run)s AND delivery_id = ANY(%(ids)s::text[])
"""

_DROP_ITEMS = "DELETE FROM run_items WHERE run_id = %(run)s AND delivery_id = ANY(%(ids)s::text[])"


def step_runs() -> None:
    """One step of each run that is running, or that still has outcomes to count."""
    uncounted = sa.exists().where(RunItem.run_id == ReplayRun.id, RunItem.check_at <= sa.func.now())
    wanted = sa.select(ReplayRun.id).where((ReplayRun.state == RunState.RUNNING.value) | uncounted)
    for run_id in db.session.scalars(wanted).all():
        query = sa.select(ReplayRun).where(ReplayRun.id == run_id).with_for_update(skip_locked=True)
        locked = db.session.scalar(query.execution_options(populate_existing=True))
        if locked and _step(locked):
            replay.commit_replay()
        db.session.commit()


def _step(this: ReplayRun) -> int:
    """Returns how many it replayed."""
    now, lanes = database_now(), {each.channel_id: each for each in runs.channels_of(this)}
    _note_speed(this, _count_outcomes(this, lanes), now)
    if this.state != RunState.RUNNING:
        return 0
    unfinished = [lane for lane in lanes.values() if not lane.exhausted]
    channels = channels_by_id([lane.channel_id for lane in unfinished])
    for lane in unfinished:
        _judge(lane, channels[lane.channel_id])
        if lane.stage == Stage.HELD and now - lane.served_at > HELD_CHECK:
            lane.served_at = now
            _finish_if_none_left(this, lane)

    depth = max(QUEUE_DEPTH // max(len(unfinished), 1), TRIAL_SIZE)
    if this.rate:  # Or what piled up behind a paused channel would go out in one burst.
        depth = min(depth, math.ceil(this.rate * PACED_QUEUE_SECONDS))
    wanting = [(lane, room) for lane in unfinished if (room := _room(lane, depth)) > 0]
    wanting = sorted(wanting, key=lambda pair: pair[0].served_at)[:CHANNELS_PER_STEP]
    allowance, replayed = _allowance(this, now), 0
    for served, (lane, room) in enumerate(wanting):
        share = math.ceil((allowance - replayed) / (len(wanting) - served))
        if size := min(room, share):
            replayed += _replay_some(this, lane, size)
            lane.served_at = now
    if this.rate:
        this.paced_until += timedelta(seconds=replayed / this.rate)
    if all(lane.exhausted and not lane.in_flight for lane in lanes.values()):
        this.state, this.ended_at = RunState.FINISHED.value, now
    return replayed


def _count_outcomes(this: ReplayRun, lanes: Mapping[str, RunChannel]) -> int:
    """Returns how many replays had their first outcome."""
    due = (
        sa.select(RunItem)
        .where(RunItem.run_id == this.id, RunItem.check_at <= sa.func.now())
        .order_by(RunItem.retrying, RunItem.check_at)
        .limit(CHECKS_PER_STEP)
        .subquery()
    )
    # If it has been replayed since, it must have failed for this run.
    outcome = sa.case((Delivery.retry_count > due.c.retry_count, "failed"), else_=REPLAY_OUTCOME)
    error = sa.func.coalesce(Delivery.last_error, OUTAGE_ERROR)
    found = (
        sa.select(Delivery.channel_id, error.label("last_error"), outcome.label("outcome"))
        .where(Delivery.id == due.c.delivery_id)
        .offset(0)
        .lateral()
    )
    query = sa.select(due.c.delivery_id, due.c.retrying, found).join_from(due, found, sa.true())
    rows = db.session.execute(query.where(found.c.outcome != "waiting")).all()

    changes = Counter((row.channel_id, row.outcome, row.retrying) for row in rows)
    for (channel_id, name, was_retrying), count in changes.items():
        lane = lanes[channel_id]
        setattr(lane, name, getattr(lane, name) + count)
        if was_retrying:
            lane.retrying -= count
        elif name == "sent":
            lane.recent_sent += count
        else:
            lane.recent_failed += count
    for channel_id, latest in {
        row.channel_id: row.last_error for row in rows if row.last_error
    }.items():
        lanes[channel_id].last_error = latest
    for statement, again in ((_CHECK_LATER, True), (_DROP_ITEMS, False)):
        if ids := [row.delivery_id for row in rows if (row.outcome == "retrying") == again]:
            run(db.session.connection(), statement, run=this.id, ids=as_array(ids))
    return sum(not row.retrying for row in rows)


def _judge(lane: RunChannel, channel: Channel) -> None:
    tried = lane.recent_sent + lane.recent_failed
    if lane.stage == Stage.HELD and lane.held_sealed != channel.sealed:
        runs.move_to(lane, Stage.TRIAL)
    needed = {Stage.TRIAL: TRIAL_SIZE, Stage.FLOWING: REVIEW_SIZE}.get(Stage(lane.stage))
    if needed is None or lane.recent_sent + lane.recent_failed < needed:
        return
    if lane.recent_failed > lane.recent_sent and lane.remaining:
        lane.hold_reason = f"{lane.recent_failed} of {tried} failed again: {lane.last_error}"
        lane.held_sealed = channel.sealed
        runs.move_to(lane, Stage.HELD)
    else:
        runs.move_to(lane, Stage.FLOWING)


def _room(lane: RunChannel, depth: int) -> int:
    if lane.stage == Stage.HELD:
        return 0
    if lane.stage == Stage.TRIAL:
        return min(TRIAL_SIZE - lane.recent_sent - lane.recent_failed, depth) - lane.in_flight
    if lane.stage == Stage.FLOWING:
        depth = min(depth, max(REVIEW_SIZE, lane.sent))  # Trust grows with success.
    # Topping up costs about the same for few as for many, so it waits until half are out.
    return min(depth - lane.in_flight, replay.CHUNK_SIZE * 2) if lane.in_flight <= depth / 2 else 0


def _allowance(this: ReplayRun, now: datetime) -> int:
    if not this.rate:
        return QUEUE_DEPTH
    # Time spent paused, held or down is not saved up for a burst.
    this.paced_until = max(this.paced_until, now - timedelta(seconds=max(1, 1.01 / this.rate)))
    return min(int((now - this.paced_until).total_seconds() * this.rate), QUEUE_DEPTH)


def _starter(this: ReplayRun) -> Actor:
    kind, _, actor_id = this.actor.partition(":")
    return Actor(kind, actor_id, this.actor_name, frozenset({Permission.READ}), this.tenant_id)


def _replay_some(this: ReplayRun, lane: RunChannel, size: int) -> int:
    where = runs.filter_of(this, lane.channel_id)
    after = (lane.after_time, lane.after_id) if lane.after_id else None
    chunk = replay.replay_chunk(_starter(this), where, size, after, this.reason)
    ids = chunk.replayed
    run(db.session.connection(), _ADD_ITEMS, run=this.id, ids=as_array(ids))
    lane.after_time, lane.after_id = chunk.position or (None, None)
    lane.replayed += len(ids)
    if not chunk.full:
        _finish_if_none_left(this, lane)
    return len(ids)


def _finish_if_none_left(this: ReplayRun, lane: RunChannel) -> None:
    actor, where = _starter(this), runs.filter_of(this, lane.channel_id)
    if replay.any_replayable(actor, where):
        # Some may have been passed over while locked, or while their channel was off.
        lane.after_time = lane.after_id = None
        return
    left = replay.forecast(actor, where)
    skipped = left.skipped.copy()
    # The rest were replayed or dismissed by someone else meanwhile.
    del skipped[replay.NOT_FAILED], skipped[replay.FILTERED_OUT]
    skipped[replay.NOT_FAILED] = lane.matched - lane.replayed - skipped.total()
    lane.skipped, lane.exhausted = dict(+skipped), True


def _note_speed(this: ReplayRun, outcomes: int, now: datetime) -> None:
    seconds = max((now - this.stepped_at).total_seconds(), 0.001)
    # Early on there is little to remember; a slow pace needs a longer memory.
    memory = max(SPEED_MEMORY_SECONDS, 5 / (this.rate or 1))
    weight = min(seconds / min(memory, (now - this.created_at).total_seconds()), 1)
    this.speed += weight * (outcomes / seconds - this.speed)
    this.stepped_at = now
