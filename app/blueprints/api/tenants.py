from typing import Any

from flask import Response, g

from app.blueprints.api.wire import blueprint, body, fields, page_reply, query, reply
from app.blueprints.urls import link_url
from app.models import Tenant
from app.services import links, tenants


@blueprint.post("/tenants")
def create_tenant() -> Response:
    tenant, token = tenants.create_tenant(g.actor, body(tenants.NewTenant))
    return reply(_present(tenant) | {"api_key": token}, 201 if token else 200)


@blueprint.get("/tenants")
def list_tenants() -> Response:
    filters, paging = query("q")
    return page_reply(tenants.list_tenants(g.actor, paging, filters.get("q")), _present)


@blueprint.get("/tenants/<id:tenant_id>")
def get_tenant(tenant_id: str) -> Response:
    return reply(_present(tenants.find_tenant(g.actor, tenant_id)))


@blueprint.patch("/tenants/<id:tenant_id>")
def update_tenant(tenant_id: str) -> Response:
    return reply(_present(tenants.update_tenant(g.actor, tenant_id, body(tenants.TenantChanges))))


@blueprint.post("/tenants/<id:tenant_id>/portal-links")
def create_portal_link(tenant_id: str) -> Response:
    link, token = links.portal_link(g.actor, tenant_id, body(links.NewPortalLink))
    return reply({"url": link_url(token)} | fields(link, "role expires_at"), 201)


def _present(tenant: Tenant) -> dict[str, Any]:
    return fields(tenant, "id name external_id rate_limit suspended created_at")
