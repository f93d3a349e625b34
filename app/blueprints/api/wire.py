"""What all API routes share: authentication, and reading and writing JSON."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from flask import Blueprint, Response, g, request
from msgspec import Meta

from app.errors import Invalid
from app.services import keys
from app.services.filters import filled
from app.services.paging import MAX_PAGE_SIZE, Page, Paging
from app.validation import Label, convert, decode

T = TypeVar("T")

blueprint = Blueprint("api", __name__, url_prefix="/api/v1")

_PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)]


@blueprint.before_request
def authenticate() -> None:
    token = keys.bearer_token(request.headers.get("Authorization", ""))
    g.actor, g.sender = keys.authenticate(token, header("Restante-Tenant"))
    # A filter in the URL of a write would be ignored, and the write would reach too far.
    if request.method != "GET" and request.query_string:
        name = next(iter(request.args), "query")
        raise Invalid(f"{name}: Put this in the JSON body, not in the URL.", field=name)


def header(name: str) -> str | None:
    """A blank one, as from an unset variable, is refused: it must not pass for none."""
    if (value := request.headers.get(name)) is None:
        return None
    # WSGI reads every header as Latin-1.
    text: str = convert(value.encode("latin-1").decode(errors="replace"), Label, within=name)
    return text


def body(shape: type[T]) -> T:
    return decode(request.get_data(cache=False) or b"{}", shape)


def query(*filters: str) -> tuple[dict[str, str], Paging]:
    """A list's filters and paging. An unknown or repeated one is refused, never ignored."""
    known = (*filters, "limit", "cursor")
    for name, values in request.args.lists():
        if name not in known:
            raise Invalid(f"{name}: Unknown filter. Use {', '.join(known)}.", field=name)
        if len(values) > 1 or not (values[0].strip() or name == "cursor"):
            raise Invalid(f"{name}: Give this one value, or leave it out.", field=name)
    limit = convert(request.args.get("limit") or 50, _PageSize, within="limit", from_text=True)
    return filled(request.args, filters), Paging(limit, request.args.get("cursor"))


def reply(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, content_type="application/json")


def page_reply(page: Page[T], present: Callable[[T], Any]) -> Response:
    return reply({"data": [present(item) for item in page.items], "next_cursor": page.next_cursor})


def fields(row: object, names: str) -> dict[str, Any]:
    return {name: getattr(row, name) for name in names.split()}
