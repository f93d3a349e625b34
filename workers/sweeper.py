"""The outbox sweeper: hands committed, due jobs to RQ, no faster than workers can start them."""

import secrets
import time
from collections import Counter, defaultdict

import redis
import sqlalchemy as sa
import structlog

from app.database import UNAVAILABLE, hot_connection, run
from app.services import (
    bursts,
    cascade,
    health,
    liveness,
    metrics,
    outbox,
    receipts,
    recovery,
    run_steps,
    sign_in,
    subscriptions,
    wakeups,
)
from app.settings import Settings
from workers import queue
from workers.fairness import Dealer
from workers.lifetime import Periodic, StopFlag, log_unavailable

log = structlog.get_logger()

LEADER_LOCK = 0x7265_7374_0001
POLL_SECONDS = 0.25
RETRY_SECONDS = 0.5
# The backlog waits in PostgreSQL, where its order can still be chosen, and not in Redis.
QUEUED_PER_WORKER = 200
# How long a token may go unclaimed, with its RQ job gone, before it is issued again.
LOST_AFTER_SECONDS = 3
FORGET_WINDOWS_SECONDS = 30


def run_sweeper(settings: Settings) -> None:
    stop = StopFlag()
    recovery.note_stuck_at_start()
    # Each is safe to run in several sweepers at once, so none waits for the leader's lock.
    chores = [
        Periodic("recovery", 1, recovery.recover),
        Periodic("cascades", 0.5, cascade.fire_due),
        Periodic("receipts", 0.5, receipts.retry_unmatched),
        Periodic("subscriptions", 0.5, subscriptions.forward_events),
        Periodic("replay runs", 0.2, run_steps.step_runs),
        Periodic("bursts", 0.5, bursts.send_updates),
        Periodic("ingest counts", 10, metrics.fold_ingest_counts),
        Periodic("tallies", 2, health.fold_tallies),
        Periodic("expiry", 600, sign_in.purge_expired),
    ]
    log.info("sweeper_started")
    while not stop.raised:
        try:
            _lead_if_free(settings, stop)
        except UNAVAILABLE as error:
            log_unavailable(error, "sweeper")
        except redis.RedisError as error:
            log.warning("redis_unavailable", task="sweeper", error=str(error))
        if not stop.raised:
            time.sleep(RETRY_SECONDS)
    for chore in chores:
        chore.stop()


def _lead_if_free(settings: Settings, stop: StopFlag) -> None:
    """Sweep if no other sweeper does. The lock lives and dies with the sweeping connection."""
    with hot_connection() as connection:
        [(leading,)] = run(connection, "SELECT pg_try_advisory_lock(%(key)s)", key=LEADER_LOCK)
        if leading:
            try:
                Sweeper(settings, connection).sweep_until(stop)
            finally:
                connection.invalidate()


class Sweeper:
    def __init__(self, settings: Settings, connection: sa.Connection) -> None:
        self._batch_size = settings.rq_batch_size
        self._longest_send = settings.send_timeout_seconds + 1
        self._connection = connection
        self._queue = queue.open_queue(settings.redis_url, timeout=2)
        self._dealer = Dealer()
        self._busy_channels: set[str] = set()
        self._reissue_at = self._forget_at = 0.0

    def sweep_until(self, stop: StopFlag) -> None:
        with self._queue.connection as client, client.pubsub() as nudges:
            nudges.subscribe(wakeups.TOPIC)
            while not stop.raised:
                started = time.monotonic()
                self._tidy(started)
                more = self.sweep()
                # Under load, resting as long as the pass took makes for fewer, fuller batches.
                time.sleep(min(time.monotonic() - started, POLL_SECONDS))
                timeout = 0 if more else POLL_SECONDS
                while nudge := nudges.get_message(timeout=timeout):
                    timeout = 0
                    if nudge["type"] == "message":
                        self._dealer.windows.learn(wakeups.read_feedback(nudge["data"]))

    def sweep(self) -> bool:
        """One pass. Returns whether another might find more to hand out straight away."""
        fleet = liveness.fleet(self._connection)
        in_flight = outbox.in_flight(self._connection, self._longest_send)
        budget = fleet.workers * QUEUED_PER_WORKER - sum(each.queued for each in in_flight)
        # RQ charges by the job. While workers have a queue to get through, wait for a full one.
        budget -= budget % min(self._batch_size, QUEUED_PER_WORKER)
        if budget <= 0:
            return False
        due = outbox.due_lanes(self._connection)
        quotas = self._dealer.deal(due, in_flight, fleet.capacity, budget)
        if not quotas:
            return False

        prefix = f"{secrets.token_hex(8)}-"
        handed = outbox.hand_out(self._connection, quotas, prefix, self._batch_size)
        batches = defaultdict(list)
        for job in handed:
            batches[job.token].append(job.delivery_id)
        queue.enqueue(self._queue, batches)

        by_channel = Counter(job.channel_id for job in handed)
        self._dealer.note_handed(by_channel, in_flight)
        self._busy_channels.update(by_channel)
        return 0 < len(handed) < quotas.total() == budget

    def _tidy(self, now: float) -> None:
        if now >= self._reissue_at:
            self._reissue_at = now + 1
            queued = self._queue.get_job_ids()
            if lost := outbox.take_back(self._connection, LOST_AFTER_SECONDS, queued):
                log.warning("jobs_reissued", count=lost)
        if now >= self._forget_at:
            self._forget_at = now + FORGET_WINDOWS_SECONDS
            self._dealer.windows.forget_idle(self._busy_channels)
            self._busy_channels.clear()
