"""Errors whose messages are written for users. Each interface presents them its own way."""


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

    def describe(self) -> dict[str, object]:
        where = {"field": self.field} if self.field else {}
        return {"code": self.code, "message": self.message, **where}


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
