"""Which channels get a message, and why the others do not."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from itertools import chain

import sqlalchemy as sa

from app.channels import ADAPTERS
from app.database import db, run_alone
from app.errors import Invalid
from app.models import Channel, Route, Tenant
from app.services import vault
from app.services.events import EVENT_TYPES

_ROUTES_AT_VERSION = """
SELECT channel_id, name, adapter, topics, has_default_recipient, fallback_only FROM routes
WHERE tenant_id = %(tenant)s AND since <= %(version)s AND (until IS NULL OR until > %(version)s)
ORDER BY channel_id
"""


class Skip(StrEnum):
    NOT_NAMED = "not_named"
    TOPIC = "topic_mismatch"
    PERSONAL = "personal"
    NO_RECIPIENT = "no_recipient"
    FALLBACK_ONLY = "fallback_only"


@dataclass(frozen=True)
class Candidate:
    channel_id: str
    name: str
    adapter: str
    topics: list[str]
    has_default_recipient: bool
    fallback_only: bool

    def skip(
        self, type: str, addresses: frozenset[str], named: frozenset[str] | None
    ) -> Skip | None:
        """Why a message does not come here. `named` has the ids of the channels that it names."""
        address = ADAPTERS[self.adapter].address_field
        if self.fallback_only:
            return Skip.FALLBACK_ONLY
        if named is not None:
            if self.channel_id not in named:
                return Skip.NOT_NAMED
        elif not _topic_pattern(tuple(self.topics)).match(type):
            return Skip.TOPIC
        elif addresses and address not in addresses:
            return Skip.PERSONAL
        if address and address not in addresses and not self.has_default_recipient:
            return Skip.NO_RECIPIENT
        return None


class Router:
    """A tenant's channels at one routing version."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._known = {each.name.lower(): each for each in candidates}
        self._known |= {each.channel_id: each for each in candidates}
        self._matching = lru_cache(maxsize=256)(self._find_matching)

    def route(
        self, type: str, recipient: dict[str, str] | None, named: Sequence[str] | None
    ) -> Sequence[str]:
        return self._matching(type, frozenset(recipient or ()), self._ids(named))

    def skipped(
        self, type: str, recipient: dict[str, str] | None, named: Sequence[str] | None
    ) -> list[tuple[Candidate, Skip]]:
        message = (type, frozenset(recipient or ()), self._ids(named))
        return [(each, why) for each in self._candidates if (why := each.skip(*message))]

    def subscribers(self, event_type: str) -> list[str]:
        """The channels that name an event in their topics. No glob matches one."""
        return [each.channel_id for each in self._candidates if event_type in each.topics]

    def _ids(self, named: Sequence[str] | None) -> frozenset[str] | None:
        try:
            return (
                None
                if named is None
                else frozenset(self._known[it.lower()].channel_id for it in named)
            )
        except KeyError as unknown:
            raise Invalid(f"There is no channel {unknown}.", code="unknown_channel") from None

    def _find_matching(
        self, type: str, addresses: frozenset[str], named: frozenset[str] | None
    ) -> list[str]:
        asked = self._candidates if named is None else map(self._known.__getitem__, sorted(named))
        return [each.channel_id for each in asked if not each.skip(type, addresses, named)]


@lru_cache(maxsize=2000)
def router_at(tenant_id: str, version: int) -> Router:
    rows = run_alone(_ROUTES_AT_VERSION, tenant=tenant_id, version=version)
    return Router([Candidate(*row) for row in rows])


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
        db.session.add(
            Route(
                channel_id=channel.id,
                since=version,
                tenant_id=channel.tenant_id,
                name=channel.name,
                adapter=channel.adapter,
                topics=channel.topics,
                has_default_recipient=bool(
                    getattr(vault.destination_of(channel).config, "to", None)
                ),
                fallback_only=channel.fallback_only,
            )
        )
    naming_events = sa.select(Route.topics).where(
        Route.tenant_id == channel.tenant_id,
        Route.until.is_(None),
        Route.topics.overlap(EVENT_TYPES),
    )
    subscribed = set(EVENT_TYPES) & set(chain.from_iterable(db.session.scalars(naming_events)))
    tenant = sa.update(Tenant).where(Tenant.id == channel.tenant_id)
    db.session.execute(tenant.values(subscribed_events=sorted(subscribed)))


@lru_cache(maxsize=10_000)
def _topic_pattern(topics: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, topics)) or "(?!)")
