"""Which workers are alive. RQ's own registry does not survive a flush of Redis."""

from sqlalchemy.orm import Mapped

from app.database import Base
from app.models.columns import Now, id_column


class Worker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = id_column("wrk")
    # How many sends it can have in flight.
    capacity: Mapped[int]
    seen_at: Mapped[Now]
