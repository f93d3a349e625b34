"""What a message may be, and its limits."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from app.channels.phones import not_a_number, tidied
from app.errors import Invalid, TooLarge
from app.validation import ANY_TEXT, Input, Label, Line, Name

MAX_REQUEST_BYTES = 16 * 1024 * 1024
MAX_DATA_BYTES = 1024 * 1024
MAX_DATA_DEPTH = 64
MAX_BATCH_SIZE = 1000

Severity = Literal["debug", "info", "warning", "error", "critical"]

_ESCAPE = re.compile(rb"\\.")
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class NewMessage(Input):
    type: Label
    data: msgspec.Raw = msgspec.Raw()
    title: Line | None = None
    body: Annotated[str, Meta(max_length=65_536, pattern=ANY_TEXT)] | None = None
    severity: Severity | None = None
    to: Annotated[dict[Name, Line], Meta(max_length=10)] | None = None
    channels: Annotated[list[Name], Meta(min_length=1, max_length=100)] | None = None
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None
    dedupe_key: Label | None = None
    correlation_id: Label | None = None


class NewBatch(Input):
    messages: Annotated[list[NewMessage], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]


def check_limits(message: NewMessage, path: str) -> None:
    """The limits that a type cannot express. `path` locates the message in its request."""
    field, data = f"{path}data", bytes(message.data)
    if len(data) > MAX_DATA_BYTES:
        raise TooLarge(f"{field}: The limit is {MAX_DATA_BYTES:,} bytes.", field=field)
    if _too_deep(data):
        problem = f"{field}: The limit is {MAX_DATA_DEPTH} levels of nesting."
        raise Invalid(problem, field=field, code="too_deep")
    if message.expires_at and not 1970 <= message.expires_at.year < 9999:
        field = f"{path}expires_at"
        raise Invalid(f"{field}: Expected a year from 1970 to 9998.", field=field)
    if message.expires_at:
        message.expires_at = message.expires_at.astimezone(UTC)
    if message.to and "phone" in message.to:
        try:
            message.to["phone"] = tidied(message.to["phone"])
        except ValueError:
            raise not_a_number(f"{path}to.phone") from None


def _too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DATA_DEPTH:
        return False
    outside_strings = b"".join(_ESCAPE.sub(b"", data).split(b'"')[::2])
    brackets = outside_strings.translate(_SQUARE, _NOT_BRACKETS)
    for _ in range(MAX_DATA_DEPTH):  # Each round peels off the innermost level.
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)
