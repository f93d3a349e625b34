"""Sources: a tenant's named senders."""

from collections.abc import Collection

import sqlalchemy as sa
from msgspec import UNSET, UnsetType

from app.database import db
from app.errors import Invalid
from app.models import Source
from app.services import audit, keys
from app.services.actors import Actor, Permission, get_owned
from app.services.changes import assign, unique
from app.services.paging import Page, Paging, paginate
from app.validation import Input, Name, RateLimit, given_fields

DEFAULT_RATE_LIMIT = 100
# In place of a source's id, on a message that reports an event.
EVENT_SOURCE = "restante"
_NAME_TAKEN = "There is already a source with this name."


class NewSource(Input):
    name: Name
    rate_limit: RateLimit = DEFAULT_RATE_LIMIT


class SourceChanges(Input):
    name: Name | UnsetType = UNSET
    rate_limit: RateLimit | UnsetType = UNSET


def create_source(actor: Actor, new: NewSource) -> tuple[Source, str]:
    """Return the source and the token of its first key."""
    actor.require(Permission.MANAGE_KEYS)
    source = Source(tenant_id=actor.require_tenant(), name=new.name, rate_limit=new.rate_limit)
    with unique("name", _NAME_TAKEN):
        db.session.add(source)
    audit.add(actor, "create", "source", source.id, source.tenant_id, name=source.name)
    _, token = keys.add_key(actor, source.name, source.tenant_id, source.id)
    db.session.commit()
    return source, token


def update_source(actor: Actor, source_id: str, changes: SourceChanges) -> Source:
    actor.require(Permission.MANAGE_KEYS)
    source = get_source(actor, source_id)
    fields = given_fields(changes)
    if source.name == keys.DEFAULT_SOURCE != fields.get("name", source.name):
        raise Invalid("name: The default source cannot be renamed.", field="name")
    with unique("name", _NAME_TAKEN):
        changed = assign(source, fields)
    if changed:
        audit.add(actor, "update", "source", source.id, source.tenant_id, **changed)
    db.session.commit()
    return source


def delete_source(actor: Actor, source_id: str) -> None:
    """Its keys go with it. Its messages stay."""
    actor.require(Permission.MANAGE_KEYS)
    source = get_source(actor, source_id)
    if source.name == keys.DEFAULT_SOURCE:
        raise Invalid("The default source cannot be deleted.")
    db.session.delete(source)
    audit.add(actor, "delete", "source", source.id, source.tenant_id, name=source.name)
    db.session.commit()


def source_names(actor: Actor, ids: Collection[str | None]) -> dict[str, str]:
    query = sa.select(Source.id, Source.name).where(
        actor.owns(Source.tenant_id), Source.id.in_(ids)
    )
    return dict(db.session.execute(query).all()) | {EVENT_SOURCE: "Restante's own events"}


def get_source(actor: Actor, source_id: str) -> Source:
    return get_owned(actor, Source, source_id, "source")


def list_sources(actor: Actor, paging: Paging) -> Page[Source]:
    actor.require(Permission.READ)
    return paginate(sa.select(Source).where(actor.owns(Source.tenant_id)), paging, Source.id)
