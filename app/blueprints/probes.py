"""Probes for load balancers, orchestrators and Prometheus."""

from flask import Blueprint, Response, g

from app.blueprints.api.wire import authenticate
from app.database import run_alone
from app.services import metrics

blueprint = Blueprint("probes", __name__)


@blueprint.get("/healthz")
def alive() -> dict[str, str]:
    return {"status": "ok"}


@blueprint.get("/readyz")
def ready() -> dict[str, str]:
    """Accepting a message takes PostgreSQL alone."""
    run_alone("SELECT FROM jobs LIMIT 0")
    return {"status": "ok"}


@blueprint.get("/metrics")
def read_metrics() -> Response:
    authenticate()
    return Response(metrics.exposition(g.actor), content_type=metrics.CONTENT_TYPE)
