"""Decides, from how tries go, when a channel's circuit breaker opens and closes."""

from collections import defaultdict
from collections.abc import Mapping

import sqlalchemy as sa

from app.services import breaker
from app.services.wakeups import Failure, Feedback
from workers.windows import SMALLEST_WINDOW, Window, Windows

# Different deliveries that must fail with no success between them. Retries count for less, since
# a quiet channel may have nothing but its few bad messages to try.
FIRST_TRIES_TO_OPEN = 5
DELIVERIES_TO_OPEN = 20


class Streak(dict[str, Failure]):
    """A channel's failures since its last success, by delivery."""

    def add(self, failure: Failure) -> None:
        earlier = self.pop(failure.delivery_id, failure)
        failure.first_try |= earlier.first_try
        self[failure.delivery_id] = failure

    @property
    def is_an_outage(self) -> bool:
        first_tries = sum(failure.first_try for failure in self.values())
        return first_tries >= FIRST_TRIES_TO_OPEN or len(self) >= DELIVERIES_TO_OPEN


class Breakers:
    """Open breakers are kept in PostgreSQL. Streaks are not: a new sweeper counts afresh."""

    def __init__(self, connection: sa.Connection, windows: Windows) -> None:
        self._connection, self._windows = connection, windows
        self._streaks: defaultdict[str, Streak] = defaultdict(Streak)
        self.refresh()

    def refresh(self) -> None:
        self.open = breaker.open_channels(self._connection)

    def learn(self, feedback: Mapping[str, Feedback]) -> None:
        for channel_id, latest in feedback.items():
            if channel_id in self.open:
                self._learn_while_open(channel_id, latest)
            elif latest.sent:
                self._streaks.pop(channel_id, None)
            elif latest.failures:
                self._count(channel_id, latest.failures)

    def _count(self, channel_id: str, failures: list[Failure]) -> None:
        streak = self._streaks[channel_id]
        for failure in failures:
            streak.add(failure)
        if streak.is_an_outage:
            del self._streaks[channel_id]
            if breaker.open_breaker(self._connection, channel_id, list(streak.values())):
                self.open.add(channel_id)

    def _learn_while_open(self, channel_id: str, latest: Feedback) -> None:
        if latest.sent:
            breaker.close_breakers(self._connection, [channel_id])
            self.open.remove(channel_id)
            # A receiver that has only just come back must not meet its whole backlog at once.
            self._windows[channel_id] = Window(size=SMALLEST_WINDOW)
        elif latest.failures:
            failure = max(reversed(latest.failures), key=lambda failure: failure.probe)
            breaker.note_failure(self._connection, channel_id, failure)
        else:  # That try told us nothing, so another goes.
            breaker.probe_now(self._connection, channel_id)
