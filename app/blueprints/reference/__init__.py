"""This API's description, for programs and for people. Neither takes a key."""

from functools import cache
from typing import Any

from flask import Response, current_app, render_template

from app.blueprints.api.routing import Routes
from app.blueprints.reference import openapi
from app.blueprints.reference.page import Reference
from app.blueprints.urls import public_url

route = Routes("reference")
blueprint = route.blueprint


@route("GET", "/openapi.json", "Get the OpenAPI document")
def get_openapi() -> dict[str, Any]:
    return _document()


@route("GET", "/docs", "Read this reference", media_type="text/html")
def get_docs() -> Response:
    reference = Reference(_document(), public_url())
    return Response(render_template("reference.html", reference=reference))


@cache
def _document() -> dict[str, Any]:
    return openapi.document(current_app.url_map.iter_rules())
