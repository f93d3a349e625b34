# Example alerts for Restante. Load this file through `rule_files` in prometheus.yml.
# Every web process reports the same figures, so they are combined with max, never with sum.
groups:
  - name: restante
    rules:
      - alert: RestanteUnreachable
        expr: absent(up{job="restante"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No web process answers /metrics. It, or PostgreSQL, is down.

      - alert: RestanteNoWorker
        expr: max(restante_live_workers) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is running. Messages are accepted, and wait.

      - alert: RestanteNoSweeper
        expr: max(restante_live_sweepers{state="leading"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No sweeper is handing out deliveries. It, or Redis, is down.

      - alert: RestanteFallingBehind
        expr: max(restante_oldest_due_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A delivery has been due for {{ $value | humanizeDuration }}.

      - alert: RestanteChannelDown
        expr: max by (tenant) (restante_open_breakers) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has {{ $value }} channel(s) down."

      - alert: RestanteNewDeadLetters
        expr: max by (tenant) (delta(restante_dead_letters[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has new dead letters."

      - alert: RestanteAcceptingUnchecked
        expr: max(increase(restante_ingest_unchecked_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Redis is away, so messages are accepted with no dedupe and no rate limit.
