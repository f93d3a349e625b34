"""Nudges to the sweeper, sent after a commit. Losing one costs only a poll interval."""

import msgspec

from app.redis_client import optional_redis

TOPIC = "restante:wake"


class Feedback(msgspec.Struct, array_like=True):
    """How a channel's latest sends went, which steers how many it may have in flight."""

    answered: int = 0
    unanswered: int = 0
    overloaded: bool = False


def wake_sweeper(feedback: dict[str, Feedback] | None = None) -> None:
    payload = msgspec.json.encode(feedback) if feedback else b""
    optional_redis().attempt(lambda client: client.publish(TOPIC, payload))


def read_feedback(payload: bytes) -> dict[str, Feedback]:
    return msgspec.json.decode(payload, type=dict[str, Feedback]) if payload else {}
