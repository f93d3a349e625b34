from typing import Any

from flask import Response, g

from app.blueprints.api.wire import blueprint, body, fields, page_reply, query, reply
from app.models import Source
from app.services import sources


@blueprint.post("/sources")
def create_source() -> Response:
    saved = sources.create_source(g.actor, body(sources.NewSource))
    return reply(_present_saved(saved), 201)


@blueprint.get("/sources")
def list_sources() -> Response:
    _, paging = query()
    return page_reply(sources.list_sources(g.actor, paging), _present)


@blueprint.get("/sources/<id:source_id>")
def get_source(source_id: str) -> Response:
    return reply(_present(sources.get_source(g.actor, source_id)))


@blueprint.patch("/sources/<id:source_id>")
def update_source(source_id: str) -> Response:
    return reply(
        _present_saved(sources.update_source(g.actor, source_id, body(sources.SourceChanges)))
    )


@blueprint.delete("/sources/<id:source_id>")
def delete_source(source_id: str) -> Response:
    sources.delete_source(g.actor, source_id)
    return Response(status=204)


def _present(source: Source) -> dict[str, Any]:
    return fields(
        source,
        "id tenant_id name rate_limit dedupe_window_seconds dedupe_mode collapse_interval_seconds "
        "derive_dedupe_key max_connections require_signature created_at",
    )


def _present_saved(saved: sources.Saved) -> dict[str, Any]:
    shown_once = fields(saved, "api_key signing_secret")
    return _present(saved.source) | {name: value for name, value in shown_once.items() if value}
