"""The outbox sweeper: hands committed, due jobs to RQ, no faster than workers can start them."""

import math
import secrets
import time
from collections import Counter, defaultdict
from contextlib import suppress

import redis
import sqlalchemy as sa
import structlog
from redis.client import PubSub

from app.database import UNAVAILABLE, Lock, hot_connection, run
from app.ids import new_id
from app.models import Lane
from app.services import breaker, liveness, outbox, wakeups
from app.services.liveness import Duty
from app.settings import Settings
from workers import queue
from workers.breakers import Breakers
from workers.chores import start_chores
from workers.fairness import Dealer
from workers.lifetime import StopFlag, log_unavailable, share_the_interpreter
from workers.pacing import Pacer

log = structlog.get_logger()

POLL_SECONDS = 0.25
RETRY_SECONDS = 0.5
# The backlog waits in PostgreSQL, where its order can still be chosen, and not in Redis.
QUEUED_PER_WORKER = 200
# How long a token may go unclaimed, with its RQ job gone, before it is issued again.
LOST_AFTER_SECONDS = 3
FORGET_WINDOWS_SECONDS = 30
# PostgreSQL ends the session of a leader that is frozen or cut off for this long, and so its lead.
SILENT_LEADER_SECONDS = 5
PROBES_PER_PASS = 100
# New messages of channels with no backlog go to the front of RQ's queue, ahead of backlogs and
# replays: this many at a time, and seldom enough that the rest of the queue still moves.
OVERTAKING = 100
OVERTAKE_EVERY_SECONDS = 0.015
PROMPT_SECONDS = 0.25


def run_sweeper(settings: Settings) -> None:
    stop, sweeper_id = StopFlag(), new_id("swp")
    share_the_interpreter()
    chores = start_chores()
    log.info("sweeper_started", sweeper=sweeper_id)
    while not stop.raised:
        try:
            liveness.beat(sweeper_id, duty=Duty.STANDBY)
            _lead_if_free(settings, sweeper_id, stop)
        except UNAVAILABLE as error:
            log_unavailable(error, "sweeper")
        except redis.RedisError as error:
            log.warning("redis_unavailable", task="sweeper", error=str(error))
        if not stop.raised:
            time.sleep(RETRY_SECONDS)
    with suppress(*UNAVAILABLE):
        liveness.leave(sweeper_id)
    for chore in chores:
        chore.stop()


def _lead_if_free(settings: Settings, sweeper_id: str, stop: StopFlag) -> None:
    """Sweep if no other sweeper does. The lock lives and dies with the sweeping connection."""
    with hot_connection() as connection:
        [(leading,)] = run(connection, f"SELECT pg_try_advisory_lock({Lock.LEADER:d})")
        if leading:
            try:
                run(connection, f"SET idle_session_timeout = '{SILENT_LEADER_SECONDS}s'")
                Sweeper(settings, sweeper_id, connection).sweep_until(stop)
            finally:
                connection.invalidate()


