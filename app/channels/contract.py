"""What a channel kind must provide: values in, outcome out. No database and no retry loop."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from app.channels.http import Http, Request
from app.channels.outcome import Outcome
from app.channels.signing import SigningKey
from app.validation import Input

ConfigT = TypeVar("ConfigT", bound=Input)

# As `Meta(extra=SECRET)` on a config field: never shown again, and scrubbed from replies.
SECRET = {"secret": True}


class Outgoing(msgspec.Struct, gc=False):
    """A message on its way to one channel."""

    delivery_id: str
    type: str
    created_at: datetime
    data: bytes | None = None
    title: str | None = None
    body: str | None = None
    severity: str | None = None
    recipient: dict[str, str] | None = None
    correlation_id: str | None = None
    dedupe_key: str | None = None
    dedupe_count: int = 1
    expires_at: datetime | None = None


class Destination(msgspec.Struct, Generic[ConfigT], frozen=True):
    """All that is stored encrypted for a channel."""

    config: ConfigT
    signing_keys: tuple[SigningKey, ...] = ()

    def __repr__(self) -> str:
        return "Destination(...)"


class Adapter(ABC, Generic[ConfigT]):
    kind: ClassVar[str]
    label: ClassVar[str]
    config_type: type[ConfigT]
    # The key of a message's `to` that this kind sends to, if any.
    address_field: ClassVar[str | None] = None
    # Whether its channels have a signing secret.
    signs: ClassVar[bool] = False

    @abstractmethod
    def url(self, config: ConfigT) -> str:
        """Where requests go. Secrets must be entered anew when its host changes."""

    @abstractmethod
    def request(self, destination: Destination[ConfigT], message: Outgoing) -> Request:
        """The request that `send` would make now."""

    @abstractmethod
    async def send(
        self, http: Http, destination: Destination[ConfigT], message: Outgoing
    ) -> Outcome: ...

    def secret_fields(self) -> list[str]:
        return [
            field.name
            for field in msgspec.structs.fields(self.config_type)
            if any(meta.extra == SECRET for meta in getattr(field.type, "__metadata__", ()))
        ]

    def secrets(self, destination: Destination[ConfigT]) -> list[str]:
        """Every value that must stay out of replies, errors and logs."""
        found = [key.secret for key in destination.signing_keys]
        for name in self.secret_fields():
            value: Any = getattr(destination.config, name)
            found += value.values() if isinstance(value, dict) else [value] if value else []
        return found
