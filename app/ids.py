"""Opaque, time-ordered ids: a prefix, microseconds since 1970, and 44 random bits."""

import random
import re
import time
from datetime import datetime

ID_PATTERN = "[a-z]{3}_[0-9a-f]{24}"

is_id = re.compile(ID_PATTERN).fullmatch

_last_tick = 0


def new_id(prefix: str) -> str:
    global _last_tick
    # Strictly rising, so that a batch keeps its order. A race between threads only ties.
    _last_tick = tick = max(time.time_ns() // 1000, _last_tick + 1)
    return f"{prefix}_{tick:013x}{random.getrandbits(44):011x}"


def earliest_id(prefix: str, since: datetime) -> str:
    """What every id made from then on sorts after."""
    return f"{prefix}_{int(since.timestamp() * 1e6):013x}"
