"""Reading events. They are written with the transitions that they report."""

import sqlalchemy as sa

from app.models import Event
from app.services.actors import Actor, Permission
from app.services.paging import Page, Paging, paginate


def list_events(
    actor: Actor, paging: Paging, type: str | None = None, delivery_id: str | None = None
) -> Page[Event]:
    actor.require(Permission.READ)
    query = sa.select(Event).where(actor.owns(Event.tenant_id))
    if type:
        query = query.where(Event.type == type)
    if delivery_id:
        query = query.where(Event.delivery_id == delivery_id)
    return paginate(query, paging, Event.id)
