"""Takes up the deliveries of workers that never reported back."""

import structlog

from app.causes import Cause
from app.channels.outcome import Outcome, Verdict
from app.database import db
from app.services import transitions, wakeups
from app.settings import Settings

log = structlog.get_logger()

_INTERRUPTED = Outcome(
    Verdict.INTERRUPTED,
    Cause.INTERNAL_ERROR,
    "The worker stopped before it recorded this attempt; the request may have arrived",
)


def recover(settings: Settings) -> int:
    """End every expired lease and make its delivery due again. Returns how many there were."""
    recovered = 0
    while settings.recovery_enabled:
        connection = db.session.connection()
        leases = transitions.take_over_expired(
            connection, settings.recovery_after_seconds, settings.recovery_batch_size
        )
        if not leases:
            break
        transitions.record(connection, [(lease, _INTERRUPTED) for lease in leases])
        db.session.commit()
        wakeups.wake_sweeper()
        recovered += len(leases)
        for lease in leases:
            log.warning(
                "lease_expired",
                tenant=lease.tenant_id,
                delivery=lease.delivery_id,
                attempt=lease.attempts,
                correlation_id=lease.correlation_id,
            )
    db.session.commit()
    return recovered
