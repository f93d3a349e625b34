"""The console at ten thousand deliveries and at a million, then a replay of its dead letters."""

import contextvars
import re
import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import click
import sqlalchemy as sa
from flask import current_app

from app.database import db
from app.models import Channel, ReplayRun
from app.services import export, keys, runs, users
from app.services.actors import cli_actor
from app.services.filters import DeliveryFilter
from app.services.groups import group_dead_letters
from benchmarks import history
from benchmarks.rig import Rig, running, scratch_rig, wait_for

SMALL = 10_000
PAGES = {
    "Overview": "",
    "Overview, 30 days": "?period=30d",
    "Deliveries": "deliveries",
    "Deliveries, failed": "deliveries?status=failed",
    "Deliveries by channel": "deliveries?channel=channel+7&tenant=large",
    "Deliveries by cause": "deliveries?cause=dns",
    "Deliveries by type": "deliveries?type=event.3",
    "Deliveries, four filters": "deliveries?status=failed&cause=dns&channel=channel+0&tenant=large",
    "Deliveries, deep page": "deliveries?to=18d",
    "Deliveries of a small tenant": "deliveries?tenant=small",
    "Search": "deliveries?q=order-5000",
    "One delivery": f"deliveries/dlv_{5000:024x}",
    "Messages": "messages",
    "Messages, search": "messages?q=order-5000",
    "Channels": "channels",
}


@click.command()
@click.option("--rows", default=1_000_000, show_default=True, help="A fifth are dead letters.")
def console(rows: int) -> None:
    """Pages as the history grows; grouping, export, and a replay run."""
    with scratch_rig() as rig:
        small, large = _tenant(rig, "small", 2), _tenant(rig, "large", 50)
        open_page = _sign_in()
        history.fill(*small, first=rows, count=500)
        history.fill(*large, first=0, count=SMALL)
        before = {name: _median_ms(partial(open_page, path)) for name, path in PAGES.items()}
        history.fill(*large, first=SMALL, count=rows - SMALL)
        print(f"\n{'Admin page, ms':<32}{SMALL:>10,}{rows:>12,}")
        for name, path in PAGES.items():
            after = _median_ms(partial(open_page, path))
            print(f"{name:<32}{before[name]:>10.1f}{after:>12.1f}{after / before[name]:>8.1f}x")
        _grouping()
        _export()
        _replay_run(rig)


def _tenant(rig: Rig, name: str, channel_count: int) -> tuple[str, list[str]]:
    tenant_id = keys.authenticate(rig.tenant(name, channel_count), None)[0].tenant_id
    query = sa.select(Channel.id).where(Channel.tenant_id == tenant_id).order_by(Channel.id)
    return tenant_id, db.session.scalars(query).all()


def _sign_in() -> Callable[[str], None]:
    form = {"email": "admin@example.com", "password": "benchmark"}
    users.create_user(cli_actor(), *form.values(), "admin", None)
    client = current_app.test_client()
    request = partial(contextvars.Context().run, client.open)  # Each with a context of its own.
    form["csrf_token"] = re.search(r'csrf_token"[^>]*value="(.+?)"', request("/login").text)[1]
    request("/login", method="POST", data=form)

    def open_page(path: str) -> None:
        assert request(f"/admin/{path}").status_code == 200

    return open_page


def _median_ms(work: Callable[[], object], times: int = 9) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1000

    return statistics.median(once() for _ in range(times))


def _grouping() -> None:
    plain = (
        "SELECT channel_id, cause, count(*) FROM deliveries WHERE status = 'failed' GROUP BY 1, 2"
    )
    theirs = _median_ms(lambda: db.session.execute(sa.text(plain)).all())
    ours = _median_ms(lambda: group_dead_letters(cli_actor(), DeliveryFilter()))
    print(f"\nGrouping dead letters: {ours:.0f} ms, {ours / theirs:.1f}x a plain GROUP BY")


def _export() -> None:
    def copy() -> None:
        columns = "d.id, updated_at, t.name, c.name, type, status, cause, last_error, attempts, "
        columns += "retry_count, retried_by, retried_at, sent_at, d.created_at, message_id, "
        columns += "channel_id, provider_message_id"
        joined = (
            "deliveries d JOIN channels c ON c.id = channel_id JOIN tenants t ON t.id = d.tenant_id"
        )
        cursor = db.session.connection().connection.driver_connection.cursor()
        with cursor.copy(f"COPY (SELECT {columns} FROM {joined}) TO STDOUT (FORMAT csv)") as rows:
            sum(map(len, rows))

    def ours(where: DeliveryFilter) -> int:
        return sum(map(len, export.csv_chunks(cli_actor(), where)))

    theirs, taken = _median_ms(copy, 1), _median_ms(partial(ours, DeliveryFilter()), 1)
    peaks = []
    for where in (DeliveryFilter(type="event.3"), DeliveryFilter()):
        tracemalloc.start()
        size = ours(where)
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB for {size / 1e6:.0f} MB")
        tracemalloc.stop()
    print(f"Export: {taken / 1000:.1f} s, {theirs / taken:.2f} of a plain COPY's rate")
    print(f"  Python's peak memory: {'; '.join(peaks)}")


def _replay_run(rig: Rig) -> None:
    def finished() -> bool:
        db.session.commit()
        return db.session.scalar(sa.select(ReplayRun.ended_at)) is not None

    with running(rig.part("sweeper"), rig.part("worker"), rig.part("worker")):
        started = time.perf_counter()
        run = runs.start_run(cli_actor(), DeliveryFilter())
        wait_for(finished)
        seconds = time.perf_counter() - started
    sent, seen = runs.get_progress(cli_actor(), run.id).sent, rig.report()
    assert sent == seen["requests"] == seen["distinct"], (sent, seen)
    print(f"Replay run: {sent:,} sent in {seconds:.0f} s, {sent / seconds:,.0f}/s")
