"""Prometheus metrics. They are kept in PostgreSQL, so every process reports the same."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from app.database import run_alone
from app.services.actors import Actor, Permission

CONTENT_TYPE = CONTENT_TYPE_LATEST

STUCK_AT_START = "restante_recovery_stuck_at_start"
RECOVERED = "restante_recovery_recovered_total"
FAILED = "restante_recovery_failed_total"

_HELP = {
    STUCK_AT_START: "Deliveries that were stuck in sending when a sweeper last started.",
    RECOVERED: "Stuck deliveries that were sent, or went back on their retry schedule.",
    FAILED: "Stuck deliveries that became dead letters.",
}

_UPSERT = "INSERT INTO counters VALUES (%(name)s, %(n)s) ON CONFLICT (name) DO UPDATE SET value = "


def add(name: str, count: int) -> None:
    run_alone(_UPSERT + "counters.value + excluded.value", name=name, n=count)


def store(name: str, value: int) -> None:
    run_alone(_UPSERT + "excluded.value", name=name, n=value)


class _Stored:
    def collect(self) -> Iterator[Metric]:
        values = {row.name: row.value for row in run_alone("SELECT name, value FROM counters")}
        for name, help_text in _HELP.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(name, help_text, value=values.get(name, 0))


def exposition(actor: Actor) -> bytes:
    actor.require(Permission.MANAGE_TENANTS)
    return generate_latest(_Stored())
