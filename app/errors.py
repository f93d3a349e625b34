"""Errors whose messages are written for users. Each interface presents them its own way."""

import msgspec
from msgspec import UNSET, UnsetType


class Problem(msgspec.Struct):
    """`code` is stable and `message` is for people. `field` is there when one is at fault."""

    code: str
    message: str
    field: str | UnsetType = UNSET


class SetupError(Exception):
    """The process cannot run as configured. One line: the cause, then the remedy."""


class Refusal(Exception):
    """A request that was turned down and changed nothing."""

    status = 400
    code = "bad_request"

    def __init__(self, message: str, *, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.code = code or self.code

    @property
    def problem(self) -> Problem:
        return Problem(self.code, self.message, self.field or UNSET)

    def describe(self) -> dict[str, object]:
        """For a stream's reply, which has no headers to carry any of it."""
        return dict(msgspec.to_builtins(self.problem))


class Unauthorized(Refusal):
    status = 401
    code = "unauthorized"


class Forbidden(Refusal):
    status = 403
    code = "forbidden"


class NotFound(Refusal):
    status = 404
    code = "not_found"


class Conflict(Refusal):
    status = 409
    code = "conflict"


class TooLarge(Refusal):
    status = 413
    code = "too_large"


class Invalid(Refusal):
    status = 422
    code = "invalid"


class RateLimited(Refusal):
    status = 429
    code = "rate_limited"

    def __init__(self, message: str, *, retry_after: int, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.retry_after = retry_after

    def describe(self) -> dict[str, object]:
        return super().describe() | {"retry_after": self.retry_after}


class Overloaded(RateLimited):
    status = 503
    code = "unavailable"
