"""Which channels get a message, and why the others do not."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import sqlalchemy as sa

from app.channels import ADAPTERS
from app.database import db, run_alone
from app.errors import Invalid
from app.models import Channel, Route, Tenant

_ROUTES_AT_VERSION = """
SELECT channel_id, name, kind, topics FROM routes
WHERE tenant_id = %(tenant)s AND since <= %(version)s AND (until IS NULL OR until > %(version)s)
ORDER BY channel_id
"""


class Skip(StrEnum):
    NOT_NAMED = "not_named"
    TOPIC = "topic_mismatch"
    PERSONAL = "personal"


@dataclass(frozen=True)
class Candidate:
    channel_id: str
    name: str
    kind: str
    topics: tuple[str, ...]

    def skip(self, type: str, addresses: frozenset[str]) -> Skip | None:
        """Why a message that names no channels does not come here."""
        if not _topic_pattern(self.topics).match(type):
            return Skip.TOPIC
        if addresses and ADAPTERS[self.kind].address_field not in addresses:
            return Skip.PERSONAL
        return None


class Router:
    """A tenant's channels at one routing version."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._ids = {each.name.lower(): each.channel_id for each in candidates}
        self._ids |= {each.channel_id: each.channel_id for each in candidates}
        self._matching = lru_cache(maxsize=256)(self._find_matching)

    def route(
        self, type: str, recipient: dict[str, str] | None, named: Sequence[str] | None
    ) -> Sequence[str]:
        if named is None:
            return self._matching(type, frozenset(recipient or ()))
        try:
            return list(dict.fromkeys(self._ids[name.lower()] for name in named))
        except KeyError as unknown:
            raise Invalid(f"There is no channel {unknown}.", code="unknown_channel") from None

    def skipped(
        self, type: str, recipient: dict[str, str] | None, named: Sequence[str] | None
    ) -> list[tuple[Candidate, Skip]]:
        routed, addresses = set(self.route(type, recipient, named)), frozenset(recipient or ())
        return [
            (each, (each.skip(type, addresses) if named is None else None) or Skip.NOT_NAMED)
            for each in self._candidates
            if each.channel_id not in routed
        ]

    def _find_matching(self, type: str, addresses: frozenset[str]) -> list[str]:
        return [each.channel_id for each in self._candidates if not each.skip(type, addresses)]


@lru_cache(maxsize=2000)
def router_at(tenant_id: str, version: int) -> Router:
    rows = run_alone(_ROUTES_AT_VERSION, tenant=tenant_id, version=version)
    return Router([Candidate(id, name, kind, tuple(topics)) for id, name, kind, topics in rows])


def publish_route(channel: Channel) -> None:
    """Start a routing version in which `channel` is as it now stands."""
    version = db.session.scalar(
        sa.update(Tenant)
        .where(Tenant.id == channel.tenant_id)
        .values(routing_version=Tenant.routing_version + 1)
        .returning(Tenant.routing_version)
    )
    db.session.execute(
        sa.update(Route)
        .where(Route.channel_id == channel.id, Route.until.is_(None))
        .values(until=version)
    )
    if channel.deleted_at is None:
        addressing = {"name": channel.name, "kind": channel.kind, "topics": channel.topics}
        db.session.add(
            Route(channel_id=channel.id, since=version, tenant_id=channel.tenant_id, **addressing)
        )


@lru_cache(maxsize=10_000)
def _topic_pattern(topics: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, topics)) or "(?!)")
