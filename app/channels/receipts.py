"""What providers tell us about a message after they have accepted it."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from app.errors import Unauthorized


class Report(StrEnum):
    ACCEPTED = "accepted"
    DELIVERED = "delivered"
    FAILED = "failed"


@dataclass(frozen=True)
class Receipt:
    """It has a client reference, a provider's id, or both."""

    report: Report
    reference: str | None
    provider_message_id: str | None
    error: str | None = None
    opted_out: bool = False


@dataclass(frozen=True)
class Callback:
    """A provider's request to a channel's receipt URL."""

    # As the provider called it, with its query.
    url: str
    query: Mapping[str, str]
    # Names are in lower case.
    headers: Mapping[str, str]
    body: bytes


def forged() -> Unauthorized:
    return Unauthorized("This receipt's signature or token is wrong.")


def require_match(given: str, *accepted: str) -> None:
    if not any(hmac.compare_digest(given.encode(), each.encode()) for each in accepted):
        raise forged()
