"""Probes for load balancers and orchestrators."""

from flask import Blueprint

from app.database import run_alone

blueprint = Blueprint("probes", __name__)


@blueprint.get("/healthz")
def alive() -> dict[str, str]:
    return {"status": "ok"}


@blueprint.get("/readyz")
def ready() -> dict[str, str]:
    """Accepting a message takes PostgreSQL alone."""
    run_alone("SELECT FROM jobs LIMIT 0")
    return {"status": "ok"}
