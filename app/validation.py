"""Checks input against msgspec types, and names the field at fault."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from app.errors import Invalid, Refusal

T = TypeVar("T")

# PostgreSQL's text type cannot hold NUL or a lone surrogate.
ONE_LINE = r"\A[^\x00-\x1f\x7f\ud800-\udfff]*\Z"
ANY_TEXT = r"\A[^\x00\ud800-\udfff]*\Z"
_NOT_BLANK = r"\A(?=.*\S)" + ONE_LINE
_TRIMMED = rf"(?={ONE_LINE})\S(.*\S)?\Z"

_PATTERN_MEANINGS = {
    ONE_LINE: "Expected one line of text, without control characters",
    ANY_TEXT: "Expected text without NUL characters",
    _NOT_BLANK: "Expected one line of text that is not blank",
    _TRIMMED: "Expected one line of text, with no space at either end",
}

Name = Annotated[str, Meta(max_length=100, pattern=_TRIMMED)]
Label = Annotated[str, Meta(max_length=255, pattern=_NOT_BLANK)]
Line = Annotated[str, Meta(max_length=1000, pattern=ONE_LINE)]
RateLimit = Annotated[int, Meta(ge=0, le=1_000_000)]


class Input(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A request's body. An unknown field is more likely a typo than something to ignore."""


def decode(body: bytes, shape: type[T]) -> T:
    try:
        body.decode()  # msgspec does not check the parts that it keeps raw.
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        raise _invalid(error, within=None) from None
    except UnicodeDecodeError as error:
        message = f"The body is not valid UTF-8 (byte {error.start})."
        raise Refusal(message, code="malformed_json") from None
    except msgspec.DecodeError as error:
        raise Refusal(f"The body is not JSON. {error}.", code="malformed_json") from None
    except RecursionError:
        raise Invalid("The body is nested too deeply.", code="too_deep") from None


def convert(value: Any, shape: Any, *, within: str | None = None, from_text: bool = False) -> Any:
    """Check a value that is already parsed. `from_text` also reads "5" as a number."""
    try:
        return msgspec.convert(value, shape, strict=not from_text)
    except msgspec.ValidationError as error:
        raise _invalid(error, within) from None
    except UnicodeEncodeError:
        raise Invalid("Expected valid Unicode text.", field=within) from None


def given_fields(changes: msgspec.Struct) -> dict[str, Any]:
    """The fields of a partial update that the caller set."""
    fields = msgspec.structs.asdict(changes)
    return {name: value for name, value in fields.items() if value is not msgspec.UNSET}


def _invalid(error: msgspec.ValidationError, within: str | None) -> Invalid:
    problem, _, location = str(error).partition(" - at `")
    path = [within, location.rpartition("$")[2].strip(".`")]
    if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem):
        path.append(named[2][:100])
        problem = "Unknown field" if "unknown" in named[1] else "This field is required"
    for pattern, meaning in _PATTERN_MEANINGS.items():
        if problem.endswith(repr(pattern)):
            problem = meaning
    field = ".".join(filter(None, path)).replace(".[", "[") or None
    problem = problem[:300].rstrip(".")
    return Invalid(f"{field}: {problem}." if field else f"{problem}.", field=field)
