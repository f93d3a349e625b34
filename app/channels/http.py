"""The HTTP client that adapters share. It owns timeouts, the address guard and network errors."""

import asyncio
import errno
import math
import os
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec
from aiohttp import BytesPayload
from werkzeug.http import parse_date
from yarl import URL

from app.causes import Cause
from app.channels.guard import BLOCKED_ERRNO, guarded_sockets
from app.channels.outcome import Outcome, Verdict
from app.settings import Settings

# A reply may be endless or a compressed bomb: only this much is read, and never inflated.
# Providers echo the whole text beside the id that we need.
MAX_READ_BYTES = 32 * 1024

_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_parsed_url = lru_cache(maxsize=8192)(URL)


class Request(msgspec.Struct, gc=False):
    url: str
    headers: dict[str, str]
    body: bytes


class Reply(msgspec.Struct, gc=False):
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> object:
        try:
            return msgspec.json.decode(self.body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    def failure(self, verdict: Verdict, cause: Cause) -> Outcome:
        phrase = next((known.phrase for known in HTTPStatus if known == self.status), "")
        error = f"HTTP {self.status} {phrase}".strip()
        retry_after = parse_retry_after(self.headers.get("Retry-After", ""))
        return Outcome(verdict, cause, error, self.status, self.body, retry_after)


class NoReply(Exception):
    """The request got no answer. The message names the host, never the rest of the URL."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
        self.connected = True


def parse_retry_after(value: str) -> float | None:
    """Seconds to wait, from either form of the header."""
    value = value.strip()
    if value.isascii() and value.isdigit():
        return float(value)
    try:
        moment = parse_date(value)
    except OverflowError:
        return None
    return max((moment - datetime.now(UTC)).total_seconds(), 0) if moment else None


class Http:
    def __init__(self, settings: Settings) -> None:
        self.timeout = settings.send_timeout_seconds
        self.open_socket = guarded_sockets(settings.allowed_networks)
        # For what an adapter keeps between sends, such as an access token.
        self.memory: dict[object, Any] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self.open_socket),
            # Tenants share this session, so it must remember nothing.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "Restante", "Accept-Encoding": "identity"},
            # Connecting runs out first, so that we know when nothing can have been sent.
            timeout=aiohttp.ClientTimeout(
                total=None, connect=self.timeout * 2 / 3, ceil_threshold=math.inf
            ),
            auto_decompress=False,
            read_bufsize=MAX_READ_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def post(self, request: Request) -> Reply:
        url = _parsed_url(request.url)
        reply = None
        try:
            async with (
                asyncio.timeout(self.timeout),
                self._session.post(
                    url,
                    data=BytesPayload(request.body),
                    headers=request.headers,
                    allow_redirects=False,
                ) as response,
            ):
                reply = Reply(response.status, response.headers, b"")
                while (room := MAX_READ_BYTES - len(reply.body)) and not response.content.at_eof():
                    reply.body += await response.content.read(room)
        except (TimeoutError, aiohttp.ClientError, OSError) as error:
            # Once the status is in, it stands, whatever becomes of the body.
            if reply is None:
                no_reply = self._explain(error, f"{url.host_subcomponent}:{url.port}")
                no_reply.connected = not isinstance(error, _NOT_CONNECTED)
                raise no_reply from None
        return reply

    def _explain(self, error: Exception, host: str) -> NoReply:
        match error:
            case aiohttp.ConnectionTimeoutError():
                return NoReply(Cause.TIMEOUT, f"Could not connect to {host} in time")
            case TimeoutError():
                return NoReply(Cause.TIMEOUT, f"No answer from {host} in {self.timeout:g} s")
            case aiohttp.ClientConnectorDNSError():
                return NoReply(Cause.DNS, f"Could not resolve {error.host}")
            case aiohttp.ClientConnectorCertificateError():
                detail = getattr(error.certificate_error, "verify_message", "not trusted")
                return NoReply(Cause.TLS, f"Bad certificate at {host}: {detail}")
            case aiohttp.ClientSSLError() | ssl.SSLError():
                return NoReply(Cause.TLS, f"The TLS handshake with {host} failed")
            case OSError(errno=number) if number == BLOCKED_ERRNO:
                return NoReply(Cause.BLOCKED_ADDRESS, f"{host} is a private or reserved address")
            # By text, since the errors of a host's several addresses may come merged.
            case aiohttp.ClientConnectorError() if f"[Errno {errno.ECONNREFUSED}]" in str(
                error.os_error
            ):
                return NoReply(Cause.CONNECTION_REFUSED, f"{host} refused the connection")
            case OSError(errno=int(number)):
                detail = os.strerror(number)
                return NoReply(Cause.CONNECTION_ERROR, f"Connection to {host} failed: {detail}")
            case _:
                return NoReply(Cause.CONNECTION_ERROR, f"{host} gave no valid HTTP answer")
