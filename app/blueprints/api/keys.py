from typing import Any

from flask import Response, g

from app.blueprints.api.wire import blueprint, body, fields, page_reply, query, reply
from app.models import ApiKey
from app.services import keys


@blueprint.post("/keys")
def create_key() -> Response:
    # A staff key must name a tenant: forgetting the header must not mint another staff key.
    g.actor.require_tenant()
    key, token = keys.create_key(g.actor, body(keys.NewKey))
    return reply(_present(key) | {"api_key": token}, 201)


@blueprint.get("/keys")
def list_keys() -> Response:
    _, paging = query()
    return page_reply(keys.list_keys(g.actor, paging), _present)


@blueprint.delete("/keys/<id:key_id>")
def revoke_key(key_id: str) -> Response:
    return reply(_present(keys.revoke_key(g.actor, key_id)))


def _present(key: ApiKey) -> dict[str, Any]:
    return fields(key, "id tenant_id source_id name hint created_at last_used_at revoked_at")
