"""Draining a backlog: against Celery, and in shapes that nothing was tuned to."""

import statistics
from collections.abc import Callable, Iterator

from app import redis_client
from app.settings import current_settings
from benchmarks.celery_workers import POOLS, Pool, celery_client, celery_workers
from benchmarks.results import Ratio, Result
from benchmarks.rig import Rig

COUNT = 50_000
CELERY_COUNT = 8000
CHANNELS = 50


def drain(rig: Rig) -> Iterator[Result]:
    """Deliveries a second out of a backlog, against Celery with requests."""
    for delay, pools in POOLS.items():
        key, ours, theirs = rig.tenant(f"after {delay}", CHANNELS, delay), [], {}
        for pool in pools:  # In turns, so that a slow minute of the machine's costs both.
            ours.append(drained(rig, lambda key=key: rig.backlog(key, COUNT, CHANNELS)))
            theirs[pool] = _celery(rig, key, pool)
        best, work = max(theirs, key=theirs.get), f"Drain, receiver at {delay} ms"
        yield Ratio(work, statistics.median(ours), f"Celery, {best}", theirs[best], "/s", 8)


def shapes(rig: Rig) -> Iterator[Result]:
    """The drain with 1 and 5,000 channels, small and large payloads, and uneven tenants."""
    keys = {count: rig.tenant(f"with {count}", count) for count in (1, CHANNELS, 5000)}
    small = [rig.tenant(f"small {n}", 2) for n in range(200)]

    def of(channels: int, count: int = COUNT, size: int = 1024) -> float:
        return drained(rig, lambda: rig.backlog(keys[channels], count, channels, size))

    def uneven() -> list[str]:
        huge = rig.backlog(keys[CHANNELS], COUNT - 20 * len(small), CHANNELS)
        return huge + [id for key in small for id in rig.backlog(key, 20, 2)]

    before, measured = (
        of(CHANNELS),
        {
            "Drain, one channel": (of(1), 0.5),
            "Drain, 5,000 channels": (of(5000), 0.5),
            "Drain, a huge tenant among 200 small ones": (drained(rig, uneven), None),
            "Drain, 200 B payloads": (of(CHANNELS, size=200), None),
            "Drain, 200 KB payloads": (of(CHANNELS, 4000, 200_000), None),
        },
    )
    usual = (before + of(CHANNELS)) / 2
    for work, (rate, target) in measured.items():
        yield Ratio(work, rate, "50 channels, 1 KB", usual, "/s", target)


def drained(rig: Rig, make_backlog: Callable[[], list[str]]) -> float:
    rig.empty()
    count = len(make_backlog())
    with rig.delivering():
        return rig.sent_a_second(count)


def _celery(rig: Rig, key: str, pool: Pool) -> float:
    rig.empty()
    with celery_client() as celery:
        for id in rig.backlog(key, CELERY_COUNT, CHANNELS):
            celery.send_task("deliver", (id,), queue="staged")
    # Like Restante's, its workers are up and its backlog is whole when the clock starts.
    with celery_workers(rig, pool):
        redis_client.connect(current_settings().redis_url, timeout=10).rename("staged", "celery")
        return rig.sent_a_second(CELERY_COUNT)
