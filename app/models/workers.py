"""Which workers and sweepers are alive. RQ's own registry does not survive a flush of Redis."""

from sqlalchemy.orm import Mapped, mapped_column

from app.database import Base
from app.models.columns import Now, id_column


class Worker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = id_column("wrk")
    # `worker`, `sweeper`, or `standby` for a sweeper that is not sweeping.
    role: Mapped[str] = mapped_column(server_default="worker")
    # Its host and process id.
    place: Mapped[str] = mapped_column(server_default="")
    # Which SECRET_KEY it has; see `vault`.
    key_id: Mapped[str] = mapped_column(server_default="")
    # How many sends it can have in flight.
    capacity: Mapped[int]
    started_at: Mapped[Now]
    seen_at: Mapped[Now]