class Sweeper:
    def __init__(self, settings: Settings, sweeper_id: str, connection: sa.Connection) -> None:
        self._id = sweeper_id
        self._batch_size = settings.rq_batch_size
        self._longest_send = settings.send_timeout_seconds + 1
        self._connection = connection
        self._queue = queue.open_queue(settings.redis_url, timeout=2)
        self._dealer, self._pacer = Dealer(), Pacer()
        self._breakers = Breakers(connection, self._dealer.windows)
        self._busy_channels: set[str] = set()
        self._reissue_at = self._forget_at = self._probe_at = self._overtake_at = 0.0
        # Whether messages may have been accepted since the last look.
        self._arrivals = False

    def sweep_until(self, stop: StopFlag) -> None:
        with self._queue.connection as client, client.pubsub() as nudges:
            nudges.subscribe(wakeups.TOPIC)
            log.info("sweeper_leading", sweeper=self._id)
            while not stop.raised:
                started = time.monotonic()
                self._tidy(started)
                more = self.sweep()
                # Under load, resting as long as the pass took makes for fewer, fuller batches.
                time.sleep(min(time.monotonic() - started, POLL_SECONDS))
                self._listen(nudges, 0 if more else self._seconds_to_wait(started))

    def _seconds_to_wait(self, pass_started: float) -> float:
        until = pass_started + self._pacer.seconds_to_next()
        if self._arrivals and self._overtake_at > pass_started:
            until = min(until, self._overtake_at)
        return min(max(until - time.monotonic(), 0.002), POLL_SECONDS)

    def _listen(self, nudges: PubSub, timeout: float) -> None:
        while nudge := nudges.get_message(timeout=timeout):
            timeout = 0
            if nudge["data"] == wakeups.ARRIVAL:
                self._arrivals = True
            elif nudge["type"] == "message" and nudge["data"]:
                feedback = wakeups.read_feedback(nudge["data"])
                self._dealer.windows.learn(feedback)
                self._breakers.learn(feedback)

    def sweep(self) -> bool:
        """One pass. Returns whether another might find more to hand out straight away."""
        fleet = liveness.fleet(self._connection)
        in_flight = outbox.in_flight(self._connection, self._longest_send)
        self._probe(fleet, in_flight)
        queued = sum(each.queued for each in in_flight)
        room = fleet.workers * QUEUED_PER_WORKER - queued
        # RQ charges by the job. While workers have a queue to get through, wait for a full one.
        budget = max(room - room % min(self._batch_size, QUEUED_PER_WORKER), 0)
        now = time.monotonic()
        may_overtake = self._arrivals and now >= self._overtake_at and room > -OVERTAKING
        due = outbox.due_lanes(self._connection) if budget or may_overtake else []
        allowances = self._pacer.allowances(due, in_flight, now)

        prompt = [lane for lane in due if _is_prompt(lane)] if may_overtake else []
        self._arrivals &= not (budget or may_overtake)
        if prompt and (queued >= self._batch_size or len(prompt) < len(due)):
            self._overtake_at = now + OVERTAKE_EVERY_SECONDS
            quotas = self._dealer.deal(prompt, in_flight, fleet.capacity, OVERTAKING, allowances)
            if self._hand_out(quotas, in_flight, at_front=True):
                self._arrivals = True
                if not budget:
                    return False
                in_flight = outbox.in_flight(self._connection, self._longest_send)
                due = [lane for lane in due if not _is_prompt(lane)]

        quotas = self._dealer.deal(due, in_flight, fleet.capacity, budget, allowances)
        return 0 < self._hand_out(quotas, in_flight) < quotas.total() == budget

    def _hand_out(
        self,
        quotas: Counter[outbox.DueLane],
        in_flight: list[outbox.InFlight],
        at_front: bool = False,
    ) -> int:
        if not quotas:
            return 0
        handed = outbox.hand_out(self._connection, quotas, _new_prefix(), self._batch_size)
        batches = defaultdict(list)
        for job in handed:
            batches[job.token].append(job.delivery_id)
        queue.enqueue(self._queue, batches, at_front)

        by_channel = Counter(job.channel_id for job in handed)
        self._dealer.note_handed(by_channel, in_flight)
        self._pacer.spend(by_channel)
        self._busy_channels.update(by_channel)
        return len(handed)

    def _probe(self, fleet: liveness.Fleet, in_flight: list[outbox.InFlight]) -> None:
        """One at a time for each channel, and in all no more than a quarter of the capacity."""
        if self._breakers.open and (now := time.monotonic()) >= self._probe_at:
            self._probe_at = now + POLL_SECONDS / 2
            busy = self._breakers.open.intersection(each.channel_id for each in in_flight)
            room = min(math.ceil(fleet.capacity / 4) - len(busy), PROBES_PER_PASS)
            if room > 0:
                probes = breaker.hand_out_probes(self._connection, _new_prefix(), busy, room)
                queue.enqueue(self._queue, probes)

    def _tidy(self, now: float) -> None:
        if now >= self._reissue_at:
            self._reissue_at = now + 1
            queued = self._queue.get_job_ids()
            if lost := outbox.take_back(self._connection, LOST_AFTER_SECONDS, queued):
                log.warning("jobs_reissued", count=lost)
            self._breakers.refresh()
            liveness.beat(self._id, duty=Duty.SWEEPER)
        if now >= self._forget_at:
            self._forget_at = now + FORGET_WINDOWS_SECONDS
            self._dealer.windows.forget_idle(self._busy_channels)
            self._pacer.forget_idle(now)
            self._busy_channels.clear()


def _is_prompt(lane: outbox.DueLane) -> bool:
    return lane.lane == Lane.FRESH and lane.overdue_seconds < PROMPT_SECONDS


def _new_prefix() -> str:
    return f"{secrets.token_hex(8)}-"
