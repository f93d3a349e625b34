"""Turns every failure into JSON for programs, or a page for people."""

import structlog
from flask import Flask, Response, make_response, render_template, request
from flask.typing import ResponseReturnValue
from flask_login import current_user
from flask_wtf.csrf import CSRFError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from app.blueprints.api.replies import Error
from app.blueprints.api.wire import reply
from app.blueprints.pages.access import to_login
from app.database import UNAVAILABLE, outage_reason
from app.errors import Overloaded, Problem, RateLimited, Refusal

log = structlog.get_logger()


def init_app(app: Flask) -> None:
    app.register_error_handler(Refusal, _refused)
    app.register_error_handler(CSRFError, _form_expired)
    app.register_error_handler(HTTPException, _http_error)
    for kind in UNAVAILABLE:
        app.register_error_handler(kind, _database_away)


def _refused(error: Refusal) -> Response:
    response = _respond(error.status, error.problem)
    if isinstance(error, RateLimited):
        response.headers["Retry-After"] = str(error.retry_after)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _http_error(error: HTTPException) -> Response:
    code, message = error.name.lower().replace(" ", "_"), error.description or error.name
    if isinstance(error, RequestEntityTooLarge):
        code, message = "too_large", _size_limit()
    response = _respond(error.code or 500, Problem(code, message))
    response.headers.extend(pair for pair in error.get_headers() if pair[0] != "Content-Type")
    return response


def _size_limit() -> str:
    if request.mimetype == "multipart/form-data" and not request.path.startswith("/api/"):
        size, parts = request.max_form_memory_size, request.max_form_parts
        return f"The limit is {parts:,} fields in a form, and {size:,} bytes in each."
    return f"The limit is {request.max_content_length:,} bytes in a request."


def _form_expired(_error: CSRFError) -> ResponseReturnValue:
    if request.blueprint != "auth" and not current_user.is_authenticated:
        return to_login()
    message = "This form has expired, so nothing was changed. Reload the page and try again."
    return _respond(400, Problem("form_expired", message))


def _database_away(error: Exception) -> Response:
    log.warning("database_unavailable", task="web", error=outage_reason(error))
    return _refused(Overloaded("The database is unavailable. Try again shortly.", retry_after=5))


def _respond(status: int, problem: Problem) -> Response:
    if request.path.startswith("/api/") or request.blueprint == "probes":
        return reply(Error(problem), status)
    if "HX-Request" in request.headers:
        return Response(problem.message, status, mimetype="text/plain")
    page = render_template("error.html", status=status, message=problem.message)
    return make_response(page, status)
