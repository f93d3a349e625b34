"""Tenants."""

import sqlalchemy as sa

from app.database import db
from app.errors import NotFound
from app.models import Source, Tenant
from app.services import audit, keys
from app.services.actors import Actor, Permission
from app.services.uniqueness import unique
from app.validation import Input, Name, RateLimit

DEFAULT_RATE_LIMIT = 1000


class NewTenant(Input):
    name: Name
    rate_limit: RateLimit = DEFAULT_RATE_LIMIT


def create_tenant(actor: Actor, new: NewTenant) -> tuple[Tenant, str]:
    """Return the tenant and the token of its first key."""
    actor.require(Permission.MANAGE_TENANTS)
    tenant = Tenant(name=new.name.strip(), rate_limit=new.rate_limit)
    with unique("name", f"There is already a tenant named {tenant.name!r}."):
        db.session.add(tenant)
    # The tenant's own keys send as this source, so only the tenant's limit holds them back.
    db.session.add(Source(tenant_id=tenant.id, name=keys.DEFAULT_SOURCE, rate_limit=0))
    audit.add(actor, "create", "tenant", tenant.id, tenant.id, name=tenant.name)
    _, token = keys.add_key(actor, "First key", tenant.id)
    db.session.commit()
    return tenant, token


def find_tenant(actor: Actor, name_or_id: str) -> Tenant:
    actor.require(Permission.READ)
    named = sa.func.lower(Tenant.name) == sa.func.lower(name_or_id)
    tenant = db.session.scalar(
        sa.select(Tenant)
        .where(actor.owns(Tenant.id), (Tenant.id == name_or_id) | named)
        .order_by(Tenant.id != name_or_id)
    )
    if tenant is None:
        raise NotFound(f"There is no tenant {name_or_id!r}.", field="tenant")
    return tenant


def tenant_names(actor: Actor) -> dict[str, str]:
    actor.require(Permission.READ)
    query = sa.select(Tenant.id, Tenant.name).where(actor.owns(Tenant.id))
    return dict(db.session.execute(query.order_by(sa.func.lower(Tenant.name))).all())
