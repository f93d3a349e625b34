"""People who sign in."""

from functools import cache

import argon2
import email_validator
import sqlalchemy as sa

from app.database import db
from app.errors import Invalid
from app.models import STAFF_ROLES, TENANT_ROLES, User
from app.services import audit
from app.services.actors import Actor, Permission
from app.services.uniqueness import unique

MIN_PASSWORD_LENGTH = 8
MAX_PASSWORD_LENGTH = 1000

_hasher = argon2.PasswordHasher()
# Self-hosted installs do have addresses such as ops@corp.local; no mail is sent to them.
email_validator.SPECIAL_USE_DOMAIN_NAMES.clear()


def create_user(actor: Actor, email: str, password: str, role: str, tenant_id: str | None) -> User:
    """Staff, if there is no tenant."""
    actor.require(Permission.MANAGE_TEAM if tenant_id else Permission.MANAGE_TENANTS)
    roles = TENANT_ROLES if tenant_id else STAFF_ROLES
    if role not in roles:
        who = "A tenant's user" if tenant_id else "A member of staff"
        raise Invalid(f"{who} has one of the roles {', '.join(roles)}.", field="role")
    user = User(
        email=_checked_email(email),
        password_hash=_hash_password(password),
        role=role,
        tenant_id=tenant_id,
    )
    with unique("email", f"There is already a user {user.email}."):
        db.session.add(user)
    audit.add(actor, "create", "user", user.id, tenant_id, email=user.email, role=role)
    db.session.commit()
    return user


def check_login(email: str, password: str) -> User | None:
    user = db.session.scalar(
        sa.select(User).where(sa.func.lower(User.email) == sa.func.lower(email.strip()))
    )
    try:
        # An unknown address takes as long as a wrong password, and so gives nothing away.
        _hasher.verify(user.password_hash if user else _decoy_hash(), password)
    except argon2.exceptions.VerificationError:
        return None
    return user


def user_of_session(session_token: str) -> User | None:
    return db.session.scalar(sa.select(User).where(User.session_token == session_token))


def staff_exists() -> bool:
    return bool(db.session.scalar(sa.select(sa.exists().where(User.tenant_id.is_(None)))))


@cache
def _decoy_hash() -> str:
    return _hasher.hash("")


def _hash_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise Invalid(
            f"A password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH:,} characters.",
            field="password",
        )
    return _hasher.hash(password)


def _checked_email(email: str) -> str:
    try:
        return email_validator.validate_email(
            email.strip(), check_deliverability=False, globally_deliverable=False
        ).normalized
    except email_validator.EmailNotValidError as error:
        raise Invalid(str(error), field="email") from None
