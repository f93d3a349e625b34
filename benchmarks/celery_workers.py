"""Running the Celery baseline's workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from celery import Celery

from app.settings import current_settings
from benchmarks.rig import Rig, running, wait_for


class Pool(NamedTuple):
    kind: str
    commands: int
    concurrency: int

    def __str__(self) -> str:
        return f"{self.kind} {self.commands} x {self.concurrency}"


# By the receiver's delay. The best one counts.
POOLS = {
    0: [Pool("prefork", 1, 4), Pool("prefork", 2, 2), Pool("gevent", 2, 20)],
    100: [Pool("gevent", 2, 100), Pool("gevent", 2, 200), Pool("threads", 2, 64)],
}


def celery_client() -> Celery:
    return Celery(broker=current_settings().redis_url.replace("unix://", "redis+socket://"))


@contextmanager
def celery_workers(rig: Rig, pool: Pool) -> Iterator[None]:
    worker = (
        f"-m celery -A benchmarks.celery_baseline worker -P {pool.kind} -c {pool.concurrency} "
        "-l ERROR --without-gossip --without-mingle --without-heartbeat -n"
    ).split()
    children = [rig.child(*worker, f"worker{n}@benchmark") for n in range(pool.commands)]
    with running(*children), celery_client() as celery:
        wait_for(lambda: len(celery.control.ping()) == pool.commands)
        yield
