"""Turns every failure into JSON for programs, or a page for people."""

import structlog
from flask import Flask, Response, make_response, render_template, request
from flask.typing import ResponseReturnValue
from flask_login import current_user
from flask_wtf.csrf import CSRFError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from app.blueprints.api.wire import reply
from app.blueprints.pages.access import to_login
from app.database import UNAVAILABLE, outage_reason
from app.errors import RateLimited, Refusal

log = structlog.get_logger()


def init_app(app: Flask) -> None:
    app.register_error_handler(Refusal, _refused)
    app.register_error_handler(CSRFError, _form_expired)
    app.register_error_handler(HTTPException, _http_error)
    for kind in UNAVAILABLE:
        app.register_error_handler(kind, _database_away)


def _refused(error: Refusal) -> Response:
    response = _respond(error.status, error.code, error.message, error.field)
    if isinstance(error, RateLimited):
        response.headers["Retry-After"] = str(error.retry_after)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _http_error(error: HTTPException) -> Response:
    code, message = error.name.lower().replace(" ", "_"), error.description or error.name
    if isinstance(error, RequestEntityTooLarge):
        code, message = "too_large", f"A request may have {request.max_content_length:,} bytes."
    response = _respond(error.code or 500, code, message)
    response.headers.extend(pair for pair in error.get_headers() if pair[0] != "Content-Type")
    return response


def _form_expired(_error: CSRFError) -> ResponseReturnValue:
    if request.blueprint != "auth" and not current_user.is_authenticated:
        return to_login()
    message = "This form has expired, so nothing was changed. Reload the page and try again."
    return _respond(400, "form_expired", message)


def _database_away(error: Exception) -> Response:
    log.warning("database_unavailable", task="web", error=outage_reason(error))
    response = _respond(503, "unavailable", "The database is unavailable. Try again shortly.")
    response.headers["Retry-After"] = "5"
    return response


def _respond(status: int, code: str, message: str, field: str | None = None) -> Response:
    if request.path.startswith("/api/") or request.blueprint == "probes":
        where = {"field": field} if field else {}
        return reply({"error": {"code": code, "message": message, **where}}, status)
    if "HX-Request" in request.headers:
        return Response(message, status, mimetype="text/plain")
    return make_response(render_template("error.html", status=status, message=message), status)
