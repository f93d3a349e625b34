"""Column types that the tables share."""

from datetime import datetime
from typing import Annotated, Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from app.ids import new_id

# Compared bytewise: ids sort by time, and indexes never call the locale.
BYTEWISE = sa.Text(collation="C")

Key = Annotated[str, mapped_column(BYTEWISE)]
Now = Annotated[datetime, mapped_column(server_default=sa.func.now())]
Zero = Annotated[int, mapped_column(server_default="0")]
Off = Annotated[bool, mapped_column(server_default=sa.false())]


def id_column(prefix: str) -> Mapped[str]:
    return mapped_column(BYTEWISE, primary_key=True, default=lambda: new_id(prefix))


def belongs_to(table: str, **options: Any) -> Mapped[Any]:
    return mapped_column(BYTEWISE, sa.ForeignKey(f"{table}.id", ondelete="CASCADE"), **options)


def partial_index(name: str, *columns: Any, where: str, unique: bool = False) -> sa.Index:
    return sa.Index(name, *columns, postgresql_where=sa.text(where), unique=unique)
