"""What adapters for providers' HTTP APIs have in common."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from app.causes import Cause
from app.channels.http import Reply
from app.channels.outcome import Outcome, Verdict
from app.validation import whole_text

Credential = Annotated[
    str, Meta(pattern=whole_text(r"[\x21-\x7e]+", "ASCII text without spaces"), max_length=2000)
]

_BY_STATUS = {
    **dict.fromkeys((401, 403), Cause.UNAUTHORIZED),
    **dict.fromkeys((404, 405, 408, 409), Cause.HTTP_4XX),
    429: Cause.RATE_LIMITED,
}
_BY_CLASS = {3: Cause.REDIRECT, 4: Cause.REJECTED}
_VERDICTS = {
    **dict.fromkeys((Cause.REJECTED, Cause.OPTED_OUT, Cause.BAD_RECIPIENT), Verdict.FAIL),
    Cause.GONE: Verdict.GONE,
}


def accepted(reply: Reply, *id_path: str | int) -> Outcome:
    """It has been accepted even if the provider's id cannot be read."""
    id = dig(reply.json(), *id_path) if id_path else None
    usable = isinstance(id, str | int) and str(id).isprintable() and len(str(id)) <= 255
    outcome = Outcome(Verdict.SENT, status_code=reply.status, reply=reply.body)
    outcome.provider_message_id = str(id) if usable else None
    return outcome


def refused(reply: Reply, cause: Cause | None = None, code: object = None) -> Outcome:
    """By the cause that the provider's own code gives, or else by the status."""
    known = cause is not None
    cause = (
        cause or _BY_STATUS.get(reply.status) or _BY_CLASS.get(reply.status // 100, Cause.HTTP_5XX)
    )
    outcome = reply.failure(_VERDICTS.get(cause, Verdict.RETRY), cause)
    # A server or proxy that failed, or is still at work on it, may have sent the message.
    outcome.maybe_accepted = not known and (reply.status == 409 or reply.status >= 500)
    outcome.opted_out = cause is Cause.OPTED_OUT
    if str(code).isdigit():
        outcome.error = f"{outcome.error}, provider's code {str(code)[:12]}"
    return outcome


def dig(value: Any, *path: str | int) -> Any:
    """A part of parsed JSON, or None where it is not as expected."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def json_body(**fields: Any) -> bytes:
    return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})


def json_headers(token: str | None = None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {token}"} if token else {}
    )
