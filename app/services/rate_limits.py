"""Token buckets for a source and its tenant, in one atomic Redis script."""

import hashlib
import math
from typing import Any

import redis

from app.errors import RateLimited
from app.redis_client import optional_redis
from app.services.keys import Sender

# A bucket holds one second's tokens. A request needs one token in each bucket and may borrow the
# rest from the future, so that a batch larger than a limit can pass whole.
_SCRIPT = """
local clock = redis.call('TIME')
local now, count, levels = clock[1] + clock[2] / 1e6, tonumber(ARGV[3]), {}
for i, key in ipairs(KEYS) do
    local rate = tonumber(ARGV[i])
    if rate > 0 then
        local level, at = unpack(redis.call('HMGET', key, 'level', 'at'))
        levels[i] = level and math.min(rate, level + math.max(now - at, 0) * rate) or rate
        if levels[i] < 1 then return {i, math.ceil((1 - levels[i]) / rate * 1000)} end
    end
end
for i, level in pairs(levels) do
    redis.call('HSET', KEYS[i], 'level', level - count, 'at', string.format('%.6f', now))
    redis.call('EXPIRE', KEYS[i], math.ceil(count / ARGV[i]) + 2)
end
return {}
"""
_SCRIPT_HASH = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()


def admit(sender: Sender, count: int) -> None:
    """Take tokens from both buckets or from neither. With Redis away, everything is admitted."""
    limits = (sender.source_limit, sender.tenant_limit)
    if not any(limits):
        return
    buckets = (f"restante:rate:{sender.source_id}", f"restante:rate:{sender.tenant_id}")

    def take(client: redis.Redis) -> Any:
        try:
            return client.evalsha(_SCRIPT_HASH, 2, *buckets, *limits, count)
        except redis.exceptions.NoScriptError:
            return client.eval(_SCRIPT, 2, *buckets, *limits, count)

    if refusal := optional_redis().attempt(take):
        position, wait_ms = refusal
        raise RateLimited(
            f"This {('source', 'tenant')[position - 1]} is limited to "
            f"{limits[position - 1]:,} messages a second.",
            retry_after=math.ceil(wait_ms / 1000),
        )
