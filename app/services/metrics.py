"""Prometheus metrics. They are kept in PostgreSQL, so every process reports the same."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest

from app.database import run_alone
from app.services.actors import Actor, Permission

CONTENT_TYPE = CONTENT_TYPE_LATEST
Labels = tuple[tuple[str, str], ...]

STUCK_AT_START = "restante_recovery_stuck_at_start"
RECOVERED = "restante_recovery_recovered_total"
FAILED = "restante_recovery_failed_total"

_HELP = {
    STUCK_AT_START: "Deliveries that were stuck in sending when a sweeper last started.",
    RECOVERED: "Stuck deliveries that were sent, or went back on their retry schedule.",
    FAILED: "Stuck deliveries that became dead letters.",
}

_UPSERT = "INSERT INTO counters VALUES (%(name)s, %(n)s) ON CONFLICT (name) DO UPDATE SET value = "

_SUMS = """
sum(new) AS new, sum(duplicate) AS duplicate, sum(unchecked) AS unchecked,
sum(source_limited) AS source_limited, sum(tenant_limited) AS tenant_limited, max(peak) AS peak
"""
_FOLD = f"""
WITH taken AS (DELETE FROM ingest_counts RETURNING *)
INSERT INTO ingest_counts
SELECT tenant_id, source_id, transport, {_SUMS} FROM taken GROUP BY 1, 2, 3
"""
_INGEST = f"""
SELECT (SELECT name FROM tenants WHERE id = tenant_id) AS tenant,
       coalesce((SELECT name FROM sources WHERE id = source_id), source_id) AS source,
       transport, {_SUMS}
FROM ingest_counts GROUP BY tenant_id, source_id, transport
"""
_INGEST_HELP = {
    "restante_messages_total": "Messages that came in, by way and by result.",
    "restante_dedupe_collapsed_total": "Messages that were duplicates.",
    "restante_dedupe_count_max_observed": "The largest burst of a source so far.",
    "restante_tenant_dedupe_count_max_observed": "The largest burst of a tenant so far.",
    "restante_rate_limit_hits_total": "Messages that a rate limit refused.",
    "restante_ingest_unchecked_total": "Messages accepted unchecked, with Redis away.",
}


def fold_ingest_counts() -> None:
    run_alone(_FOLD)


def add(name: str, count: int) -> None:
    run_alone(_UPSERT + "counters.value + excluded.value", name=name, n=count)


def store(name: str, value: int) -> None:
    run_alone(_UPSERT + "excluded.value", name=name, n=value)


class _Stored:
    def collect(self) -> Iterator[Metric]:
        values = {row.name: row.value for row in run_alone("SELECT name, value FROM counters")}
        samples: dict[str, Counter[Labels]] = {name: Counter() for name in _HELP | _INGEST_HELP}
        for name in _HELP:
            samples[name][()] = values.get(name, 0)
        for row in run_alone(_INGEST):
            for name, labels, value in _ingest_samples(row):
                key, found = tuple(labels.items()), samples[f"restante_{name}"]
                found[key] = (
                    found[key] + value if name.endswith("_total") else max(found[key], value)
                )
        for name, help_text in (_HELP | _INGEST_HELP).items():
            kind = "counter" if name.endswith("_total") else "gauge"
            family = Metric(name.removesuffix("_total"), help_text, kind)
            for key, value in samples[name].items():
                family.add_sample(name, dict(key), value)
            yield family


def _ingest_samples(row: Any) -> Iterator[tuple[str, dict[str, str], int]]:
    of = {"tenant": row.tenant, "source": row.source}
    limited = {"source": row.source_limited, "tenant": row.tenant_limited}
    results = {
        "accepted": row.new,
        "duplicate": row.duplicate,
        "rate_limited": sum(limited.values()),
    }
    for result, count in results.items():
        yield "messages_total", of | {"transport": row.transport, "result": result}, count
    for scope, count in limited.items():
        yield "rate_limit_hits_total", of | {"scope": scope}, count
    yield "dedupe_collapsed_total", of, row.duplicate
    yield "ingest_unchecked_total", of, row.unchecked
    yield "dedupe_count_max_observed", of, row.peak
    yield "tenant_dedupe_count_max_observed", {"tenant": row.tenant}, row.peak


def exposition(actor: Actor) -> bytes:
    actor.require(Permission.MANAGE_TENANTS)
    return generate_latest(_Stored())
