from flask import Response, g

from app.blueprints.api.wire import blueprint, fields, page_reply, query
from app.services import audit, events


@blueprint.get("/audit")
def list_audit() -> Response:
    filters, paging = query("action", "resource_id")
    names = "tenant_id actor actor_name action resource_type resource_id details created_at"
    page = audit.list_entries(g.actor, paging, filters.get("action"), filters.get("resource_id"))
    return page_reply(page, lambda entry: fields(entry, names))


@blueprint.get("/events")
def list_events() -> Response:
    filters, paging = query("type", "delivery_id")
    names = "id tenant_id type delivery_id retry_count status cause correlation_id created_at"
    page = events.list_events(g.actor, paging, **filters)
    return page_reply(page, lambda event: fields(event, names))
