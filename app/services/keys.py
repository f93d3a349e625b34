"""API keys. Only a hash is stored; keys are random, so a quick hash is enough."""

import hashlib
import secrets
from dataclasses import dataclass

import sqlalchemy as sa

from app.database import db, run_alone
from app.errors import NotFound, Unauthorized
from app.models import ApiKey, Role
from app.services import audit
from app.services.actors import ROLE_PERMISSIONS, Actor, Permission

DEFAULT_SOURCE = "default"

# All that ingest needs to know, in one round trip.
_AUTHENTICATE = f"""
SELECT k.id, k.name, k.tenant_id IS NULL AS staff, k.source_id IS NOT NULL AS sends_only,
       t.id AS tenant_id, t.rate_limit AS tenant_limit, t.routing_version,
       s.id AS source_id, s.rate_limit AS source_limit
FROM api_keys k
LEFT JOIN LATERAL (
    SELECT * FROM tenants WHERE id = coalesce(k.tenant_id, %(tenant)s)
    UNION ALL
    SELECT * FROM tenants WHERE k.tenant_id IS NULL AND lower(name) = lower(%(tenant)s)
    LIMIT 1
) t ON true
LEFT JOIN LATERAL (
    SELECT * FROM sources WHERE id = k.source_id
    UNION ALL
    SELECT * FROM sources WHERE tenant_id = t.id AND lower(name) = '{DEFAULT_SOURCE}'
    LIMIT 1
) s ON true
WHERE k.key_hash = %(hash)s AND k.revoked_at IS NULL
"""


@dataclass(frozen=True)
class Sender:
    """The source that a key sends as."""

    tenant_id: str
    tenant_limit: int
    source_id: str
    source_limit: int
    routing_version: int


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def add_key(
    actor: Actor, name: str, tenant_id: str | None = None, source_id: str | None = None
) -> tuple[ApiKey, str]:
    """Add a key to the caller's transaction. Its token can never be read again."""
    actor.require(Permission.MANAGE_KEYS if tenant_id else Permission.MANAGE_TENANTS)
    token = f"rst_{secrets.token_hex(24)}"
    key = ApiKey(
        tenant_id=tenant_id, source_id=source_id, name=name, key_hash=_hash(token), hint=token[-4:]
    )
    db.session.add(key)
    db.session.flush()
    audit.add(actor, "create", "api_key", key.id, tenant_id, name=name)
    return key, token


def create_key(
    actor: Actor, name: str, tenant_id: str | None = None, source_id: str | None = None
) -> tuple[ApiKey, str]:
    created = add_key(actor, name, tenant_id, source_id)
    db.session.commit()
    return created


def authenticate(token: str, tenant: str | None) -> tuple[Actor, Sender | None]:
    """`tenant` is the name or id that a staff key acts for."""
    try:
        rows = run_alone(_AUTHENTICATE, hash=_hash(token), tenant=tenant)
    except sa.exc.OperationalError as error:
        if not error.connection_invalidated:
            raise
        # The first request after a restart of PostgreSQL meets a stale connection.
        rows = run_alone(_AUTHENTICATE, hash=_hash(token), tenant=tenant)
    if not rows:
        raise Unauthorized("This API key is unknown or has been revoked.")
    key = rows[0]
    if key.staff and tenant and key.tenant_id is None:
        raise NotFound("There is no tenant with the name or id in the Restante-Tenant header.")
    if key.sends_only:
        permissions = frozenset({Permission.SEND})
    else:
        permissions = ROLE_PERMISSIONS[Role.ADMIN if key.staff else Role.OWNER]
    actor = Actor("api_key", key.id, key.name, permissions, key.tenant_id)
    if key.tenant_id is None:
        return actor, None
    return actor, Sender(
        key.tenant_id, key.tenant_limit, key.source_id, key.source_limit, key.routing_version
    )
