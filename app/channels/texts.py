"""A message as people read it. However it is cut, its (×N) survives."""

from app.channels.contract import Outgoing

_CUT = "..."


def cut(text: str, limit: int, encoding: str = "utf-16-le") -> str:
    """To `limit` UTF-16 units, as the strictest providers count, or bytes if told UTF-8."""
    encoded, width = text.encode(encoding), len(" ".encode(encoding))
    if len(encoded) <= limit * width:
        return text
    return encoded[: (limit - len(_CUT)) * width].decode(encoding, errors="ignore") + _CUT


def title(message: Outgoing, limit: int, encoding: str = "utf-16-le") -> str:
    count = f" (×{message.dedupe_count})" if message.dedupe_count > 1 else ""
    return cut(message.title or message.type, limit - 2 * len(count), encoding) + count


def text(message: Outgoing, limit: int) -> str:
    """The title and the body. A body that has no title stands alone, unless there is a count."""
    has_heading = message.title or not message.body or message.dedupe_count > 1
    heading = title(message, limit - 2 * len(_CUT)) if has_heading else None
    return cut("\n".join(filter(None, (heading, message.body))), limit)
