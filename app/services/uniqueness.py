"""Lets PostgreSQL decide what is taken, since a check beforehand could race."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
import sqlalchemy as sa

from app.database import db
from app.errors import Conflict


@contextmanager
def unique(field: str, message: str) -> Iterator[None]:
    """Flush the changes made inside, and refuse them if they repeat a unique value."""
    try:
        yield
        db.session.flush()
    except sa.exc.IntegrityError as error:
        db.session.rollback()
        if isinstance(error.orig, psycopg.errors.UniqueViolation):
            raise Conflict(message, field=field, code=f"{field}_taken") from None
        raise
