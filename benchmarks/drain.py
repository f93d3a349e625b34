"""Drains a backlog through Restante, and the same work through Celery."""

import statistics
import timeit
from collections.abc import Sequence

import click
from celery import Celery

from app import redis_client
from app.database import hot_connection, run_alone
from app.services import liveness, recovery
from app.settings import current_settings
from benchmarks.rig import Rig, running, scratch_rig, wait_for

TARGET = 5
WORKERS = 2
# Pool, worker commands and concurrency of each, by the receiver's delay. The best one counts.
CELERY_POOLS = {
    0: [("prefork", 1, 4), ("prefork", 2, 2), ("gevent", 2, 20)],
    100: [("gevent", 2, 100), ("gevent", 2, 200), ("threads", 2, 64)],
}


@click.command()
@click.option("--count", default=50_000, show_default=True, help="Deliveries in Restante's runs.")
@click.option("--celery-count", default=8000, show_default=True, help="0 leaves Celery out.")
@click.option("--channels", default=50, show_default=True)
@click.option("--size", default=1024, show_default=True, help="Bytes in a payload.")
@click.option("--runs", default=3, show_default=True, help="Restante's median of these counts.")
def drain(count: int, celery_count: int, channels: int, size: int, runs: int) -> None:
    """Deliveries a second out of a backlog, against Celery with requests."""
    ratios = []
    with scratch_rig() as rig:

        def backlog(delay_ms: int, count: int) -> list[str]:
            rig.empty()
            return rig.backlog(rig.tenant("drain", channels, delay_ms), count, channels, size)

        backlog(0, count)
        passes = timeit.repeat(recovery.recover, number=1, repeat=9)
        print(f"A recovery pass with nothing stuck: {statistics.median(passes) * 1000:.1f} ms")

        for delay_ms, pools in CELERY_POOLS.items():
            print(f"\nReceiver answers after {delay_ms} ms; {channels} channels, {size} bytes")
            rates = [_restante(rig, backlog(delay_ms, count)) for _ in range(runs)]
            ours, each_run = statistics.median(rates), ", ".join(f"{rate:,.0f}" for rate in rates)
            print(f"  {f'Restante, {WORKERS} workers':<28}{ours:>8,.0f}/s  (median of {each_run})")
            best = 0.0
            for pool in pools if celery_count else ():
                best = max(best, rate := _celery(rig, backlog(delay_ms, celery_count), *pool))
                print(f"  {'Celery, {} {} x {}'.format(*pool):<28}{rate:>8,.0f}/s")
            if best:
                ratios.append(ours / best)
                print(f"  {'Ratio to the best':<28}{ratios[-1]:>8.1f}x  (target {TARGET}x)")
    if min(ratios, default=TARGET) < TARGET:
        raise SystemExit(1)


def _restante(rig: Rig, ids: Sequence[str]) -> float:
    def workers_are_up() -> bool:
        with hot_connection() as connection:
            return liveness.fleet(connection).workers == WORKERS

    with running(*(rig.part("worker") for _ in range(WORKERS))):
        wait_for(workers_are_up)
        with running(rig.part("sweeper")):
            return _rate(rig, len(ids))


def _celery(rig: Rig, ids: Sequence[str], pool: str, commands: int, concurrency: int) -> float:
    url = current_settings().redis_url
    redis = redis_client.connect(url, timeout=10)
    redis.flushall()
    with Celery(broker=url.replace("unix://", "redis+socket://")) as celery:
        for id in ids:
            celery.send_task("deliver", (id,), queue="staged")
        worker = (
            f"-m celery -A benchmarks.celery_baseline worker -P {pool} -c {concurrency} -l ERROR "
            "--without-gossip --without-mingle --without-heartbeat -n"
        ).split()
        with running(*(rig.child(*worker, f"worker{n}@benchmark") for n in range(commands))):
            # Like Restante's, its workers are up and its backlog is whole when the clock starts.
            wait_for(lambda: len(celery.control.ping()) == commands)
            redis.rename("staged", "celery")
            return _rate(rig, len(ids))


def _rate(rig: Rig, count: int) -> float:
    """From the first request at the receiver until the last outcome is recorded."""
    live = "SELECT FROM deliveries WHERE status = '{}' ORDER BY updated_at DESC LIMIT 1"
    wait_for(lambda: not any(run_alone(live.format(status)) for status in ("pending", "sending")))
    [(sent, last)] = run_alone(
        "SELECT count(*), max(sent_at) FROM deliveries WHERE status = 'sent'"
    )
    seen = rig.report()
    assert sent == seen["requests"] == seen["distinct"] == count, (sent, seen)
    return count / (last.timestamp() - seen["first"])
